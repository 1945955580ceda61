"""Parses `symbol_calc_expr`:  formula = integer | symbol | function(formula, formula, ...)"""

from __future__ import annotations

import math
import operator
import re
from collections import deque
from collections.abc import Callable, Mapping

from fusewright.errors import GraphError
from fusewright.frontends.description import limits
from fusewright.frontends.description.schema import quoted
from fusewright.graph.index import Size, at_most, maximum, minimum, terms_of

INTEGER = re.compile(r"-?[0-9]{1,18}")
_TOKEN = re.compile(r"[(),]|[^(),\s]+")


def _quotient(size: Size, divisor: Size) -> Size:
    if at_most(divisor, 0):
        raise GraphError(f"a size cannot be divided by {divisor}")
    return size // maximum(divisor, 1)


_FUNCTIONS: dict[str, Callable[[Size, Size], Size]] = {
    "ScalarAdd": operator.add,
    "ScalarSub": operator.sub,
    "ScalarMul": operator.mul,
    "ScalarDiv": _quotient,
    "ScalarFloorDiv": _quotient,
    "ScalarMax": maximum,
    "ScalarMin": minimum,
}


def check_formulas(*sizes: Size) -> None:
    """Refuses sizes that have grown beyond 64 bits, or too involved to be multiplied together."""
    terms = [terms_of(size) for size in sizes]
    keys = [size.key for size in sizes if not isinstance(size, int)]
    if (
        math.prod(map(len, terms)) > limits.SIZE_TERMS
        or any(len(key) > limits.SIZE_TEXT or key.count("(") > limits.SIZE_STEPS for key in keys)
        or any(abs(factor) >= 2**62 for sum_ in terms for factor in sum_.values())
    ):
        raise GraphError("the formula of a size is too large")


class Formulas:
    """Works out symbols from those in `known`. None stands for one that they do not settle."""

    def __init__(self, entries: Mapping[str, str], known: Mapping[str, Size]) -> None:
        self._entries, self._known = entries, known
        self._results: dict[str, Size | None] = {}

    def value(self, name: str, depth: int = 0) -> Size | None:
        if INTEGER.fullmatch(name):
            return int(name)
        return self._known[name] if name in self._known else self.computed(name, depth)

    def computed(self, name: str, depth: int = 0) -> Size | None:
        """What the symbol's own entry gives."""
        text = self._entries.get(name, name)
        if text.strip() == name:
            return None
        if name not in self._results:
            if len(text) > limits.SIZE_TEXT:
                raise GraphError(f"the formula of {quoted(name)} is too long")
            tokens = deque([*_TOKEN.findall(text), ""])
            self._results[name] = self._formula(name, tokens, depth + 1)
            if tokens.popleft():
                raise self._malformed(name)
        return self._results[name]

    def _formula(self, name: str, tokens: deque[str], depth: int) -> Size | None:
        if depth > limits.SIZE_NESTING:
            raise GraphError(f"the formula of {quoted(name)} is circular or nested too deeply")
        word = tokens.popleft()
        if word in ("", "(", ")", ","):
            raise self._malformed(name)
        if tokens[0] != "(":
            return self.value(word, depth)
        if word not in _FUNCTIONS:
            raise GraphError(f"the formula of {quoted(name)} calls the unknown {quoted(word)}")
        tokens.popleft()
        result = self._formula(name, tokens, depth + 1)
        while (separator := tokens.popleft()) == ",":
            other = self._formula(name, tokens, depth + 1)
            if result is None or other is None:
                result = None
            else:
                check_formulas(result := _FUNCTIONS[word](result, other))
        if separator != ")":
            raise self._malformed(name)
        return result

    def _malformed(self, name: str) -> GraphError:
        return GraphError(
            f"the formula of {quoted(name)} is malformed: {quoted(self._entries[name])}"
        )
