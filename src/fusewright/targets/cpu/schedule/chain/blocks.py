"""Restricts the kernels of a chain to one block of the rows that they share.

A buffer that one of them writes and another reads is a link. Each kernel must walk all its links
from the outside in along the same parallel axes, its leading ones, though it may have them split
or merged differently from the others. A block is then the same stretch of every link.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from fusewright.graph.index import (
    Axis,
    Bounded,
    Index,
    Size,
    ceil_div,
    estimate,
    exact_quotient,
    minimum,
    stride,
    substitute,
    unflatten,
    volume,
    within,
)
from fusewright.kernel.axes import fastest_axis, merge_contiguous
from fusewright.kernel.ir import (
    BindStep,
    Buffer,
    Kernel,
    Load,
    LoopStep,
    Program,
    Store,
    Value,
    Values,
)
from fusewright.llvm.processor import Processor
from fusewright.schedule.tiling import even_share
from fusewright.targets.cpu.schedule.contraction.cuts import box

_BLOCK_SYMBOLS = 2 << 20
# With fewer rows, packing the operand that they all meet takes a tenth of the time or more.
_LEAST_ROWS = 96
_WANTED_BLOCKS, _LEAST_BLOCKS = 48, 16


def cut_into_blocks(
    kernels: Sequence[Kernel], unshared: Collection[Buffer], processor: Processor
) -> LoopStep | None:
    """A parallel loop over the blocks. `unshared` are the buffers that no other step uses."""
    written = {buffer for kernel in kernels for buffer in kernel.writes}
    links = {buffer for kernel in kernels for buffer in kernel.reads if buffer in written}
    leading = [_leading_axes(kernel, links) for kernel in kernels]
    shape = _common_shape(leading)
    if not shape:
        return None
    largest = kernels[0].stores[0]
    row = fastest_axis(largest.offset)
    size = estimate(largest.buffer.nbytes)
    least = _LEAST_ROWS * estimate(row.extent if row else 1) * largest.buffer.dtype.itemsize
    wanted = max(least, min(processor.l2 // 4, size // _WANTED_BLOCKS))
    units = [Axis(k, extent) for k, extent in enumerate(shape)]
    taken = box(units[::-1], wanted * estimate(volume(shape)) // max(1, size)) or {units[-1]: 1}
    cut, count = next(iter(taken.items()))
    if isinstance(cut.extent, int):
        count = even_share(cut.extent, count)
    blocks = _Blocks(shape[: cut.number + 1], count)
    if isinstance(blocks.count, int) and blocks.count < _LEAST_BLOCKS:
        return None
    own = {
        link: replace(link, size=link.size // volume(blocks.shape) * count)
        for link in links
        if link in unshared
    }
    restricted = [blocks.restrict(*pair, own) for pair in zip(kernels, leading, strict=True)]
    local = set(own.values())
    reads = tuple({x: None for kernel in restricted for x in kernel.reads if x not in local})
    writes = tuple({x: None for kernel in restricted for x in kernel.writes if x not in local})
    common = reads, writes, (), tuple({x: None for kernel in kernels for x in kernel.origins})
    bound = BindStep((Program(reads, writes, tuple(restricted)),), *common, blocks.bindings)
    return LoopStep((Program(reads, writes, (bound,)),), *common, blocks.number, is_parallel=True)


def _leading_axes(kernel: Kernel, links: Collection[Buffer]) -> list[Axis]:
    accesses = [access for access in kernel.accesses if access.buffer in links]
    is_irregular = any(x.shift or (isinstance(x, Load) and x.guarded) for x in accesses)
    if is_irregular or kernel.limits or any(store.revisits for store in kernel.stores):
        return []

    def leads(access: Load | Store, axes: list[Axis]) -> bool:
        step = exact_quotient(access.buffer.size, volume(axis.extent for axis in axes))
        rest = substitute(access.offset, dict.fromkeys(axes, 0))
        return step is not None and stride(access.offset, axes[-1]) == step and within(rest, step)

    axes: list[Axis] = []
    while found := [
        axis
        for axis in kernel.outer
        if axis not in axes and all(leads(access, [*axes, axis]) for access in accesses)
    ]:
        axes.append(found[0])
    return axes


def _running_volumes(extents: Sequence[Size]) -> list[Size]:
    return [volume(extents[: k + 1]) for k in range(len(extents))]


def _common_shape(leading: Sequence[list[Axis]]) -> list[Size]:
    """The longest shape of which every kernel's leading axes, split as needed, make the start."""
    waiting = [[axis.extent for axis in axes] for axes in leading]
    shape: list[Size] = []
    while all(waiting):
        firsts = [extents[0] for extents in waiting]
        factors = [n for n in firsts if all(exact_quotient(x, n) is not None for x in firsts)]
        if not factors:
            break
        shape.append(factors[0])
        for extents in waiting:
            rest = extents[0] // factors[0]
            extents[:1] = [] if rest == 1 else [rest]
    return shape


class _Blocks:
    """Stretches of `count` along the last axis of `shape`, at one point of the others."""

    def __init__(self, shape: list[Size], count: int) -> None:
        self.shape, across = shape, ceil_div(shape[-1], count)
        self.count = volume(shape[:-1]) * across
        self._symbols: Iterator[int] = itertools.count(_BLOCK_SYMBOLS)
        self.number = Bounded(next(self._symbols), self.count - 1, hint=0)
        self.bindings: dict[Bounded, Buffer | Size] = {}
        first = self.number % across * count
        self.start = self.number // across * shape[-1] + first
        is_even = exact_quotient(shape[-1], count) is not None
        self.length = count if is_even else self._named(minimum(count, shape[-1] - first), count)

    def _named(self, index: Index, most: int | None = None) -> Index:
        if isinstance(index, int):
            return index
        symbol = Bounded(next(self._symbols), most, least=1 if most else 0, hint=most or 0)
        self.bindings[symbol] = index
        return symbol

    def restrict(self, kernel: Kernel, leading: list[Axis], own: Mapping[Buffer, Buffer]) -> Kernel:
        """The last axis that the block reaches is cut short, and those before it are fixed."""
        extents = [axis.extent for axis in leading]
        shares = [exact_quotient(n, volume(self.shape)) for n in _running_volumes(extents)]
        depth, share = next((k, n) for k, n in enumerate(shares) if n is not None)
        *fixed, last = axes = leading[: depth + 1]
        length = self.length * share
        part = [] if length == 1 else [Axis(max(a.number for a in kernel.axes) + 1, length)]
        inside = dict.fromkeys(fixed, 0) | {last: sum(part, 0)}
        corner = map(self._named, unflatten(self.start * share, extents[: depth + 1]))
        outside = {axis: at + inside[axis] for axis, at in zip(axes, corner, strict=True)}
        values = Values()

        def local(value: Value) -> Value | None:
            if isinstance(value, Load) and value.buffer in own:
                return values.load(own[value.buffer], substitute(value.offset, inside))
            return None

        stores = [
            replace(new, buffer=own[old.buffer], offset=substitute(old.offset, inside))
            if old.buffer in own
            else new
            for old, new in zip(
                kernel.stores, values.copy(kernel.stores, outside, kernel.inner, local), strict=True
            )
        ]
        outer = [
            x
            for axis in kernel.outer
            if axis not in fixed
            for x in (part if axis == last else [axis])
        ]
        return merge_contiguous(replace(kernel, outer=tuple(outer), stores=tuple(stores)))
