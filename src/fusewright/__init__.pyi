from . import composite, mindspore, onnx, ops
from .api.descriptions import build, get_tiling_space
from .api.explaining import explain
from .api.exporting import describe, export_description, export_function
from .api.functions import jit
from .api.tuning import tune
from .errors import FusewrightError
from .frontends.description.external import External
from .frontends.description.registered import find_op, register_op
from .runtime.threads import get_num_threads, num_threads, set_num_threads

__all__ = [
    "External",
    "FusewrightError",
    "build",
    "composite",
    "describe",
    "explain",
    "export_description",
    "export_function",
    "find_op",
    "get_num_threads",
    "get_tiling_space",
    "jit",
    "mindspore",
    "num_threads",
    "onnx",
    "ops",
    "register_op",
    "set_num_threads",
    "tune",
]
