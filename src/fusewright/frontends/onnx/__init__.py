"""Reads ONNX models. docs/internals/onnx.md shows how the modules fit together."""
