"""The variables that steer MindSpore. It and the processes that it starts read them late."""

from __future__ import annotations

import ctypes
import hashlib
import os
import secrets
import sys
from collections.abc import Sequence
from pathlib import Path

from fusewright.errors import FusewrightError
from fusewright.runtime.cache import COMPILER_VERSION
from fusewright.runtime.system import host_processor
from fusewright.system.host import SYSTEM, require_linux

KERNELS = "akg_kernel_meta"  # the folder that MindSpore makes under the root
ROOT = "MS_COMPILER_CACHE_PATH"
_OPERATORS = "FUSEWRIGHT_OPS"
_FLAGS = "MS_DEV_GRAPH_KERNEL_FLAGS"
# Each is left out if the user has a flag on its topic. What they hand over is slow on a CPU.
# Softmax stays with MindSpore, since the expanded one gives NaN and not 0 for a row that is all
# masked. So does Div, since it would describe a true division of integers as a truncating one.
_OUR_FLAGS = {
    "opt_level": "--opt_level=2",
    "expand_ops": "--enable_expand_ops=LayerNorm,LayerNormGrad,AdamWeightDecay",
}
# Flags hold for every device, and on a GPU these operators are better left to NVIDIA's libraries.
_WITHOUT_A_GPU = {"cluster_ops": "--enable_cluster_ops=MatMul,BatchMatMul,Conv2D"}
_FOLDER = "fusewright_kernel_meta"
_STARTUP = str(Path(__file__).with_name("startup"))
# MindSpore runs fused kernels on OpenMP's threads and its other operators on a pool of its own.
# By default the former spin for milliseconds after a kernel, on the cores that the latter need.
_BRIEF_SPIN = {"GOMP_SPINCOUNT": "1000"}


def enable(*operators: str | os.PathLike[str]) -> None:
    """Switches fusion on, and has fusewright compile for this process and those that it starts.

    Call it before MindSpore fuses its first graph, and best before importing MindSpore.
    Kernels are compiled in another process, which first runs the `register_op` calls in the files.
    """
    require_linux("fusing for MindSpore")
    files = list(map(Path, operators))
    for file in files:
        if not file.is_file():
            raise FusewrightError(f"there is no file {file}")
    for library in SYSTEM.mapped_files():
        if library.parent.name == KERNELS and _FOLDER not in library.parts:
            raise FusewrightError(
                f"MindSpore already takes its kernels from {library.parent}, and will not change: "
                "call fusewright.mindspore.enable() earlier"
            )
    os.environ.update(variables(files))


def operator_files() -> list[Path]:
    return [Path(name) for name in os.environ.get(_OPERATORS, "").split(os.pathsep) if name]


def variables(more_operators: Sequence[Path] = ()) -> dict[str, str]:
    """Each keeps what the user has put in it."""
    flags = os.environ.get(_FLAGS, "")
    ours = _OUR_FLAGS if _has_cuda_driver() else _OUR_FLAGS | _WITHOUT_A_GPU
    added = [flag for topic, flag in ours.items() if topic not in flags]
    others = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    paths = [_STARTUP, *(path for path in others if path != _STARTUP)]
    waiting = {} if {"GOMP_SPINCOUNT", "OMP_WAIT_POLICY"} & os.environ.keys() else _BRIEF_SPIN
    files = dict.fromkeys(str(file.resolve()) for file in (*operator_files(), *more_operators))
    return waiting | {
        _FLAGS: " ".join([*added, flags]).rstrip(),
        ROOT: str(_root(has_own_operators=bool(files))),
        _OPERATORS: os.pathsep.join(files),
        "PYTHONPATH": os.pathsep.join(paths) if any(others) else _STARTUP,
        "FUSEWRIGHT_PYTHON": sys.executable,
    }


def _has_cuda_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def _root(has_own_operators: bool) -> Path:
    """MindSpore runs any kernel of the right name that it finds, so each compiler gets a folder."""
    base = Path(os.environ.get(ROOT, "")).absolute()
    if base.parent.name == _FOLDER:
        base = base.parents[1]
    host = host_processor()
    maker = f"{COMPILER_VERSION} {host.triple} {sorted(host.features)}"
    if has_own_operators:  # their code, or what it imports, may have changed since the last run
        maker += secrets.token_hex()
    return base / _FOLDER / hashlib.sha256(maker.encode()).hexdigest()[:16]
