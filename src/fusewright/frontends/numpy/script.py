"""Python source for the replay of a call. Users' names and values enter it only as constants."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

MISS = object()  # what a replay returns, with nothing done, for a call that it does not fit


class Script:
    """`guards` may fail in any way and change nothing; `effects` follow once they have all held."""

    def __init__(self, prefix: str) -> None:
        self.guards: list[str] = []
        self.effects: list[str] = []
        self.constants: dict[str, object] = {}
        self._prefix = prefix

    def constant(self, value: object) -> str:
        name = f"{self._prefix}c{len(self.constants)}"
        self.constants[name] = value
        return name

    def call(self, function: object, *arguments: str) -> str:
        return f"{self.constant(function)}({', '.join(arguments)})"

    def assign(self, expression: str) -> str:
        name = f"{self._prefix}{len(self.guards)}"
        self.guards.append(f"{name} = {expression}")
        return name

    def unpack(self, sequence: str, count: int) -> list[str]:
        names = [f"{self._prefix}{len(self.guards)}_{k}" for k in range(count)]
        self.guards.append(f"[{', '.join(names)}] = {sequence}")
        return names

    def require(self, condition: str) -> None:
        self.guards.append(f"if not ({condition}): raise LookupError")

    def require_same(self, name: str, value: object) -> None:
        self.require(f"{name} is {self.constant(value)}")

    def require_type(self, name: str, value: object) -> None:
        self.require_same(f"type({name})", type(value))

    def require_equal(self, name: str, value: object) -> None:
        known = self.constant(value)
        self.require(f"{name} is {known} or {self.call(is_same_value, name, known)}")

    def function(self, parameters: Sequence[str], refusal: str, **names: object) -> Any:
        """`refusal` is the expression to return when a guard fails."""
        lines = [
            f"def replay({', '.join(parameters)}):",
            "  try:",
            *(f"    {line}" for line in self.guards or ["pass"]),
            "  except Exception:",
            "    pass",
            "  else:",
            *(f"    {line}" for line in self.effects),
            f"  return {refusal}",
        ]
        namespace = {"MISS": MISS, **self.constants, **names}
        exec(_compiled("\n".join(lines)), namespace)
        return namespace.pop("replay")


Replay = Callable[..., Any]


@functools.lru_cache(256)
def _compiled(source: str) -> CodeType:
    return compile(source, "<fusewright replay>", "exec")


def is_same_value(a: Any, b: Any) -> bool:
    """Unlike `==`, tells 1 from 1.0 and 0.0 from -0.0, and finds NaN the same as NaN."""
    if type(a) is not type(b):
        return False
    if type(a) is float:
        return (a == b or (a != a and b != b)) and math.copysign(1, a) == math.copysign(1, b)
    return bool(a == b) if type(a) in (int, str) else repr(a) == repr(b) and (a == b or a != a)
