"""What the code at some point of a program can reach, and how it hands that to a task."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from fusewright.graph.index import Atom, Bounded, Size, Symbol
from fusewright.kernel.ir import Buffer
from fusewright.llvm.builder import I8, I64, PTR, Function, Reg
from fusewright.llvm.indices import emit_index
from fusewright.targets.cpu.codegen.place import Place

# The argument of a task, and what finds the same buffers and sizes from that inside the task.
Closure = tuple[Reg, Callable[[Reg], "Scope"]]


@dataclass(frozen=True)
class Layout:
    """Where the arguments of `fusewright_run` hold each top-level buffer and each size."""

    slots: Mapping[Buffer, int]
    offsets: Mapping[Buffer, Size]  # in scratch memory
    symbols: tuple[Symbol, ...]
    places: Mapping[Size, int]


@dataclass(frozen=True)
class Scope:
    """At the top level, buffers are looked up in `table`. Inside a nest, they are `pointers`.

    Without `launch`, the code runs in a task, and shares nothing out. `flags` gives, for each
    check of a body, the top-level check that it stands for.
    """

    fn: Function
    layout: Layout
    sizes: Reg
    table: Reg | None = None
    launch: Reg | None = None
    pointers: Mapping[Buffer, Reg] = field(default_factory=dict)
    counters: Mapping[Bounded, Reg] = field(default_factory=dict)
    flags: Mapping[Buffer, Reg] = field(default_factory=dict)
    budget: Reg | None = None  # points to the nanoseconds left until the next poll for signals

    @property
    def bound(self) -> dict[Atom, Reg]:
        return {**{x: self.size(x) for x in self.layout.symbols}, **dict(self.counters.items())}

    def size(self, size: Size) -> Reg:
        """A number, a symbol or one of the measured sizes."""
        if isinstance(size, int):
            return self.fn.const(I64, size)
        return self.fn.pure(I64, f"load i64, {self.sizes.offset(I64, self.layout.places[size])}")

    def index(self, size: Size) -> Reg:
        return emit_index(self.fn, size, self.bound)

    def pointer(self, buffer: Buffer) -> Reg:
        if self.table is None:
            return self.pointers[buffer]
        slots = self.layout.slots
        slot = self.table.offset(PTR, slots.get(buffer, len(slots)))
        start = self.size(self.layout.offsets.get(buffer, 0))
        return slot.load(PTR).offset(I8, start)

    def place(self, buffers: Sequence[Buffer]) -> Place:
        return Place(self.fn, {buffer: self.pointer(buffer) for buffer in buffers}, self.bound)

    def closure(self, buffers: Collection[Buffer]) -> Closure:
        """For a task that uses these buffers."""
        if self.table is not None and not self.layout.symbols:
            return self.table, lambda own: Scope(own.fn, self.layout, own, own)
        words = [self.table or self.sizes, self.sizes]
        if self.table is None:
            words = [self.sizes, *map(self.pointer, buffers), *self.counters.values()]
        start = self.fn.alloca(8 * len(words))
        for k, word in enumerate(words):
            start.offset(PTR, k).store(word)

        def reopen(own: Reg) -> Scope:
            first, *rest = (own.offset(PTR, k).load(word.type) for k, word in enumerate(words))
            if self.table is not None:
                return Scope(own.fn, self.layout, rest[0], first)
            return replace(self.moved(first, buffers, rest), launch=None)

        return start, reopen

    def moved(self, sizes: Reg, buffers: Collection[Buffer], words: Sequence[Reg]) -> Scope:
        """In another function, where `words` are the buffers' pointers and then the counters."""
        pointers = dict(zip(buffers, words, strict=False))
        counters = dict(zip(self.counters, words[len(buffers) :], strict=True))
        return Scope(sizes.fn, self.layout, sizes, pointers=pointers, counters=counters)
