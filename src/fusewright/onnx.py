"""Runs ONNX models, with ONNX Runtime's interface: `import fusewright.onnx as ort`."""

from fusewright.frontends.onnx.interface import ModelMetadata, NodeArg
from fusewright.frontends.onnx.options import (
    ExecutionMode,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    get_available_providers,
    get_device,
    set_default_logger_severity,
)
from fusewright.frontends.onnx.session import InferenceSession

__all__ = [
    "ExecutionMode",
    "GraphOptimizationLevel",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "RunOptions",
    "SessionOptions",
    "get_available_providers",
    "get_device",
    "set_default_logger_severity",
]
