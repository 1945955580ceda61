"""The variables that steer MindSpore. It and the processes that it starts read them late."""

from __future__ import annotations

import hashlib
import os
import sys
from pathlib import Path

from fusewright.errors import FusewrightError
from fusewright.runtime.cache import COMPILER_VERSION
from fusewright.runtime.system import host_processor, mapped_files

KERNELS = "akg_kernel_meta"  # the folder that MindSpore makes under the root
ROOT = "MS_COMPILER_CACHE_PATH"
_FLAGS = "MS_DEV_GRAPH_KERNEL_FLAGS"
# Each is left out if the user has a flag on its topic. MindSpore's own layer norm is slow on a CPU.
# Its softmax stays, since the expanded one gives NaN and not 0 for a row that is all masked.
_OUR_FLAGS = {
    "opt_level": "--opt_level=2",
    "expand_ops": "--enable_expand_ops=LayerNorm,LayerNormGrad",
}
_FOLDER = "fusewright_kernel_meta"
_STARTUP = str(Path(__file__).with_name("startup"))
# MindSpore runs fused kernels on OpenMP's threads and its other operators on a pool of its own.
# By default the former spin for milliseconds after a kernel, on the cores that the latter need.
_BRIEF_SPIN = {"GOMP_SPINCOUNT": "1000"}


def enable() -> None:
    """Switches fusion on, and has fusewright compile for this process and those that it starts.

    Call it before MindSpore fuses its first graph, and best before importing MindSpore.
    """
    for library in mapped_files():
        if library.parent.name == KERNELS and _FOLDER not in library.parts:
            raise FusewrightError(
                f"MindSpore already takes its kernels from {library.parent}, and will not change: "
                "call fusewright.mindspore.enable() earlier"
            )
    os.environ.update(variables())


def variables() -> dict[str, str]:
    """Each keeps what the user has put in it."""
    flags = os.environ.get(_FLAGS, "")
    added = [flag for topic, flag in _OUR_FLAGS.items() if topic not in flags]
    others = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    paths = [_STARTUP, *(path for path in others if path != _STARTUP)]
    waiting = {} if {"GOMP_SPINCOUNT", "OMP_WAIT_POLICY"} & os.environ.keys() else _BRIEF_SPIN
    return waiting | {
        _FLAGS: " ".join([*added, flags]).rstrip(),
        ROOT: str(_root()),
        "PYTHONPATH": os.pathsep.join(paths) if any(others) else _STARTUP,
        "FUSEWRIGHT_PYTHON": sys.executable,
    }


def _root() -> Path:
    """MindSpore runs any kernel of the right name that it finds, so each compiler gets a folder."""
    base = Path(os.environ.get(ROOT, "")).absolute()
    if base.parent.name == _FOLDER:
        base = base.parents[1]
    host = host_processor()
    maker = f"{COMPILER_VERSION} {host.triple} {sorted(host.features)}"
    return base / _FOLDER / hashlib.sha256(maker.encode()).hexdigest()[:16]
