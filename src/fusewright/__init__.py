"""A graph-kernel fusion compiler."""

from fusewright import composite, mindspore, ops
from fusewright.api import build, explain, get_tiling_space
from fusewright.errors import FusewrightError
from fusewright.exporting import export_description, export_function
from fusewright.frontends.description.external import External
from fusewright.frontends.description.registered import find_op, register_op
from fusewright.runtime.threads import get_num_threads, num_threads, set_num_threads
from fusewright.tracing import describe, jit
from fusewright.tuning.tuner import tune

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
    "ops",
    "register_op",
    "set_num_threads",
    "tune",
]
