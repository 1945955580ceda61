"""A loop nest as a callee."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from fusewright.graph.callees.execute import execute
from fusewright.graph.callees.loops import (
    Block,
    Declare,
    Element,
    For,
    If,
    Tensor,
    Write,
    accesses,
    values_of,
    written,
)
from fusewright.graph.index import Axis, Index, Size, maximum, minimum, total, volume
from fusewright.graph.nodes import Constant, Elementwise, Iota, Node, call, topological
from fusewright.graph.primitives import PRIMITIVES, Array
from fusewright.system.forks import cached_property

_INSTRUCTIONS_PER_NS = 8
_TYPICAL_COUNT = 32  # the turns of a loop whose count is known only as it runs


@dataclass(frozen=True, repr=False)
class LoopNest:
    """`body` runs once at each point of the `parallel` axes, in any order.

    `tensors` are the call's operands. The last `changed` of them become its results.
    """

    name: str
    tensors: tuple[Tensor, ...]
    changed: int
    parallel: tuple[Axis, ...]
    body: Block
    work: Size

    @cached_property
    def points(self) -> Size:
        return volume(maximum(axis.extent, 0) for axis in self.parallel)

    def interpret(self, operands: list[Array], sizes: Mapping[Index, int]) -> list[Array]:
        first = len(operands) - self.changed
        arrays = [*operands[:first], *(array.copy() for array in operands[first:])]
        execute(self.parallel, self.body, dict(zip(self.tensors, arrays, strict=True)), sizes)
        return arrays[first:]

    def __repr__(self) -> str:
        names = {tensor: f"t{k}" for k, tensor in enumerate(self.tensors)}
        axes = ", ".join(f"{axis} < {axis.extent}" for axis in self.parallel)
        return "\n".join([f"for all ({axes}):", *_lines(self.body, names, "    "), "  on "])


def run_loops(
    name: str,
    parallel: Sequence[Axis],
    body: Block,
    contents: Mapping[Tensor, Node],
    work: Size | None = None,
) -> dict[Tensor, Node]:
    """What the tensors that the loops write hold afterwards. `work` is in nanoseconds."""
    used, changing = accesses(body), written(body)
    changed = [tensor for tensor in used if tensor in changing]
    tensors = (*(tensor for tensor in used if tensor not in changing), *changed)
    if not changed:
        return {}
    if work is None:
        turns = volume(maximum(axis.extent, 0) for axis in parallel)
        work = turns * _instructions(body) // _INSTRUCTIONS_PER_NS
    nest = LoopNest(name, tensors, len(changed), tuple(parallel), body, work)
    results = call(nest, [contents[tensor] for tensor in tensors], [], carried=len(changed))
    return dict(zip(changed, results, strict=True))


def _instructions(block: Block) -> Size:
    counts: list[Size] = []
    for statement in block:
        values = values_of(statement)
        counts += [PRIMITIVES[x.primitive].cost for x in values if isinstance(x, Elementwise)]
        counts += [2 * len(x.operands) for x in values if isinstance(x, Element)]
        if isinstance(statement, If):
            counts.append(_instructions(statement.then + statement.otherwise))
        elif isinstance(statement, For):
            turns = maximum(statement.axis.extent, 0)
            turns = turns if statement.count is None else minimum(turns, _TYPICAL_COUNT)
            counts.append(turns * (_instructions(statement.body) + 1))
    return total(counts)


def spelled(root: Node, names: dict[Tensor, str]) -> str:
    """Equal for values that are built alike. Tensors without a name get one."""
    texts: dict[Node, str] = {}
    steps: list[str] = []
    for value in topological([root]):
        operands = ", ".join(texts[operand] for operand in value.operands)
        match value:
            case Constant():
                texts[value] = f"{value.dtype}({value.value})"
            case Iota():
                texts[value] = str(value.index)
            case Element():
                name = names.setdefault(value.tensor, f"t{len(names)}")
                texts[value] = f"{name}[{operands}]" if operands else name
            case Elementwise():
                function = value.dtype if value.primitive == "cast" else value.primitive
                texts[value] = f"v{len(steps)}"
                steps.append(f"{texts[value]} = {function}({operands})")
    return f"({'; '.join([*steps, texts[root]])})" if steps else texts[root]


def _lines(block: Block, names: dict[Tensor, str], indent: str) -> Iterator[str]:
    for statement in block:
        match statement:
            case Declare(variable):
                yield f"{indent}{names.setdefault(variable, f't{len(names)}')}: {variable.dtype}"
            case Write(target, value):
                yield f"{indent}{spelled(target, names)} = {spelled(value, names)}"
            case If(condition, then, otherwise):
                yield f"{indent}if {spelled(condition, names)}:"
                yield from _lines(then, names, indent + "  ")
                if otherwise:
                    yield f"{indent}else:"
                    yield from _lines(otherwise, names, indent + "  ")
            case For(axis, body, count):
                limit = f" and < {spelled(count, names)}" if count else ""
                yield f"{indent}for {axis} < {axis.extent}{limit}:"
                yield from _lines(body, names, indent + "  ")
