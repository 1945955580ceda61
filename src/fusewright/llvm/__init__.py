"""What the CPU and CUDA back ends share: an IR builder, scalar operators and math."""
