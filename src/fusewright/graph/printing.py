"""A graph as text. Graphs that print alike compute the same, so the text serves as a cache key."""

from __future__ import annotations

import math
import struct
import textwrap
from collections.abc import Iterable

from fusewright.graph.control import Loop, Nested
from fusewright.graph.dtypes import Number
from fusewright.graph.index import Bounded, Index, Symbol
from fusewright.graph.nodes import (
    Call,
    Constant,
    Contract,
    Elementwise,
    Gather,
    Graph,
    Input,
    Iota,
    Mosaic,
    Node,
    Reduce,
    Result,
    Scan,
    Scatter,
    View,
)


def format_graph(graph: Graph, origins: bool = False) -> str:
    """One line a node. A callee is printed by its `repr`, which must say all that it does.

    Symbols' hints are left out, and so are the origins unless they are asked for.
    """
    printer = _Printer()
    names: dict[Node, str] = {}
    lines = []
    for node in dict.fromkeys([*graph.inputs, *graph.nodes()]):
        names[node] = f"%{len(names)}"
        text = printer.definition(node, [names[operand] for operand in node.operands])
        line = f"{names[node]}: {node.dtype}{printer.indices(node.shape)} = {text}"
        origin = graph.origins.get(node) if origins else None
        lines.append(f"{line}  # {printable(origin)}" if origin else line)
        for body in node.bodies if isinstance(node, Nested) else ():
            lines += ["  {", textwrap.indent(format_graph(body, origins), "    "), "  }"]
    lines += [f"fail if {names[check]}" for check in graph.checks]
    lines += [f"update {names[target]} = {names[value]}" for target, value in graph.updates]
    lines.append(f"return {', '.join(names[output] for output in graph.outputs)}".rstrip())
    free = (symbol for symbol in printer.symbols if not isinstance(symbol, Bounded))
    symbols = sorted(free, key=lambda symbol: (symbol.number, symbol.least))
    return "\n".join([*(f"size {symbol} >= {symbol.least}" for symbol in symbols), *lines])


def printable(text: str) -> str:
    """A user's text on one line, with control characters spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


class _Printer:
    """Notes the symbols that it prints."""

    def __init__(self) -> None:
        self.symbols: set[Symbol] = set()

    def indices(self, indices: Iterable[Index]) -> str:
        listed = list(indices)
        for index in listed:
            if not isinstance(index, int):
                self.symbols.update(leaf for leaf in index.leaves if isinstance(leaf, Symbol))
        return str(listed)

    def definition(self, node: Node, names: list[str]) -> str:
        operands = ", ".join(names)
        match node:
            case Elementwise():
                return f"{node.primitive} {operands}"
            case View():
                return f"view {operands}{self.indices(node.position)}"
            case Input():
                return "input"
            case Constant():
                return _number(node.value)
            case Iota():
                return f"iota {self.indices([node.index])}"
            case Mosaic():
                pieces = [
                    f"{name} at {self.indices(placement.starts)} by {list(placement.steps)}"
                    for name, placement in zip(names, node.placements, strict=True)
                ]
                return f"mosaic {', '.join(pieces)}"
            case Gather():
                return f"gather {operands} along {node.axis}"
            case Contract():
                return f"contract {operands} over {list(node.axes)}"
            case Reduce():
                return f"reduce {node.reducer} {operands} over {list(node.axes)}"
            case Scan():
                return f"scan {node.reducer} {operands} along {node.axis}"
            case Scatter():
                kind = "scatter elements" if node.is_elementwise else "scatter"
                return f"{kind} {node.reducer or 'set'} {operands} along {node.axis}"
            case Call():
                results = [f"{dtype}{self.indices(shape)}" for shape, dtype in node.results]
                return f"call {node.callee!r}({operands}) -> {', '.join(results)}"
            case Nested():
                return f"{self._heading(node)} ({operands}) carrying {node.carried}"
        assert isinstance(node, Result), node
        return f"result {node.number} of {operands}"

    def _heading(self, node: Nested) -> str:
        ranges = [
            f"{x} from {x.least}"
            + ("" if x.most is None else f" to {self.indices([x.most])[1:-1]}")
            for x in node.symbols
        ]
        if isinstance(node, Loop):
            ranges += ["while true"] * node.is_conditional + ["in parallel"] * node.is_parallel
            ranges += ["accumulating in any order"] * (not node.keeps_order)
        return " ".join([node.name, *ranges])


def _number(value: Number) -> str:
    """A NaN shows its bits, which `copysign` and `bitcast` can see."""
    if isinstance(value, float) and math.isnan(value):
        return f"nan({struct.pack('>d', value).hex()})"
    return repr(value)
