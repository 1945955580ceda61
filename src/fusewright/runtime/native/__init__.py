"""The runtime's own machine code: generated once, and shared by all kernels."""
