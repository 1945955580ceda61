"""A kernel as instructions on tiles in the unified buffer.

    Body = (Instruction | Loop)*        where a Loop runs once for each tile of the inner axes

Instructions work on whole tiles, padding included, which holds anything. Only loads, stores and
reductions look at how much of a tile lies inside the axes. Bools are bit masks in the buffer and
bytes in memory; the unit can neither move nor broadcast a mask, so those go by way of float16.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from fusewright.graph.dtypes import DType, Number
from fusewright.graph.index import Axis, Index, at_most, axes_of, stride
from fusewright.kernel.ir import Const, Kernel, Load, Op, Position, Running, Store, Total, Value
from fusewright.kernel.sweeps import is_swept, needed, sweeps
from fusewright.llvm.reducing import neutral_number

Dims: TypeAlias = tuple[Axis | None, ...]

# A single value is padded to this many. The vendor's passes move operations on buffers of one
# element to the scalar unit, and crash on chains of them.
_SINGLE_LANES = 8


@dataclass(frozen=True, eq=False)
class Tile:
    """A dense buffer. `dims` has None where it does not vary, and has size 1."""

    dtype: DType
    dims: Dims

    @property
    def axes(self) -> list[Axis]:
        return [axis for axis in self.dims if axis is not None]

    def shape(self, padded: Mapping[Axis, int]) -> list[int]:
        sizes = [padded[axis] if axis else 1 for axis in self.dims]
        return sizes if self.axes else [*sizes[:-1], _SINGLE_LANES]


@dataclass(frozen=True)
class Scalar:
    dtype: DType
    value: Number


Operand: TypeAlias = Tile | Scalar


@dataclass(frozen=True)
class Instruction:
    """`opcode` is a primitive, or one of these, with its `detail`:

    load (Load) and store (Store): DMA. A store has no result.
    fetch (Load or Position): the scalar unit fills the tile. The operand is the load's shift.
    scan (the reducer): along the inner axis, onward from the second operand, which it updates.
    reduce (the reducer), broadcast and transpose: from the operand's dims to the result's.
    """

    opcode: str
    result: Tile | None
    operands: tuple[Operand, ...]
    detail: Load | Store | Position | str | None = None

    @property
    def tiles(self) -> list[Tile]:
        return [x for x in (self.result, *self.operands) if isinstance(x, Tile)]


@dataclass(frozen=True)
class Loop:
    body: tuple[Instruction, ...]


Body: TypeAlias = tuple[Instruction | Loop, ...]

_COMMUTES = {"add", "mul", "max", "min", "eq", "ne"}
# Which operands may be scalars.
_SCALARS = {"sub": (0, 1), "div": (0, 1), "select": (1, 2), "lt": (1,), "le": (1,)}
_SCALARS |= dict.fromkeys(_COMMUTES, (1,))


def instructions(body: Body) -> Iterator[Instruction]:
    for item in body:
        yield from item.body if isinstance(item, Loop) else (item,)


def unit_axis(offset: Index, axes: Iterable[Axis]) -> Axis | None:
    """The axis along which an offset moves by one element."""
    return next((axis for axis in axes if stride(offset, axis) == 1), None)


def lower(kernel: Kernel, layout: Sequence[Axis], resident: bool) -> Body:
    """`layout` lists the axes of a tile, slowest first. A `resident` tile holds the inner axes
    whole, so that values outlive their sweep. Otherwise each sweep loads and computes afresh."""
    lowering = _Lowering(kernel, layout)
    if resident:
        lowering.run(kernel.values, kernel.stores)
    else:
        lowering.run_sweeps()
    return tuple(lowering.body)


class _Lowering:
    def __init__(self, kernel: Kernel, layout: Sequence[Axis]) -> None:
        self.kernel = kernel
        self.layout: Dims = (*[None] * (2 - len(layout)), *layout)
        self.body: list[Instruction | Loop] = []
        self.known: dict[Value, Operand] = {}
        self.carries: dict[Value, Tile] = {}  # what each scan has come to, in a loop

    def run(self, values: Iterable[Value], stores: Iterable[Store]) -> None:
        """Stores each value at once, to free its tile, unless a load may still need the place."""
        early: dict[Value, list[Store]] = {}
        late: list[Store] = []
        for store in stores:
            is_late = store.buffer in self.kernel.reads or store.value in self.known
            (late if is_late else early.setdefault(store.value, [])).append(store)
        for value in values:
            if value not in self.known:
                self.known[value] = self._compute(value)
                for store in early.get(value, ()):
                    self._store(store)
        for store in late:
            self._store(store)

    def run_sweeps(self) -> None:
        kernel = self.kernel
        for sweep in sweeps(kernel):
            values = needed(kernel, sweep.roots)
            self.run([v for v in values if v.axes.isdisjoint(kernel.inner)], ())
            wholes: dict[Value, Tile] = {total: self._neutral(total) for total in sweep.totals}
            self.carries = {x: self._neutral(x) for x in values if isinstance(x, Running)}
            around, known = self.body, self.known
            self.body, self.known = [], dict(known)
            self.run(needed(kernel, [v for store in sweep.stores for v in store.operands]), ())
            for total in sweep.totals:
                whole = wholes[total]
                self.run(needed(kernel, list(total.operands)), ())
                self.body.append(Instruction(total.reducer, whole, (whole, self._total(total))))
            self.run((), sweep.stores)
            around.append(Loop(tuple(instructions(tuple(self.body)))))
            self.body, self.known = around, {**known, **wholes}
        last = [store for store in kernel.stores if not is_swept(kernel, store)]
        self.run(needed(kernel, [store.value for store in last]), last)

    def _dims(self, axes: Collection[Axis]) -> Dims:
        return tuple(axis if axis in axes else None for axis in self.layout)

    def _add(
        self,
        opcode: str,
        dtype: DType,
        dims: Dims,
        *operands: Operand,
        detail: Load | Position | str | None = None,
    ) -> Tile:
        result = Tile(dtype, dims)
        self.body.append(Instruction(opcode, result, operands, detail))
        return result

    def _compute(self, value: Value) -> Operand:
        dims = self._dims(value.axes)
        match value:
            case Const():
                return Scalar(value.dtype, value.value)
            case Position():
                return self._add("fetch", value.dtype, dims, detail=value)
            case Load():
                return self._load(value, dims)
            case Total():
                return self._total(value)
            case Running():
                return self._scan(value, dims)
        assert isinstance(value, Op)
        return self._apply(
            value.primitive, value.dtype, dims, [self.known[x] for x in value.operands]
        )

    def _apply(self, primitive: str, dtype: DType, dims: Dims, operands: list[Operand]) -> Tile:
        if composed := self._composed(primitive, dtype, dims, operands):
            return composed
        if primitive in _COMMUTES and isinstance(operands[0], Scalar):
            operands = operands[::-1]
        # The device lacks some of the routines for int64 scalars.
        takes_scalars = dtype is not DType.int64 and any(isinstance(x, Tile) for x in operands)
        scalars = _SCALARS.get(primitive, ()) if takes_scalars else ()
        spread = [
            x if isinstance(x, Scalar) and k in scalars else self._filled(x, dims)
            for k, x in enumerate(operands)
        ]
        return self._add(primitive, dtype, dims, *spread)

    def _composed(
        self, primitive: str, dtype: DType, dims: Dims, operands: list[Operand]
    ) -> Tile | None:
        """A primitive that has no sound instruction, from those that have.

        The vendor's CPU lowering takes `vnot` for a copy, and its passes fail on a mask that
        selects both int64 and other values.
        """

        def apply(name: str, *arguments: Operand, giving: DType = dtype) -> Tile:
            return self._apply(name, giving, dims, list(arguments))

        first, *rest = operands
        match primitive, dtype:
            case "select", DType.bool:
                numbers = map(self._as_number, rest)
                return self._as_mask(apply("select", first, *numbers, giving=DType.float16))
            case "select", DType.int64:
                sides = Scalar(DType.int32, 1), Scalar(DType.int32, 0)
                is_chosen = apply("cast", apply("select", first, *sides, giving=DType.int32))
                return apply("add", rest[1], apply("mul", apply("sub", *rest), is_chosen))
            case "not", DType.bool:
                return apply("eq", self._as_number(first), Scalar(DType.float16, 0.0))
            case "not", _:
                return apply("sub", Scalar(dtype, -1), first)
            case "neg", _:
                return apply("mul", first, Scalar(dtype, dtype.convert(-1)))
            case "copysign", _:
                return apply("or", apply("abs", first), apply("and", *rest, Scalar(dtype, -0.0)))
        return None

    def _filled(self, operand: Operand, dims: Dims) -> Tile:
        if isinstance(operand, Tile) and operand.dims == dims:
            return operand
        if operand.dtype is DType.bool:
            return self._as_mask(self._filled(self._as_number(operand), dims))
        return self._add("broadcast", operand.dtype, dims, operand)

    def _as_number(self, mask: Operand) -> Operand:
        half = DType.float16
        if isinstance(mask, Scalar):
            return Scalar(half, float(mask.value))
        return self._add("select", half, mask.dims, mask, Scalar(half, 1.0), Scalar(half, 0.0))

    def _as_mask(self, tile: Tile) -> Tile:
        return self._add("ne", DType.bool, tile.dims, tile, Scalar(tile.dtype, 0.0))

    def _transposed(self, tile: Tile, dims: Dims) -> Tile:
        return tile if tile.dims == dims else self._add("transpose", tile.dtype, dims, tile)

    def _load(self, load: Load, dims: Dims) -> Tile:
        is_bool = load.dtype is DType.bool
        stored = DType.int8 if is_bool else load.dtype
        if _suits_dma(load, [axis for axis in dims if axis is not None]):
            tile = self._add("load", stored, _as_in_memory(load.offset, dims), detail=load)
        else:
            shift = [self._filled(self.known[x], self._dims(x.axes)) for x in load.operands]
            tile = self._add("fetch", stored, dims, *shift, detail=load)
        if not is_bool:
            return self._transposed(tile, dims)
        number = self._add("cast", DType.float16, tile.dims, tile)
        return self._as_mask(self._transposed(number, dims))

    def _store(self, store: Store) -> None:
        assert not store.revisits and store.condition is None
        value, dims = self.known[store.value], self._dims(axes_of(store.offset))
        is_bool = value.dtype is DType.bool
        tile = self._filled(self._as_number(value) if is_bool else value, dims)
        tile = self._transposed(tile, _as_in_memory(store.offset, dims))
        if is_bool:
            tile = self._add("cast", DType.int8, tile.dims, tile)
        self.body.append(Instruction("store", None, (tile,), store))

    def _neutral(self, value: Total | Running) -> Tile:
        dims = self._dims(value.axes.difference(self.kernel.inner))
        return self._filled(Scalar(value.dtype, neutral_number(value)), dims)

    def _scan(self, scan: Running, dims: Dims) -> Tile:
        carry = self.carries.get(scan) or self._neutral(scan)
        terms = self._filled(self.known[scan.operands[0]], dims)
        if dims != carry.dims:
            return self._add("scan", scan.dtype, dims, terms, carry, detail=scan.reducer)
        result = self._add(scan.reducer, scan.dtype, dims, carry, terms)
        self.body.append(Instruction(scan.reducer, carry, (carry, terms)))
        return result

    def _total(self, total: Total) -> Tile:
        """One axis at a time, from the ends inwards: the unit cannot reduce a middle one."""
        inner = self.kernel.inner
        dims = self._dims(total.axes.union(inner))
        operands = [self.known[x] for x in total.operands]
        if len(operands) == 2:
            operands = [self._apply("mul", total.dtype, dims, operands)]
        tile = self._filled(operands[0], dims)
        while any(axis in inner for axis in tile.axes):
            gone = tile.axes[0] if tile.axes[0] in inner else tile.axes[-1]
            assert gone in inner
            fewer = tuple(None if axis == gone else axis for axis in tile.dims)
            tile = self._add("reduce", total.dtype, fewer, tile, detail=total.reducer)
        return tile


def _suits_dma(load: Load, axes: list[Axis]) -> bool:
    """Whether the tile is rows of neighbouring elements, which follow each other in memory."""
    if load.guarded or load.shift:
        return False
    unit = unit_axis(load.offset, axes)
    if unit is None:
        return not axes
    steps = [stride(load.offset, axis) for axis in axes if axis != unit]
    return all(step is not None and at_most(unit.extent, step) for step in steps)


def _as_in_memory(offset: Index, dims: Dims) -> Dims:
    """DMA reorders rows freely, but a row's own axis must come last."""
    axes = [axis for axis in dims if axis is not None]
    unit = unit_axis(offset, axes)
    swap: dict[Axis | None, Axis] = {unit: axes[-1], axes[-1]: unit} if unit else {}
    return tuple(swap.get(axis, axis) for axis in dims)
