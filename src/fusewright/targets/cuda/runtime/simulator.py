"""The target `cuda-sim`: runs the GPU's kernels on this processor, on NumPy arrays."""

from __future__ import annotations

import ctypes
import functools
import mmap
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from fusewright.graph.dtypes import DType
from fusewright.graph.signature import Echo, Signature
from fusewright.llvm.builder import Module
from fusewright.llvm.objects import compile_module
from fusewright.runtime.arguments import Arguments, Array
from fusewright.runtime.cache import cached
from fusewright.runtime.loader import Library
from fusewright.runtime.native.records import global_name
from fusewright.runtime.portable import Portable
from fusewright.runtime.system import host_processor
from fusewright.system.forks import held_across_forks
from fusewright.targets.cuda.codegen.abi import Launches
from fusewright.targets.cuda.codegen.simulated import SimulatedCode, entry, hook
from fusewright.targets.cuda.runtime import fibers
from fusewright.targets.cuda.runtime.launcher import Launcher, SizedView

_MOST_THREADS = 1024
_STACK_BYTES = (256 << 10) + 320  # the odd part spreads the stacks over the cache's sets
_LOCK = held_across_forks(threading.RLock())  # there is one simulated GPU


class DeviceFault(RuntimeError):
    """Generated code did what a GPU would not allow. This is a fault of the compiler, unless it
    is the trap by which an exported kernel reports a failed check."""


class _Gpu:
    def __init__(self) -> None:
        processor = host_processor()

        def build() -> bytes:
            module = Module(processor.features)
            fibers.emit(module)
            return compile_module(module, processor)

        self.library = Library(cached(("cuda-sim", processor), build))
        self.machine = fibers.Machine.from_address(
            self.library.address(global_name(fibers.Machine))
        )
        self._run = ctypes.CFUNCTYPE(None)(self.library.address(fibers.RUN_GRID))
        self._fibers = (fibers.Fiber * _MOST_THREADS)()
        self._stacks = mmap.mmap(-1, _MOST_THREADS * _STACK_BYTES, mmap.MAP_PRIVATE)
        self._started = 0
        self.machine.fibers = ctypes.addressof(self._fibers)

    def _start_fibers(self, count: int) -> None:
        prototype = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
        start = prototype(self.library.address(fibers.START))
        stacks = ctypes.addressof(ctypes.c_char.from_buffer(self._stacks))
        for k in range(self._started, count):
            self._fibers[k].number = k
            start(ctypes.addressof(self._fibers[k]), stacks + k * _STACK_BYTES, _STACK_BYTES)
        self._started = count

    def run(self, shape: Sequence[int], ranges: Sequence[tuple[int, int]]) -> None:
        """Runs the machine's `entry`."""
        machine, table = self.machine, np.array(ranges, np.int64)
        if (threads := shape[3] * shape[4] * shape[5]) > self._started:
            self._start_fibers(threads)
        machine.grid[:], machine.block[:], machine.fault = shape[:3], shape[3:], 0
        machine.ranges, machine.range_count = table.ctypes.data, len(table)
        self._run()
        if machine.fault:
            self._started = 0  # the fibers are stuck in this kernel
            fault = fibers.Fault(machine.fault).name.lower().replace("_", " ")
            raise DeviceFault(f"{fault} in block {machine.block_number}")


_gpu = functools.cache(_Gpu)


class SimulatedModule:
    """A launch may touch the module's own variables and `memory`, a list of starts and sizes."""

    def __init__(self, code: SimulatedCode) -> None:
        with _LOCK:
            self._gpu, self._code, self._library = _gpu(), code, Library(code.code)
        self.address = address = self._library.address
        for name in code.hooks:
            pointer = ctypes.c_void_p.from_address(address(hook(name)))
            pointer.value = self._gpu.library.address(fibers.stand_in(name))
        self._own = [(address(name), size) for name, size in (code.shared | code.globals).items()]
        self.memory: list[tuple[int, int]] = []

    def function(self, name: str) -> tuple[int, int, int]:
        """Its entry, and the start and size of its shared memory."""
        size = self._code.shared.get(shared := f"{name}_shared", 0)
        return self.address(entry(name)), size and self.address(shared), size

    def launch(
        self, function: tuple[int, int, int], shape: Sequence[int], stream: int, parameters: int
    ) -> None:
        with _LOCK:
            machine = self._gpu.machine
            machine.entry, machine.shared, machine.shared_bytes = function
            machine.parameters = parameters
            self._gpu.run(shape, [*self._own, *self.memory])

    def copy(self, target: int, source: int, count: int, stream: int) -> None:
        ctypes.memmove(target, source, count)

    def made_current(self) -> AbstractContextManager[None]:
        return nullcontext()

    def read(self, address: int, count: int, stream: int) -> bytes:
        return ctypes.string_at(address, count)


class SimulatedKernel(Portable):
    """Called like a CPU kernel."""

    def __init__(self, code: SimulatedCode, launches: Launches, signature: Signature) -> None:
        self.signature, self._parts = signature, (code, launches, signature)
        self.module = SimulatedModule(code)
        self._launcher = Launcher(self.module, launches, signature)

    def __reduce__(self) -> tuple[type[SimulatedKernel], tuple[object, ...]]:
        return SimulatedKernel, self._parts

    def __call__(self, *inputs: Any, out: Any = None) -> tuple[Array, ...]:
        arguments = Arguments(self.signature, inputs, out)
        fitted, _ = arguments.fitted(in_place=False)
        results, arrays = [], list(fitted)
        for slot in self.signature.results:
            if isinstance(slot, Echo):
                results.append(fitted[slot.input])
            else:
                results.append(np.empty(arguments.shape(slot), slot.dtype))
                results[-1].reshape(-1).view(np.uint8).fill(0xFF)  # what is not written shows
                arrays.append(results[-1])
        sized = self._launcher.sized(arguments.sizes, _multiply)
        arrays.append(np.full(sized.workspace, 0xFF, np.uint8))
        addresses = [array.ctypes.data for array in arrays]
        with _LOCK:
            self.module.memory = [(array.ctypes.data, array.nbytes) for array in arrays]
            self._launcher.run(sized, arrays, addresses, 0)
        return arguments.deliver(fitted, results)


def _multiply(arrays: Sequence[Array], views: list[SizedView]) -> None:
    """NumPy stands in for the vendor's library."""
    left, right, result = (
        np.ndarray(x.shape, x.dtype, arrays[x.word].reshape(-1).view("u1")[x.start :], 0, x.strides)
        for x in views
    )
    wide = DType.of(left.dtype).widened.numpy
    with np.errstate(all="ignore"):
        result[...] = left.astype(wide) @ right.astype(wide)
