"""Notices a replaced function of NumPy, as under `mock.patch`. The compiler would call it."""

from __future__ import annotations

import builtins
import math
from types import FunctionType, MethodType
from typing import Any

import numpy as np

_NUMPY_NAMES = sorted({*np.__all__, "abs", "max", "min", "round"})  # NumPy 1 does not list these
# Programs often replace `numpy.load` for good, and the compiler has no use for it.
_WATCHED = (
    (np, [name for name in _NUMPY_NAMES if not name.startswith(("load", "save", "_"))]),
    (math, [name for name in vars(math) if not name.startswith("_")]),
    (builtins, ["open"]),
)
_OWN_PACKAGES = ("numpy", "builtins", "contextlib", "functools", "_io")
_originals: dict[tuple[str, str], Any] = {}


def patched_name() -> tuple[dict[str, Any], str] | None:
    """A module's namespace, and a name in it that has lost its own value."""
    for module, names in _WATCHED:
        namespace = vars(module)
        for name in names:
            value, key = namespace.get(name), (module.__name__, name)
            if value is not None and value is not _originals.get(key):
                if key in _originals or _is_foreign(value):
                    return namespace, name
                _originals[key] = value
    return None


def _is_foreign(value: Any) -> bool:
    kind = type(value)
    module = value.__globals__.get("__name__") if kind is FunctionType else kind.__module__
    return kind is MethodType or str(module).partition(".")[0] not in _OWN_PACKAGES
