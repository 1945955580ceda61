"""Python source for the guards and the effects of a region. Users' values are its constants."""

from __future__ import annotations

import functools
import keyword
import math
from collections.abc import Sequence
from types import CodeType
from typing import Any

from fusewright.frontends.numpy.graph_breaks import GraphBreak

MISS = object()  # what a plan returns, with nothing done, for values that it does not fit
_FAILURES = (LookupError, AttributeError, TypeError, ValueError, ArithmeticError)


class WrapperCode:
    """`guards` may fail in any way and change nothing; `effects` follow once they have all held.

    A line of either may `break` to give up.
    """

    def __init__(self) -> None:
        self.guards: list[str] = []
        self.effects: list[str] = []
        self.constants: dict[str, object] = {}
        self.has_decided = False  # whether the program has gone by the value of a varying number
        self._names: dict[int | str, str] = {}

    def constant(self, value: object) -> str:
        name = self._names.setdefault(id(value), f"c{len(self._names)}")
        self.constants[name] = value
        return name

    def call(self, function: object, *arguments: str) -> str:
        return f"{self.constant(function)}({', '.join(arguments)})"

    def attribute(self, owner: str, name: str) -> str:
        if not (name.isidentifier() and name.isascii()) or keyword.iskeyword(name):
            return self.call(getattr, owner, self.constant(name))
        return f"{owner}.{name}"

    def assign(self, expression: str) -> str:
        """Guards change nothing, so each expression is evaluated once."""
        if expression.isidentifier():
            return expression
        if expression not in self._names:
            self._names[expression] = name = f"t{len(self._names)}"
            self.guards.append(f"{name} = {expression}")
        return self._names[expression]

    def require(self, condition: str) -> None:
        line = f"if not ({condition}): break"
        if line not in self._names:
            self._names[line] = ""
            self.guards.append(line)

    def require_same(self, name: str, value: object) -> None:
        if name != self.constant(value):
            self.require(f"{name} is {self.constant(value)}")

    def require_type(self, name: str, value: object) -> None:
        self.require_same(f"type({name})", type(value))

    def require_equal(self, name: str, value: object) -> None:
        known = self.constant(value)
        self.require(f"{name} is {known} or {self.call(is_same_value, name, known)}")

    def result(self, expression: str) -> str:
        """Names a value that is made among the effects."""
        name = f"r{len(self.effects)}"
        self.effects.append(f"{name} = {expression}")
        return name

    def function(self, parameters: Sequence[str], refusal: str, **names: object) -> Any:
        """`refusal` is the expression to return when a guard fails."""
        lines = [
            f"def region({', '.join(parameters)}):",
            "  while True:",
            "    try:",
            *(f"      {line}" for line in self.guards or ["pass"]),
            "    except FAILURES:",
            "      break",
            *(f"    {line}" for line in self.effects),
            f"  return {refusal}",
        ]
        namespace = {"MISS": MISS, "FAILURES": _FAILURES, **self.constants, **names}
        exec(_compiled("\n".join(lines)), namespace)
        return namespace.pop("region")


@functools.lru_cache(256)
def _compiled(source: str) -> CodeType:
    try:
        return compile(source, "<fusewright region>", "exec")
    except (RecursionError, MemoryError):
        raise GraphBreak("its values are nested too deeply") from None


def is_same_value(a: Any, b: Any) -> bool:
    """Unlike `==`, tells 1 from 1.0 and 0.0 from -0.0, and finds a NaN the same as itself."""
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is float:
        return a == b and math.copysign(1, a) == math.copysign(1, b)
    if type(a) in (tuple, list):
        return len(a) == len(b) and all(map(is_same_value, a, b))
    return bool(a == b) if type(a) in (int, str) else repr(a) == repr(b) and (a == b or a != a)
