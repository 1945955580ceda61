"""Cuts large modules into pieces, and compiles those on other threads while Python goes on."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from queue import SimpleQueue
from typing import Any, Self

import llvmlite.binding as llvm

from fusewright.llvm.builder import Module
from fusewright.llvm.objects import compile_module, new_machine, parsed, using_llvm
from fusewright.llvm.processor import Processor
from fusewright.system.forks import held_across_forks
from fusewright.system.host import available_threads

Objects = tuple[bytes, ...]  # object files that call one another

# A piece of this many instructions takes about a tenth of a second.
PIECE_LINES = 3000
# A thread holds one of these while it is in LLVM, so that a fork waits for it.
_LOCKS = [held_across_forks(threading.Lock()) for _ in range(8)]


def pieces(module: Module) -> list[Module]:
    """The first calls into the others. They do not depend on the number of threads."""
    groups: list[list[str]] = [[]]
    lines = 0
    for name in module.separable:
        needed = _reached(module, [name])
        if not any(_is_variable(module, x) for x in needed):
            groups[-1].append(name)
            lines += sum(module.functions[x].lines for x in needed & module.functions.keys())
        if lines >= PIECE_LINES:
            groups, lines = [*groups, []], 0
    if len(groups) == 1:
        return [module]
    moved = {name for group in groups for name in group}
    entries = [x.name for x in module.functions.values() if not x.prefix]
    return [_piece(module, roots, moved) for roots in (entries, *groups) if roots]


def _is_variable(module: Module, name: str) -> bool:
    return name in module.globals and " constant " not in module.globals[name]


def _reached(module: Module, roots: Iterable[str], ends: Iterable[str] = ()) -> set[str]:
    found, waiting = set(ends), list(roots)
    while waiting:
        if (name := waiting.pop()) not in found:
            found.add(name)
            waiting += module.functions[name].symbols if name in module.functions else ()
    return found.difference(ends)


def _piece(module: Module, roots: list[str], moved: set[str]) -> Module:
    """It has its own copy of each helper and constant that it uses."""
    piece, elsewhere = Module(module.features, module.triple), moved.difference(roots)
    own = _reached(module, roots, elsewhere)
    piece.globals = {name: text for name, text in module.globals.items() if name in own}
    piece.declarations = {name: text for name, text in module.declarations.items() if name in own}
    piece.optimised = module.optimised & own
    for name, fn in module.functions.items():
        if name in own:
            piece.functions[name] = fn.exported() if name in roots else fn
    for name in sorted(elsewhere & {x for fn in piece.functions.values() for x in fn.symbols}):
        piece.declarations[name] = module.functions[name].declaration
    return piece


def compile_pieces(module: Module, processor: Processor) -> Objects:
    if sum(fn.lines for fn in module.functions.values()) < PIECE_LINES:
        return (compile_module(module, processor),)
    with Compilers(processor) as compilers:
        return compilers.start(module)()


class Compilers:
    """LLVM can generate code on several threads, if each has a context and a machine of its own.

    Only that one call is made there. Each other call would have to wait for Python's lock.
    """

    def __init__(self, processor: Processor) -> None:
        self._processor, self._locks = processor, _LOCKS[: available_threads()]
        self._threads = ThreadPoolExecutor(len(self._locks), "fusewright-llvm")
        self._idle: SimpleQueue[tuple[threading.Lock, llvm.TargetMachine]] = SimpleQueue()
        self._owned = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._threads.shutdown(cancel_futures=True)
        with using_llvm():
            self._owned.close()

    def start(self, module: Module) -> Callable[[], Objects]:
        """Gives a function that waits for the code. Call that once, inside the `with` block."""
        ends = [self._start(piece) for piece in pieces(module)]
        return lambda: tuple(end() for end in ends)

    @using_llvm()
    def _start(self, module: Module) -> Callable[[], bytes]:
        if self._locks:
            machine = self._owned.enter_context(new_machine(self._processor))
            self._idle.put((self._locks.pop(), machine))
        own = self._owned.enter_context(ExitStack())
        source = own.enter_context(parsed(module, self._processor))
        unclaimed = threading.Lock()

        def emit() -> Any:
            return self._emit(source) if unclaimed.acquire(blocking=False) else None

        try:
            wait: Callable[[], Any] = self._threads.submit(emit).result
        except RuntimeError:  # no thread can be started, so the work may be left to this one
            if not unclaimed.acquire(blocking=False):
                raise
            wait = partial(self._emit, source)

        def end() -> bytes:
            buffer = wait()
            with using_llvm(), own:
                return _taken(buffer)

        return end

    def _emit(self, source: llvm.ModuleRef) -> Any:
        lock, machine = self._idle.get()
        message = ctypes.c_char_p()
        try:
            with lock:  # `_cfn` is the function without llvmlite's lock around it
                emit = llvm.ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn
                buffer = emit(machine, source, 1, ctypes.byref(message))
        finally:
            self._idle.put((lock, machine))
        if not buffer:
            raise RuntimeError(message.value)
        return buffer


def _taken(buffer: Any) -> bytes:
    lib = llvm.ffi.lib
    code = ctypes.string_at(lib.LLVMPY_GetBufferStart(buffer), lib.LLVMPY_GetBufferSize(buffer))
    lib.LLVMPY_DisposeMemoryBuffer(buffer)
    return code
