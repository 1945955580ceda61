"""A graph-kernel fusion compiler."""

from fusewright import composite, mindspore
from fusewright.api import build, explain, get_tiling_space
from fusewright.errors import FusewrightError
from fusewright.exporting import export_description, export_function
from fusewright.runtime.threads import get_num_threads, num_threads, set_num_threads
from fusewright.tracing import jit
from fusewright.tuning.tuner import tune

__all__ = [
    "FusewrightError",
    "build",
    "composite",
    "explain",
    "export_description",
    "export_function",
    "get_num_threads",
    "get_tiling_space",
    "jit",
    "mindspore",
    "num_threads",
    "set_num_threads",
    "tune",
]
