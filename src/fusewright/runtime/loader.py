"""Puts object files into this process."""

from __future__ import annotations

import weakref

import llvmlite.binding as llvm

from fusewright.backends.llvm.objects import LLVM_LOCK, target
from fusewright.runtime.system import host_processor


class Library:
    """Loaded code, which is freed with this object. It may call the C library and Python's."""

    def __init__(self, code: bytes) -> None:
        # An engine frees its code only as a whole, so each library has one of its own.
        with LLVM_LOCK, llvm.parse_assembly("") as nothing:
            machine = target(host_processor().triple).create_target_machine()
            self._engine = llvm.create_mcjit_compiler(nothing, machine)
            self._engine.remove_module(nothing)  # or the code generator would start up for it
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            self._engine.finalize_object()
        # Other threads may still be running the code while the interpreter exits.
        weakref.finalize(self, _unload, self._engine).atexit = False

    def address(self, symbol: str) -> int:
        with LLVM_LOCK:
            address: int = self._engine.get_function_address(symbol)
        if not address:
            raise KeyError(symbol)
        return address


def _unload(engine: llvm.ExecutionEngine) -> None:
    with LLVM_LOCK:
        engine.close()
