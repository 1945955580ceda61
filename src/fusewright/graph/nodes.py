"""The nodes of a graph. Each is a whole tensor, dense and row-major, and equal only to itself.

    Input | Constant | Iota | Elementwise | View | Mosaic | Gather | Reduce | Contract | Scan
    | Scatter | Result of a Call, or of a Loop, an If or a Bind (see `control`)

Build them with the functions here and in `views` and `reductions`, which check shapes and types.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol, Self, TypeAlias, TypeVar, runtime_checkable

from fusewright.errors import GraphError
from fusewright.graph.dtypes import DType, Number
from fusewright.graph.index import (
    Index,
    Shape,
    Size,
    binaries,
    bind,
    coordinates,
    substitute,
    volume,
)
from fusewright.graph.primitives import PRIMITIVES, Array

Operand: TypeAlias = "Node | Number"
Results: TypeAlias = tuple[tuple[Shape, DType], ...]

# Reshapes that do not simplify double a position with each step, so past this views stay apart.
_MOST_DIVISIONS = 48


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """Operators broadcast, and take a Python number as a constant of the other side's type."""

    shape: Shape
    dtype: DType
    operands: tuple[Node, ...]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.dtype}{list(self.shape)})"

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return volume(self.shape)

    def __add__(self, other: Operand) -> Node:
        return apply("add", self, other)

    def __radd__(self, other: Operand) -> Node:
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> Node:
        return apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Node:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Node:
        return apply("mul", self, other)

    def __rmul__(self, other: Operand) -> Node:
        return apply("mul", other, self)

    def __truediv__(self, other: Operand) -> Node:
        return apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> Node:
        return apply("div", other, self)

    def __and__(self, other: Operand) -> Node:
        return apply("and", self, other)

    def __or__(self, other: Operand) -> Node:
        return apply("or", self, other)

    def __xor__(self, other: Operand) -> Node:
        return apply("xor", self, other)

    def __lt__(self, other: Operand) -> Node:
        return apply("lt", self, other)

    def __le__(self, other: Operand) -> Node:
        return apply("le", self, other)

    def __gt__(self, other: Operand) -> Node:
        return apply("lt", other, self)

    def __ge__(self, other: Operand) -> Node:
        return apply("le", other, self)

    def __neg__(self) -> Node:
        return apply("neg", self)

    def __invert__(self) -> Node:
        return apply("not", self)


@dataclass(frozen=True, eq=False, repr=False)
class Input(Node):
    """Its position is its place in `Graph.inputs`."""


@dataclass(frozen=True, eq=False, repr=False)
class Constant(Node):
    """One value, in every element."""

    value: Number


@dataclass(frozen=True, eq=False, repr=False)
class Iota(Node):
    """An integer that is a function of `coordinates(shape)` and of size symbols."""

    index: Index


@dataclass(frozen=True, eq=False, repr=False)
class Elementwise(Node):
    """A key of `PRIMITIVES`, over operands of the node's own shape."""

    primitive: str


@dataclass(frozen=True, eq=False, repr=False)
class View(Node):
    """The operand at `position`, a function of `coordinates(shape)` that stays in bounds."""

    position: tuple[Index, ...]

    def source_position(self, at: Sequence[Index]) -> tuple[Index, ...]:
        values = bind(coordinates(self.shape), at)
        return tuple(substitute(index, values) for index in self.position)


@dataclass(frozen=True)
class Placement:
    """Element p of a piece lands at `starts + p * steps`. Steps are positive."""

    starts: tuple[Size, ...]
    steps: tuple[int, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Mosaic(Node):
    """Operands laid side by side so that they cover the shape.

    They are disjoint, unless the mosaic is layered. Then it is a write (see `views.overwrite`):
    the first operand fills the whole shape, and the second lies over a part of it.
    """

    placements: tuple[Placement, ...]

    @property
    def is_layered(self) -> bool:
        return self.operands[0].shape == self.shape

    @property
    def is_dense(self) -> bool:
        """Whether the pieces are disjoint boxes without gaps."""
        steps = (step for placement in self.placements for step in placement.steps)
        return not self.is_layered and all(step == 1 for step in steps)


@dataclass(frozen=True, eq=False, repr=False)
class Gather(Node):
    """`numpy.take(source, indices, axis, mode="clip")`, with int64 indices.

    Where the axis is empty, the result is 0.
    """

    axis: int


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(Node):
    """Reduces `axes` of the operand to dimensions of 1, with add, mul, max or min."""

    reducer: str
    axes: tuple[int, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Contract(Reduce):
    """The sum over `axes` of the product of two operands of one shape, which are mostly views."""


@dataclass(frozen=True, eq=False, repr=False)
class Scan(Node):
    """The running reduction along an axis, each element included in its own result."""

    reducer: str
    axis: int


@dataclass(frozen=True, eq=False, repr=False)
class Scatter(Node):
    """The inverse of `Gather`, over (base, indices, updates), in row-major order of the updates.

    Each update is combined into base with `reducer`, or replaces it if that is None. One whose
    index is out of range is skipped.

    If it `is_elementwise`, each update has an index of its own, and keeps its coordinates along
    the other axes. The updates may then be shorter than base along those.
    """

    reducer: str | None
    axis: int
    is_elementwise: bool = False


@runtime_checkable
class Callee(Protocol):
    """Work that is opaque to the planner. Each back end knows the kinds that it can call."""

    @property
    def name(self) -> str: ...

    @property
    def points(self) -> Size:
        """How many parts it has that can run at once."""

    @property
    def work(self) -> Size:
        """About the nanoseconds that one core needs."""

    def interpret(self, operands: list[Array], sizes: Mapping[Index, int]) -> list[Array]: ...


@dataclass(frozen=True, eq=False, repr=False)
class Compound(Node):
    """Has no value itself, so its shape and type mean nothing: `Result`s read it.

    The last `carried` operands are the first results, as they are before it changes them.
    """

    results: Results
    carried: int


@dataclass(frozen=True, eq=False, repr=False)
class Call(Compound):
    callee: Callee


@dataclass(frozen=True, eq=False, repr=False)
class Result(Node):
    number: int

    @property
    def source(self) -> Compound:
        assert isinstance(self.operands[0], Compound)
        return self.operands[0]


@dataclass(frozen=True)
class Graph:
    """A pure function of the inputs. Every node reads the inputs as they were before the call.

    `updates` pairs an input with the value that it holds afterwards. `checks` are bool scalars:
    if number k is true, the call fails with status k + 1 and its results mean nothing.
    `origins` names the user's operator or source line behind a node.
    """

    inputs: tuple[Input, ...]
    outputs: tuple[Node, ...]
    updates: tuple[tuple[Input, Node], ...] = ()
    checks: tuple[Node, ...] = ()
    origins: Mapping[Node, str] = field(default_factory=dict)

    @property
    def roots(self) -> tuple[Node, ...]:
        return (*self.checks, *self.outputs, *(value for _, value in self.updates))

    def nodes(self) -> list[Node]:
        """The live nodes, operands first."""
        return topological(self.roots)

    def remapped(self, new: Mapping[Node, Node]) -> Graph:
        """The graph of the nodes that stand for this one's. They inherit the origins."""
        origins = {new[x]: self.origins[x] for x in reversed(list(new)) if x in self.origins}
        return Graph(
            self.inputs,
            tuple(new[output] for output in self.outputs),
            tuple((target, new[value]) for target, value in self.updates),
            tuple(new[check] for check in self.checks),
            origins,
        )

    def mapped(self, rewrite: Callable[[Node, Node], Node]) -> Graph:
        """`rewrite` takes each node, and the same operation on the rewritten operands."""
        new: dict[Node, Node] = {}
        for node in self.nodes():
            new[node] = rewrite(node, with_operands(node, (new[x] for x in node.operands)))
        return self.remapped(new)

    def with_all_origins(self) -> Graph:
        """A node without an origin is a part of the operator that reads it."""
        origins = dict(self.origins)
        for node in reversed(self.nodes() if origins else []):
            for operand in node.operands if node in origins else ():
                if operand.operands:
                    origins.setdefault(operand, origins[node])
        return replace(self, origins=origins)


class _HasOperands(Protocol):
    @property
    def operands(self) -> tuple[Self, ...]: ...


_Vertex = TypeVar("_Vertex", bound=_HasOperands)


def topological(roots: Sequence[_Vertex], stop: Container[_Vertex] = ()) -> list[_Vertex]:
    """Operands first. The operands of a vertex in `stop` are not visited."""
    order: dict[_Vertex, None] = {}
    stack = [(node, False) for node in reversed(roots)]
    while stack:
        node, is_ready = stack.pop()
        if is_ready or node in stop:
            order[node] = None
        elif node not in order:
            stack.append((node, True))
            stack.extend((operand, False) for operand in reversed(node.operands))
    return list(order)


def parameter(shape: Sequence[Size], dtype: DType) -> Input:
    return Input(tuple(shape), dtype, ())


def constant(value: Number, dtype: DType, shape: Sequence[Size] = ()) -> Node:
    return Constant(tuple(shape), dtype, (), dtype.convert(value))


def iota(shape: Sequence[Size], axis: int, dtype: DType = DType.int64) -> Node:
    """Each element's coordinate along `axis`."""
    return cast(Iota(tuple(shape), DType.int64, (), coordinates(shape)[axis]), dtype)


def size_value(size: Size, dtype: DType = DType.int64) -> Node:
    """A size as a scalar."""
    if isinstance(size, int):
        return constant(size, dtype)
    return cast(Iota((), DType.int64, (), size), dtype)


def call(
    callee: Callee, operands: Sequence[Node], new: Sequence[tuple[Shape, DType]], carried: int = 0
) -> list[Node]:
    """The carried results, and then the `new` ones."""
    results = (*((x.shape, x.dtype) for x in operands[len(operands) - carried :]), *new)
    made = Call((), DType.bool, tuple(operands), results, carried, callee)
    return [Result(shape, dtype, (made,), k) for k, (shape, dtype) in enumerate(results)]


def view(x: Node, shape: Sequence[Size], position: Sequence[Index]) -> Node:
    """`x` at `position`, written in `coordinates(shape)`. The caller keeps it in bounds."""
    shape, position = tuple(shape), tuple(position)
    if isinstance(x, Constant):
        return Constant(shape, x.dtype, (), x.value)
    if isinstance(x, Iota):
        return Iota(shape, x.dtype, (), substitute(x.index, bind(coordinates(x.shape), position)))
    if isinstance(x, View):
        composed = x.source_position(position)
        if sum(len(binaries(index)) for index in composed) <= _MOST_DIVISIONS:
            return _view(x.operands[0], shape, composed)
    return _view(x, shape, position)


def _view(x: Node, shape: Shape, position: tuple[Index, ...]) -> Node:
    if shape == x.shape and position == coordinates(shape):
        return x
    return View(shape, x.dtype, (x,), position)


def with_operands(node: Node, operands: Iterable[Node]) -> Node:
    """The same operation, on other operands of the same shapes and types."""
    operands = tuple(operands)
    if operands == node.operands:
        return node
    if isinstance(node, View):
        return view(operands[0], node.shape, node.position)
    return replace(node, operands=operands)


def broadcast_shapes(*shapes: Shape) -> Shape:
    """NumPy's rule. A symbol never counts as 1."""
    result: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for k, size in enumerate(shape, len(result) - len(shape)):
            if size != 1 and result[k] not in (1, size):
                listed = " and ".join(str(list(shape)) for shape in shapes)
                raise GraphError(f"shapes {listed} do not broadcast")
            result[k] = result[k] if size == 1 else size
    return tuple(result)


def broadcast_to(x: Node, shape: Sequence[Size]) -> Node:
    shape = tuple(shape)
    if x.shape == shape:
        return x
    if broadcast_shapes(x.shape, shape) != shape:
        raise GraphError(f"shape {list(x.shape)} does not broadcast to {list(shape)}")
    trailing = coordinates(shape)[len(shape) - x.rank :]
    return view(x, shape, [0 if n == 1 else i for n, i in zip(x.shape, trailing, strict=True)])


def apply(primitive: str, *operands: Operand) -> Node:
    """An elementwise primitive. Operands broadcast, and numbers take the nodes' type."""
    row = PRIMITIVES[primitive]
    assert len(operands) == row.arity and row.meaning is not None
    first_value = 1 if primitive == "select" else 0
    dtypes = {x.dtype for x in operands[first_value:] if isinstance(x, Node)}
    if len(dtypes) != 1:
        raise GraphError(f"{primitive} needs one data type, not {sorted(map(str, dtypes))}")
    (dtype,) = dtypes
    if dtype.kind not in row.kinds:
        raise GraphError(f"{primitive} does not take {dtype}")
    nodes = [x if isinstance(x, Node) else constant(x, dtype) for x in operands]
    if first_value:
        nodes[0] = cast(nodes[0], DType.bool)
    shape = broadcast_shapes(*(x.shape for x in nodes))
    spread = tuple(broadcast_to(x, shape) for x in nodes)
    return Elementwise(shape, DType.bool if row.compares else dtype, spread, primitive)


def where(condition: Node, chosen: Operand, otherwise: Operand) -> Node:
    return apply("select", condition, chosen, otherwise)


def cast(x: Node, dtype: DType) -> Node:
    return x if x.dtype is dtype else Elementwise(x.shape, dtype, (x,), "cast")


def bitcast(x: Node, dtype: DType) -> Node:
    if x.dtype.itemsize != dtype.itemsize or (x.dtype is DType.bool) != (dtype is DType.bool):
        raise GraphError(f"the bits of {x.dtype} cannot be read as {dtype}")
    return x if x.dtype is dtype else Elementwise(x.shape, dtype, (x,), "bitcast")
