"""Small kernels written straight in IR, so that the runtime is tested without the compiler."""

import ctypes
import os
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from fusewright.graph.index import Symbol
from fusewright.graph.signature import Echo, Failure, Port, Requirement, Signature
from fusewright.llvm.builder import F32, I1, I8, I32, I64, PTR, VOID, Module
from fusewright.runtime.abi import MEASURE, RUN, CpuModule
from fusewright.runtime.binary import Binary
from fusewright.runtime.kernel import Kernel
from fusewright.runtime.system import host_processor
from tests.support import ROOT

FLOAT, INT = np.dtype(np.float32), np.dtype(np.int64)
N = Symbol(0, least=1)
_THREAD = "GetCurrentThreadId" if sys.platform == "win32" else "pthread_self"


class Draft:
    """`run` is the body of the kernel. `sizes` gives the values of `measured` from n."""

    def __init__(self, signature, measured=(), sizes=None, scratch=0, work=1):
        self.module = Module(host_processor().features, host_processor().triple)
        self.run = self.module.function(RUN, I32, [PTR, PTR, PTR], "")
        symbols = (N,) if any(N in port.shape for port in signature.inputs) else ()
        if symbols:
            values = self.module.function(MEASURE, I1, [PTR], "").parameters[0]
            for k, value in enumerate(sizes(values.load(I64)) if sizes else ()):
                values.offset(I64, 1 + k).store(value)
            values.fn.ret(values.fn.const(I1, True))
        self.signature = signature
        self.cpu = CpuModule(self.module, symbols, measured, scratch, work)

    def buffer(self, k, fn=None):
        buffers = fn.parameters[2] if fn else self.run.parameters[0]
        return buffers.offset(PTR, k).load(PTR)

    def size(self, size):
        return self.run.parameters[1].load(I64) if size == N else self.run.const(I64, size)

    @contextmanager
    def task(self, wanted):
        """Makes the kernel one launch of the function that this yields."""
        fn = self.module.function("task", I32, [I32, I32, PTR])
        yield fn
        buffers, _, launch = self.run.parameters
        self.run.ret(self.run.call(launch, I32, [self.run.symbol("task"), buffers, wanted]))

    def finish(self):
        self.run.ret(self.run.const(I32, 0))
        return Kernel(Binary.of(self.cpu, self.signature, host_processor()))


def floats(names, shape):
    return tuple(Port(name, FLOAT, shape) for name in names)


def at(pointer, k):
    return pointer.offset(F32, k)


def mirror_add(rows=4, columns=3, work=1):
    """z = x + y reversed, so that writing z over y would show."""
    shape = (rows, columns)
    draft = Draft(Signature("mirror_add", floats("xy", shape), floats("z", shape)), work=work)
    x, y, z = map(draft.buffer, range(3))
    count = draft.size(rows) * columns
    with draft.run.loop(0, count) as k:
        at(z, k).store(at(x, k).load(F32) + at(y, count - 1 - k).load(F32))
    return draft.finish()


def accumulate(size=6):
    """total += step reversed; returns (total itself, the old total)."""
    results = (Echo("total", 0), *floats(["old"], (size,)))
    draft = Draft(Signature("accumulate", floats(["total", "step"], (size,)), results, (0,)))
    total, step, old = map(draft.buffer, range(3))
    with draft.run.loop(0, size) as k:
        at(old, k).store(at(total, k).load(F32))
        at(total, k).store(at(total, k).load(F32) + at(step, size - 1 - k).load(F32))
    return draft.finish()


def copies(count, dtype=FLOAT, shape=(2,)):
    """Each of `count` inputs goes to its own output."""
    ports = tuple(Port(f"p{k}", np.dtype(dtype), shape) for k in range(count))
    draft = Draft(Signature("copies", ports, ports))
    size = draft.run.const(I64, int(np.prod(shape)) * np.dtype(dtype).itemsize)
    with draft.run.loop(0, count) as k:
        draft.run.call("memcpy", PTR, [draft.buffer(k + count), draft.buffer(k), size])
    return draft.finish()


def differences(work=1):
    """x[1:] - x[:-1] for 1 <= n <= 2**20, by way of scratch. A NaN in x[0] fails a check."""
    signature = Signature(
        "differences",
        floats("x", (N,)),
        floats("d", (N - 1,)),
        requirements=(Requirement(2**20 - N, "x is too long"),),
        failures=(Failure(KeyError, "unused"), Failure(IndexError, "x starts with NaN")),
    )
    measured = (N - 1, 2**20 - N, N * 4)
    draft = Draft(signature, measured, lambda n: (n - 1, 2**20 - n, n * 4), N * 4, work)
    fn, n, (x, d, scratch) = draft.run, draft.size(N), map(draft.buffer, range(3))
    with fn.when(x.load(F32).ne(x.load(F32))):
        fn.ret(fn.const(I32, 2))
    fn.call("memcpy", PTR, [scratch, x, n * 4])
    with fn.loop(1, n) as k:
        at(d, k - 1).store(at(scratch, k).load(F32) - at(scratch, k - 1).load(F32))
    return draft.finish()


def untouched(size, scratch=0):
    """Returns `size` bytes that it has not written."""
    result = Port("bytes", np.dtype(np.uint8), (size,))
    return Draft(Signature("untouched", (), (result,)), scratch=scratch).finish()


def pause_for(microseconds):
    if sys.platform == "win32":
        microseconds.fn.call("Sleep", VOID, [microseconds.binary("udiv", 1000)])
    else:
        microseconds.fn.call("usleep", I32, [microseconds])


def deep(size, wanted=2):
    """Each of two tasks fills `size` bytes of its stack, and copies the first to its result."""
    result = Port("bytes", np.dtype(np.uint8), (2,))
    draft = Draft(Signature("deep", (), (result,)), scratch=64, work=10**9)
    with draft.task(draft.run.const(I32, wanted)) as fn:
        room = fn.alloca(size)
        fn.call("memset", PTR, [room, fn.const(I32, 7), fn.const(I64, size)])
        fn.call("memset", PTR, [draft.buffer(1, fn), fn.const(I32, 0), fn.const(I64, 64)])
        pause_for(fn.const(I32, 2000))  # so that a worker takes the other task
        draft.buffer(0, fn).offset(I8, fn.parameters[0]).store(room.load(I8))
        fn.ret(fn.const(I32, 0))
    return draft.finish()


def census(work=10**9):
    """Called with (wanted, microseconds to sleep, status of the last task, rows of a table).

    Task k adds 1 to row k, and notes the count, its thread and the bits of 1 / count.
    """
    inputs = (*(Port(name, INT, ()) for name in "wms"), Port("table", INT, (N, 4)))
    draft = Draft(Signature("census", inputs, (), (3,), failures=FAILURES), work=work)
    with draft.task(draft.buffer(0).load(I32)) as fn:
        k, count = (value.convert("sext", I64) for value in fn.parameters[:2])
        delay, row = draft.buffer(1, fn).load(I32), draft.buffer(3, fn).offset(I8, k * 32)
        with fn.when(delay > 0):
            pause_for(delay)
        ratio = 1 / count.convert("sitofp", F32)
        notes = row.load(I64) + 1, count, fn.call(_THREAD, I64, []), ratio.bitcast(I32)
        for column, note in enumerate(notes):
            row.offset(I64, column).store(note)
        fn.ret(k.eq(count - 1).select(draft.buffer(2, fn).load(I32), 0))
    return draft.finish()


FAILURES = (Failure(IndexError, "the last task failed"),)


def take_census(kernel, wanted, delay=0, status=0):
    """The rows of the tasks that ran, having checked that each ran once."""
    table = np.zeros((min(wanted, 300), 4), INT)
    kernel(np.int64(wanted), np.int64(delay), np.int64(status), table)
    count = table[0, 1]
    assert (table[:count, :2] == (1, count)).all() and not table[count:].any()
    return table[:count]


def workers():
    """The /proc folders of the pool's threads."""
    tasks = Path("/proc/self/task").iterdir()
    return [task for task in tasks if (task / "comm").read_text() == "fusewright\n"]


def resident_bytes():
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def run_script(body, **environment):
    """What a new interpreter prints. It must exit cleanly."""
    script = "import os, numpy as np\nfrom tests.runtime.handmade import *\n" + textwrap.dedent(
        body
    )
    inherited = {k: v for k, v in os.environ.items() if k != "OMP_NUM_THREADS"}
    done = subprocess.run(
        [sys.executable, "-W", "ignore::DeprecationWarning", "-c", script],
        cwd=ROOT,
        env=inherited | environment,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()
