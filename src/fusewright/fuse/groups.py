"""A group is a set of stages that will be one kernel, and the order among groups."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from fusewright.graph.index import Axis, Index, substitute
from fusewright.kernel.axes import merge_contiguous
from fusewright.kernel.ir import (
    Buffer,
    Conversion,
    Invocation,
    Kernel,
    Load,
    Step,
    Store,
    Total,
    Value,
    Values,
)
from fusewright.kernel.ir import cost as value_cost


@dataclass(frozen=True)
class Member:
    """`axes` gives each of the stage's axes in the group's. One that runs `across` reduces the
    group's outer axes, so its result is whole only after the kernel."""

    number: int
    stage: Kernel
    axes: Mapping[Axis, Index]
    across: bool = False


@dataclass(eq=False)
class Group:
    """`reads` and `writes` hold offsets; None stands for one that comes from data or a call."""

    first: Step
    numbers: int  # of the stages inside, as a bit set
    members: list[Member] = field(default_factory=list)
    outer: list[Axis] = field(default_factory=list)
    inner: list[Axis] = field(default_factory=list)
    reads: dict[Buffer, set[Index | None]] = field(default_factory=dict)
    writes: dict[Buffer, Index | None] = field(default_factory=dict)
    cost: int = 0
    before: set[Group] = field(default_factory=set)
    after: set[Group] = field(default_factory=set)
    ancestors: int = 0  # the stages that must run first, as a bit set

    @staticmethod
    def of(step: Step, number: int) -> Group:
        group = Group(step, 1 << number)
        if not isinstance(step, Kernel):
            group.reads = {buffer: {None} for buffer in step.reads}
            group.writes = dict.fromkeys(step.writes)
            return group
        group.members = [Member(number, step, {axis: axis for axis in step.axes})]
        group.outer, group.inner = list(step.outer), list(step.inner)
        for load in step.loads:
            offset = None if load.shift or load.guarded else load.offset
            group.reads.setdefault(load.buffer, set()).add(offset)
        group.writes = {s.buffer: None if s.shift else s.offset for s in step.stores}
        group.cost = sum(map(value_cost, step.values))
        return group

    @property
    def start(self) -> int:
        """The number of the earliest stage."""
        return (self.numbers & -self.numbers).bit_length() - 1

    @property
    def axes(self) -> list[Axis]:
        return self.outer + self.inner

    def follows(self, other: Group) -> bool:
        return bool(self.ancestors & other.numbers)

    def wait_for(self, earlier: Iterable[Group]) -> None:
        gained = 0
        for group in earlier:
            if group is not self:
                self.before.add(group)
                group.after.add(self)
                gained |= group.ancestors | group.numbers
        self._spread(gained & ~self.numbers)

    def _spread(self, ancestors: int) -> None:
        waiting = [self]
        while waiting:
            group = waiting.pop()
            if ancestors & ~group.ancestors:
                group.ancestors |= ancestors
                waiting.extend(group.after)

    def substitute(self, axes: Mapping[Axis, Index]) -> None:
        """Rewrites all indices. The caller sets `outer` and `inner`."""
        if not axes:
            return
        self.members = [
            replace(member, axes={a: substitute(i, axes) for a, i in member.axes.items()})
            for member in self.members
        ]
        self.reads = {b: {moved(i, axes) for i in offsets} for b, offsets in self.reads.items()}
        self.writes = {buffer: moved(offset, axes) for buffer, offset in self.writes.items()}

    def absorb(self, other: Group) -> None:
        """Takes in a group that is already written in this one's axes."""
        self.members += other.members
        for buffer, offsets in other.reads.items():
            self.reads.setdefault(buffer, set()).update(offsets)
        self.writes |= other.writes
        self.cost += other.cost
        self.numbers |= other.numbers
        for group in other.before:
            group.after.remove(other)
        for group in other.after:
            group.before.remove(other)
        self.ancestors &= ~self.numbers
        self.wait_for(other.before)
        for group in (self.after | other.after) - {self}:
            group.wait_for([self])

    def step(
        self, is_read: set[Buffer], passed: set[Buffer], renamed: Mapping[Buffer, Buffer]
    ) -> Step:
        """The finished step. It stores only to buffers in `is_read`, under their new names.

        Other steps read those that are `passed`.
        """
        if isinstance(self.first, Invocation):
            reads, writes = (
                tuple(renamed.get(buffer, buffer) for buffer in buffers)
                for buffers in (self.first.reads, self.first.writes)
            )
            return replace(self.first, reads=reads, writes=writes)
        values, inner = Values(), tuple(self.inner)
        stores: dict[Buffer, Store] = {}
        origins: dict[str, None] = {}

        def forwarded(value: Value) -> Value | None:
            if not isinstance(value, Load) or value.buffer not in stores:
                return None
            stored = stores[value.buffer].value
            if isinstance(stored, Conversion) and value.buffer in passed:
                # The half stays rounded, or a formula of it would differ between two kernels.
                return values.cast(stored.operands[0], stored.dtype)
            return stored

        for member in sorted(self.members, key=lambda member: member.number):
            (store,) = member.stage.stores
            if member.across:
                assert isinstance(store.value, Total)
                store = replace(store, value=store.value.operands[0], reducer=store.value.reducer)
            (stores[store.buffer],) = values.copy([store], member.axes, inner, forwarded, renamed)
            origins |= dict.fromkeys(member.stage.origins)
        kept = tuple(store for buffer, store in stores.items() if buffer in is_read)
        return merge_contiguous(Kernel(tuple(self.outer), inner, kept, origins=tuple(origins)))


def moved(offset: Index | None, axes: Mapping[Axis, Index]) -> Index | None:
    return None if offset is None else substitute(offset, axes)
