"""Tiles kernels for the vector cores of an Ascend NPU."""
