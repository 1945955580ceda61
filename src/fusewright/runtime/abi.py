"""What the CPU back end hands to the runtime: a module with two exported functions.

    int32 fusewright_run(void **buffers, const int64 *sizes, Launch launch)
    bool fusewright_measure(int64 *sizes)
    typedef int Launch(int (*task)(int id, int count, void *closure), void *closure, int wanted)

`buffers` holds the graph's inputs, its outputs, then scratch memory aligned to 64 bytes. The arrays
are dense and aligned to their elements, and none that is written overlaps another.

`sizes` holds the values of `CpuModule.symbols`, after which `fusewright_measure` writes those of
`CpuModule.measured`. It returns false if they, or the length of a loop nest, would overflow, and
the kernel must then not be run. That function is left out if there are no symbols.

`launch` runs `task` once for each id in `range(count)`, in any order and on any threads, and
returns when all are done. It picks the count; more than `wanted` tasks would not pay. Ours
pick at most 256, which may be more than there are threads.
It returns the greatest status of the tasks, compared without sign.

The status is 0, or k + 1 if check k failed.

Code that may run for long calls `int32 fusewright_poll(void)` on any of its threads, after about
each millisecond of work, so that Python's signal handlers can run. Once one of them has raised,
every poll of that call gives a number other than 0, and the code returns `INTERRUPTED`. The call
then raises the handler's exception. Exported code must not poll.
"""

from __future__ import annotations

from dataclasses import dataclass

from fusewright.graph.index import Size, Symbol
from fusewright.llvm.builder import Module

RUN, MEASURE = "fusewright_run", "fusewright_measure"
POLL, INTERRUPTED = "fusewright_poll", -4


@dataclass(frozen=True)
class CpuModule:
    ir: Module
    symbols: tuple[Symbol, ...]
    measured: tuple[Size, ...]  # the other symbolic sizes: of the signature, and within scratch
    scratch: Size  # in bytes
    work: int  # roughly the nanoseconds that one core needs, at the symbols' hints
