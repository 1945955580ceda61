"""Decides whether two groups can be one kernel, and makes them so."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Mapping
from dataclasses import replace

from fusewright.fuse.align import Alignment, align
from fusewright.fuse.groups import Group, moved
from fusewright.graph.index import Axis, Index, at_most, axes_of
from fusewright.kernel.axes import fastest_axis
from fusewright.kernel.ir import Buffer, Kernel, Total

# Past these, registers and prefetchers run out, and LLVM's time grows faster than the code.
_MOST_OPERANDS = 40
_LARGEST_COST = 700


class Refusal(enum.Enum):
    OPAQUE = "a call, a loop, a branch or a scatter fuses with nothing"
    PIECES = "the value is put together from several kernels' writes"
    CYCLE = "another kernel must run between them"
    CHECK = "an argument is written only after the checks have passed"
    TOO_LARGE = "the kernel would be too large"
    LOOPS = "their loops cannot be lined up"
    ELSEWHERE = "an element is needed at another point than the one that computes it"
    BROADCAST = "the smaller part is computed once, not for each use"
    AXES = "they reduce over different axes"
    LATE = "a reduction over the rows is whole only after the kernel"
    CONTRACTION = "a contraction takes only an elementwise epilogue"
    ORDER = "a reduction would walk memory in two orders"


def merge(
    ours: Group, theirs: Group, shared: Buffer, numbers: Iterator[int], across: bool
) -> Refusal | None:
    """Moves `theirs` into `ours`, lined up on a buffer that both touch, or says why not.

    With `across`, a kernel may reduce over its rows as well as along them.
    """
    if refusal := _refuse_outright(ours, theirs):
        return refusal
    our_offset, their_offset = _offset(ours, shared), _offset(theirs, shared)
    if our_offset is None or their_offset is None:
        return Refusal.ELSEWHERE
    alignment = align(ours.axes, our_offset, theirs.axes, their_offset, numbers)
    if alignment is None:
        return Refusal.LOOPS
    sides = _Side(ours, alignment), _Side(theirs, alignment)
    if moved(our_offset, sides[0].change) != moved(their_offset, sides[1].change):
        return Refusal.ELSEWHERE
    # The side whose loops the kernel keeps: the larger, else the one that reduces along rows.
    host, guest = sorted(sides, key=lambda s: (len(s.axes), bool(s.inner), not s.is_columns))[::-1]
    if not host.inner and len(host.axes) == len(guest.axes):
        host, guest = sides
    crosses = across and _crosses(host, guest)
    if refusal := _refuse_nests(host, guest, crosses) or _refuse_flow(host, guest, crosses):
        return refusal
    if crosses:
        guest.group.members = [replace(m, across=bool(m.stage.inner)) for m in guest.group.members]
    for side in sides:
        side.group.substitute(side.change)
    ours.outer, ours.inner = host.outer, host.inner
    ours.absorb(theirs)
    return None


def reduces_columns(kernel: Kernel) -> bool:
    """Whether a plain reduction leaves alone the axis along which its operands lie in memory."""
    if not kernel.inner or kernel.is_contraction or kernel.is_scan:
        return False
    whole = [load.offset for load in kernel.loads if len(axes_of(load.offset)) == len(kernel.axes)]
    return bool(whole) and fastest_axis(whole[0]) in kernel.outer


class _Side:
    """A group as it would be in the common axes."""

    def __init__(self, group: Group, alignment: Alignment) -> None:
        self.group = group
        self.outer, self.inner = alignment.expand(group.outer), alignment.expand(group.inner)
        self.axes = {*self.outer, *self.inner}
        self.change: Mapping[Axis, Index] = alignment.substitution(group.axes)
        self.reductions = [m.stage for m in group.members if m.stage.inner and not m.across]
        self.is_columns = bool(self.reductions) and reduces_columns(self.reductions[0])
        self.is_contraction = any(stage.is_contraction for stage in self.reductions)

    def fastest_axes(self) -> set[Axis | None]:
        group = self.group
        offsets = [*group.writes.values(), *(i for found in group.reads.values() for i in found)]
        whole = {i for i in offsets if i is not None and len(axes_of(i)) == len(group.axes)}
        return {fastest_axis(moved(offset, self.change) or 0) for offset in whole}


def _offset(group: Group, buffer: Buffer) -> Index | None:
    if buffer in group.writes:
        return group.writes[buffer]
    offsets = group.reads[buffer]
    return next(iter(offsets)) if len(offsets) == 1 else None


def _refuse_outright(ours: Group, theirs: Group) -> Refusal | None:
    for group in (ours, theirs):
        if not isinstance(group.first, Kernel) or group.first.stores[0].shift:
            return Refusal.OPAQUE
    if not ours.writes.keys().isdisjoint(theirs.writes):
        return Refusal.PIECES
    for late, early in ((ours, theirs), (theirs, ours)):
        if late.follows(early) and any(g is not early and g.follows(early) for g in late.before):
            return Refusal.CYCLE
    operands = (ours.reads.keys() | theirs.reads.keys()) - ours.writes.keys() - theirs.writes.keys()
    if len(operands) > _MOST_OPERANDS or ours.cost + theirs.cost > _LARGEST_COST:
        return Refusal.TOO_LARGE
    return None


def _crosses(host: _Side, guest: _Side) -> bool:
    """Whether the guest's reductions can run down the host's rows, with nothing waiting on them."""
    if not guest.is_columns or host.is_columns or set(guest.inner) != set(host.outer):
        return False
    group = guest.group
    results = {stage.writes[0] for stage in guest.reductions}
    others = [offset or 0 for buffer, offset in group.writes.items() if buffer not in results]
    return (
        guest.axes == host.axes
        and all(at_most(1, axis.extent) for axis in host.outer)
        and results.isdisjoint(group.reads)
        and not any(member.across for member in group.members)
        and all(isinstance(stage.stores[0].value, Total) for stage in guest.reductions)
        and all(len(axes_of(offset)) == len(group.axes) for offset in others)
    )


def _refuse_nests(host: _Side, guest: _Side, crosses: bool) -> Refusal | None:
    is_row_level = guest.axes != host.axes
    if host.is_contraction or guest.is_contraction:
        is_epilogue = host.is_contraction and not guest.inner and guest.axes == set(host.outer)
        return None if is_epilogue else Refusal.CONTRACTION
    if is_row_level:
        if guest.inner:
            return Refusal.AXES
        return None if host.inner and guest.axes == set(host.outer) else Refusal.BROADCAST
    if guest.inner and set(guest.inner) != set(host.inner) and not crosses:
        return Refusal.AXES
    is_scan = any(stage.is_scan for stage in (*host.reductions, *guest.reductions))
    if is_scan and (len(host.inner) > 1 or crosses):
        return Refusal.LOOPS
    if host.inner and len(host.fastest_axes() | guest.fastest_axes()) > 1:
        return Refusal.ORDER
    return None


def _refuse_flow(host: _Side, guest: _Side, crosses: bool) -> Refusal | None:
    """Whatever one side writes, the other must read at the very point that computes it."""
    for writer, reader in ((host, guest), (guest, host)):
        members = writer.group.members
        is_crossing = crosses and writer is guest
        late = {m.stage.writes[0] for m in members if m.across or (is_crossing and m.stage.inner)}
        for buffer in writer.group.writes.keys() & reader.group.reads.keys():
            if buffer in late:
                return Refusal.LATE
            written = moved(writer.group.writes[buffer], writer.change)
            if any(moved(i, reader.change) != written for i in reader.group.reads[buffer]):
                return Refusal.ELSEWHERE
    return None
