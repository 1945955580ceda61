"""Builds and loads the runtime's code, and ties it to this interpreter."""

from __future__ import annotations

import ctypes
import functools
import sys
import threading
from collections.abc import Callable
from ctypes import POINTER, PYFUNCTYPE, c_char_p, c_int, c_uint, c_void_p, py_object
from typing import TypeVar

import numpy as np

from fusewright.llvm.builder import Module
from fusewright.llvm.objects import using_llvm
from fusewright.llvm.parallel import Job
from fusewright.llvm.processor import Processor
from fusewright.runtime.abi import POLL
from fusewright.runtime.cache import cached_later
from fusewright.runtime.loader import Library, provide
from fusewright.runtime.native import (
    jobs,
    memory,
    methods,
    openmp,
    pool,
    python,
    signals,
    stacks,
    team,
)
from fusewright.runtime.native.records import global_name
from fusewright.runtime.system import host_processor
from fusewright.system.forks import after_fork
from fusewright.system.host import SYSTEM, available_threads

_Layout = TypeVar("_Layout", bound=ctypes.Structure)

MOST_IDLE_BYTES = 1 << 30  # and no more than an eighth of the memory that the process may use

_TP_CALL, _TP_METHODS, _METH_FASTCALL = 50, 64, 0x80


class _Method(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("function", c_void_p), ("flags", c_int), ("doc", c_char_p))


class _TypeSlot(ctypes.Structure):
    _fields_ = (("slot", c_int), ("value", c_void_p))


class _TypeSpec(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("size", c_int),
        ("item_size", c_int),
        ("flags", c_uint),
        ("slots", POINTER(_TypeSlot)),
    )


# Prototypes of our own, since the attributes of `pythonapi` are shared with other libraries.
_new_type = PYFUNCTYPE(py_object, POINTER(_TypeSpec), py_object)(
    ("PyType_FromSpecWithBases", ctypes.pythonapi)
)
_new_capsule = PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
# Threads, arrays and types point into these objects until the process is gone.
_keep_forever = PYFUNCTYPE(None, py_object)(("Py_IncRef", ctypes.pythonapi))


def runtime_module(processor: Processor) -> Module:
    module = Module(processor.features, processor.triple)
    for part in (memory, stacks, signals, pool, openmp, team, methods):
        part.emit(module)
    return module


@functools.cache
def start_runtime() -> Callable[[], bytes]:
    """Gives a function that waits for its code, which a new installation has to compile."""
    processor = host_processor()

    def start() -> Callable[[], bytes]:
        job = Job(runtime_module(processor), processor)
        job.start()
        return job.code

    return cached_later(("runtime", processor, sys.version, python.HEAD), start)


class Runtime:
    def __init__(self, code: bytes) -> None:
        self._library = Library(code)
        self.address = self._library.address
        self.limits, self.heap = self.state(pool.Limits), self.state(memory.Heap)
        self.limits.scoped_key = 1 + SYSTEM.new_thread_key()
        self.limits.allowed = available_threads()
        self.heap.cap = min(MOST_IDLE_BYTES, SYSTEM.usable_memory() // 8)
        self.stacks, self._signals = self.state(stacks.Stacks), self.state(signals.Signals)
        self.stacks.floor_key, self._signals.key = SYSTEM.new_thread_key(), SYSTEM.new_thread_key()
        self._signals.main_thread = threading.main_thread().ident
        self._pool, self._objects = self.state(jobs.Pool), self.state(python.Objects)
        self._team = self.state(team.Team)
        self._introduce_objects()
        provide(POLL, self.address(POLL))
        after_fork(self._forget_threads)
        _keep_forever(self)

    def state(self, layout: type[_Layout]) -> _Layout:
        """The code's global of this layout."""
        return layout.from_address(self.address(global_name(layout)))

    def _introduce_objects(self) -> None:
        objects = self._objects
        objects.none, objects.tuple, objects.list, objects.ndarray = None, tuple, list, np.ndarray
        objects.out = sys.intern("out")
        objects.call_carefully, objects.raise_failure = "_call_carefully", "_raise_failure"
        objects.numpy_functions = python.numpy_functions()
        objects.trace_domain = python.numpy_core().tracemalloc_domain
        functions = tuple(map(self.address, memory.HANDLER))
        handler, label = python.Handler(b"fusewright", 1, None, functions), b"mem_handler"
        objects.handler = _new_capsule(ctypes.addressof(handler), label, None)
        _keep_forever((handler, label))

    def _forget_threads(self) -> None:
        ctypes.memset(ctypes.addressof(self._pool), 0, ctypes.sizeof(self._pool))
        self.heap.locked = self._team.holder = 0
        self._signals.main_thread = threading.get_ident()


_load = functools.cache(Runtime)


@functools.cache
def runtime() -> Runtime:
    code = start_runtime()()
    with using_llvm():  # threads that race to here must get the same one
        return _load(code)


@functools.cache
def with_native_methods(base: type) -> type:
    """A subclass with the call and the methods of `methods`. The first slot holds the table."""
    address = runtime().address
    table = (_Method * (len(methods.METHODS) + 1))(
        *(_Method(name.encode(), address(name), _METH_FASTCALL) for name in methods.METHODS)
    )
    call = _TypeSlot(_TP_CALL, address(methods.CALL))
    slots = (_TypeSlot * 3)(call, _TypeSlot(_TP_METHODS, ctypes.addressof(table)))
    spec = _TypeSpec(f"{base.__module__}.{base.__name__}".encode(), slots=slots)
    _keep_forever((table, spec))
    subclass: type = _new_type(spec, (base,))
    return subclass
