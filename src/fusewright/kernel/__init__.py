"""Kernels: loop nests over buffers, independent of any target."""
