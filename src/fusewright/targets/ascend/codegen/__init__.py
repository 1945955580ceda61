"""Emits HIVM MLIR for the vector cores of an Ascend NPU."""
