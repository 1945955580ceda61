"""Compiles and describes NumPy functions. The tracer is imported when it is first needed."""

from __future__ import annotations

import functools
import platform
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar, overload

from fusewright.errors import UnsupportedError

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

# The `process` and the `target_info` of a description.
_X86 = {"system": "linux", "arch": "x86_64", "feature": "avx", "cpu": "core-avx2"}
_ARM = {"system": "linux", "arch": "aarch64", "feature": "neon"}
_TARGETS: dict[str, tuple[str, Mapping[str, Any]]] = {
    "cpu": ("cpu", _ARM if platform.machine() == "aarch64" else _X86),
    "cuda": ("cuda", {"compute_capability": "8.0", "sm_count": 108}),
    "ascend": ("aicore", {}),
}


@overload
def jit(
    function: Callable[_Parameters, _Result], /, *, strict: bool = False, freeze: bool = False
) -> Callable[_Parameters, _Result]: ...


@overload
def jit(
    *, strict: bool = False, freeze: bool = False
) -> Callable[[Callable[_Parameters, _Result]], Callable[_Parameters, _Result]]: ...


def jit(function: Any = None, /, *, strict: bool = False, freeze: bool = False) -> Any:
    """Makes a NumPy function run as fused kernels, with the same results and the same effects.

    With `strict`, a call that would have to run in NumPy raises instead. `freeze` is your word that
    the arrays in the function's globals, closure and objects will not change.
    """
    if function is None:
        return functools.partial(jit, strict=strict, freeze=freeze)
    from fusewright.frontends.numpy.jitted import Jitted

    return Jitted(function, strict, freeze)


def describe(
    function: Callable[..., Any],
    /,
    *args: Any,
    also: Sequence[Sequence[Any]] = (),
    target: str = "cpu",
) -> dict[str, Any]:
    """One call of a NumPy function as a kernel description, which `build` and AKG compile.

    Its inputs are the arrays among the arguments. `also` holds the arguments of other calls, and
    dimensions that differ between calls become symbols.
    """
    from fusewright.frontends.description.writer import write_description
    from fusewright.frontends.numpy.whole import trace_whole

    if target not in _TARGETS:
        raise UnsupportedError(f"unknown target {target!r}: choose from {', '.join(_TARGETS)}")
    process, info = _TARGETS[target]
    try:
        graph, signature = trace_whole(function, [args, *also], "description")
        return write_description(graph, signature, process, dict(info))
    except UnsupportedError as error:
        name = getattr(function, "__name__", "the function")
        raise UnsupportedError(f"cannot describe {name}: {error}") from None
