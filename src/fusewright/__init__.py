"""A graph-kernel fusion compiler."""

from fusewright import composite, mindspore
from fusewright.api import build, explain
from fusewright.errors import FusewrightError
from fusewright.exporting import export_description
from fusewright.runtime.threads import get_num_threads, num_threads, set_num_threads
from fusewright.tracing import jit

__all__ = [
    "FusewrightError",
    "build",
    "composite",
    "explain",
    "export_description",
    "get_num_threads",
    "jit",
    "mindspore",
    "num_threads",
    "set_num_threads",
]
