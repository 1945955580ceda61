"""Emits LLVM IR for NVIDIA GPUs, and turns it into PTX."""
