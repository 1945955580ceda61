"""Writes a finished block to memory without reading its lines into the cache."""

from __future__ import annotations

from fusewright.graph.index import estimate, minimum, substitute, volume
from fusewright.kernel.ir import Kernel, Store
from fusewright.llvm.builder import I1, I8, I32, I64, PTR, VOID, Function, Module
from fusewright.llvm.processor import LINE
from fusewright.targets.cpu.codegen.blocks import Stretch
from fusewright.targets.cpu.codegen.memory import prefetch
from fusewright.targets.cpu.codegen.place import Place

_FLUSH = "stream_out"


class Stage:
    """A stack buffer for one block of a store. `pointer` leads the store's offsets into it."""

    def __init__(
        self, place: Place, kernel: Kernel, store: Store, stretches: list[Stretch]
    ) -> None:
        self.buffer, itemsize = store.buffer, store.buffer.dtype.itemsize
        row = volume(axis.extent for axis in kernel.inner) * itemsize
        corner = dict.fromkeys(kernel.inner, 0) | {s.loop.axis: s.start for s in stretches}
        start = place.index(substitute(store.offset, corner) * itemsize)
        most = volume(minimum(s.loop.block, s.loop.axis.extent) for s in stretches)
        self._size = place.index(volume(s.stop - s.start for s in stretches) * row)
        self._source = place.fn.alloca(estimate(most * row), LINE)
        self._target = place.pointers[store.buffer].offset(I8, start)
        self.pointer = self._source.offset(I8, -start)
        end = self._target.offset(I8, self._size)
        with place.fn.when((end.convert("ptrtoint", I64) & LINE - 1).ne(0)):
            prefetch(end, for_writing=True)

    def flush(self) -> None:
        """The parts of lines at both ends go through the cache."""
        fn = self._target.fn
        if _FLUSH not in fn.module.functions:
            _define(fn.module.function(_FLUSH, VOID, [PTR, PTR, I64]))
        fn.call(_FLUSH, VOID, [self._target, self._source, self._size])


def fence(fn: Function) -> None:
    """Streamed stores are not ordered with the one that tells other threads that we are done."""
    fn.call("llvm.x86.sse.sfence", VOID, [])


def _define(fn: Function) -> None:
    target, source, size = fn.parameters
    head = (-target.convert("ptrtoint", I64) & LINE - 1).intrinsic("smin", size)
    end = head + (size - head & -LINE)
    with fn.loop(head, end, LINE) as at:
        line = source.offset(I8, at).load(I32.times(LINE // 4), align=1)
        fn.do(f"store {line}, {target.offset(I8, at)}, align {LINE}, {Module.STREAMING}")
    for start, stop in ((fn.const(I64, 0), head), (end, size)):
        with fn.when(start < stop):
            arguments = [target.offset(I8, start), source.offset(I8, start), stop - start]
            fn.call("llvm.memcpy.p0.p0.i64", VOID, [*arguments, fn.const(I1, False)])
