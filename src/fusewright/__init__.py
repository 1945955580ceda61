"""A graph-kernel fusion compiler."""

from fusewright.api import build, explain
from fusewright.errors import FusewrightError
from fusewright.runtime.threads import get_num_threads, num_threads, set_num_threads

__all__ = [
    "FusewrightError",
    "build",
    "explain",
    "get_num_threads",
    "num_threads",
    "set_num_threads",
]
