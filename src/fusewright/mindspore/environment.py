"""The variables that steer MindSpore. It and the processes that it starts read them late."""

from __future__ import annotations

import hashlib
import os
import sys
from pathlib import Path

from fusewright.runtime.cache import COMPILER_VERSION
from fusewright.runtime.system import host_processor

ROOT = "MS_COMPILER_CACHE_PATH"
_FLAGS = "MS_DEV_GRAPH_KERNEL_FLAGS"
_FOLDER = "fusewright_kernel_meta"
_STARTUP = str(Path(__file__).with_name("startup"))


def enable() -> None:
    """Switches fusion on, and has fusewright compile for this process and those that it starts.

    Call it before MindSpore compiles its first graph.
    """
    os.environ.update(variables())


def variables() -> dict[str, str]:
    """Each keeps what the user has put in it."""
    flags = os.environ.get(_FLAGS, "")
    others = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    paths = [_STARTUP, *(path for path in others if path != _STARTUP)]
    return {
        _FLAGS: flags if "--opt_level" in flags else f"--opt_level=2 {flags}".rstrip(),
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
