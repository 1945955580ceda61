"""A kernel reports no floating-point errors, so NumPy serves a program that wants them."""

from __future__ import annotations

import sys
import warnings
from typing import Any

import numpy as np

from fusewright.frontends.numpy.graph_breaks import NothingToCompile
from fusewright.frontends.numpy.wrapper import WrapperCode


def _error_state_reader() -> Any:
    """NumPy's own quick route: `geterr` would take longer than all the rest of a call."""
    if hasattr(np, "geterrobj"):
        return lambda: np.geterrobj()[1]
    return sys.modules["numpy._core.umath"]._extobj_contextvar.get


_error_state = _error_state_reader()


def _why_errors_matter(strict: bool) -> str | None:
    modes = set(np.geterr().values())
    if not modes <= {"ignore", "warn"}:
        return "numpy.errstate asks for floating-point errors"
    filters = warnings.filters if "warn" in modes and not strict else ()
    for action, text, category, module, _ in filters:
        if issubclass(RuntimeWarning, category):
            if action in ("error", "always", "all"):
                return "a filter asks for every warning of floating-point errors"
            if not (text or module):
                break
    return None


def guard_error_state(wrapper: WrapperCode, strict: bool) -> None:
    reason, ask = _why_errors_matter(strict), wrapper.call(_why_errors_matter, str(strict))
    if reason is not None:
        wrapper.require(ask)
        raise NothingToCompile(reason)
    usual = f"{wrapper.call(_error_state)} == {wrapper.constant(_error_state())}"
    if not strict:
        filters = wrapper.constant(list(warnings.filters))
        usual += f" and {wrapper.constant(warnings)}.filters == {filters}"
    wrapper.require(f"({usual}) or not {ask}")
