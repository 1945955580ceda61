"""Writes a call of a NumPy function as a program of its own, in which each array holds ones."""

from __future__ import annotations

import ast
import inspect
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from fusewright.targets.reproducer import reproduced_by, traceback_lines

_IMPORTS = "from __future__ import annotations\nfrom math import inf, nan\nimport numpy, fusewright"


def reproducible_call(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> AbstractContextManager[None]:
    """Goes around the parts of tracing in which no error of the program's own can arise."""

    def program(error: Exception) -> bytes:
        lines = [f"# {line}" for line in traceback_lines(error)]
        lines += [_IMPORTS, *_definitions({"traced": function}, set())]
        lines.append(f"fusewright.jit(traced)(*{_spelt(list(args))}, **{_spelt(dict(kwargs))})\n")
        return "\n".join(lines).encode()

    return reproduced_by("python", ".py", program)


def _definitions(values: Mapping[str, Any], defined: set[str]) -> Iterator[str]:
    """Statements that bind the names, and whatever their functions refer to."""
    for name, value in values.items():
        if name in defined:
            continue
        defined.add(name)
        if isinstance(value, ModuleType):
            yield f"import {value.__name__} as {name}"
        elif isinstance(function := inspect.unwrap(value), FunctionType):
            used = inspect.getclosurevars(function)
            yield from _definitions({**used.globals, **used.nonlocals}, defined)
            yield _source(function, name)
        else:
            yield f"{name} = {_spelt(value)}"


def _source(function: FunctionType, name: str) -> str:
    tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    kind = ast.Lambda if function.__name__ == "<lambda>" else ast.FunctionDef
    node = next(node for node in ast.walk(tree) if isinstance(node, kind))
    if not isinstance(node, ast.FunctionDef):
        return f"{name} = {ast.unparse(node)}"
    node.name, node.decorator_list = name, []
    return ast.unparse(node)


def _spelt(value: object) -> str:
    match value:
        case np.ndarray():
            order = "F" if value.flags.fnc else "C"
            return f"numpy.ones({value.shape}, {value.dtype.str!r}, {order!r})"
        case np.generic():
            return f"numpy.{value.dtype.name}({value.item()!r})"
        case None | int() | float() | complex() | str():
            return repr(value)
        case list() | tuple():
            items = "".join(f"{_spelt(item)}, " for item in value)
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        case dict():
            return "{" + ", ".join(f"{_spelt(k)}: {_spelt(x)}" for k, x in value.items()) + "}"
    return repr(f"left out: {type(value).__name__}")
