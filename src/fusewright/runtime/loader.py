"""Puts object files into this process."""

from __future__ import annotations

import weakref

import llvmlite.binding as llvm

from fusewright.llvm.objects import target, using_llvm
from fusewright.runtime.elf import read_symbols
from fusewright.runtime.system import host_processor, require_running
from fusewright.system.host import SYSTEM

_provided: set[str] = set()


@using_llvm()
def provide(name: str, address: int) -> None:
    """Lets all code that is loaded from now on call a function."""
    llvm.add_symbol(name, address)
    _provided.add(name)


class Library:
    """Loaded code, which is freed with this object. It may call the C library and Python's."""

    @using_llvm()
    def __init__(self, *objects: bytes) -> None:
        require_running()
        symbols = [symbol for code in objects for symbol in read_symbols(code) if symbol.name]
        self.imports = {s.name for s in symbols} - {s.name for s in symbols if s.section}
        for name in self.imports - _provided:
            if not (address := SYSTEM.function_address(name)):  # LLVM would abort
                raise RuntimeError(f"generated code calls {name}, which this process lacks")
            provide(name, address)
        with llvm.parse_assembly("") as nothing:
            # An engine frees its code only as a whole, so each library has one of its own.
            # llvmlite's memory manager keeps the sections within reach of 32-bit offsets.
            machine = target(host_processor().triple).create_target_machine()
            self._engine = llvm.create_mcjit_compiler(nothing, machine, use_lmm=True)
            self._engine.remove_module(nothing)  # or the code generator would start up for it
            for code in objects:
                self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            self._engine.finalize_object()
        # Other threads may still be running the code while the interpreter exits.
        weakref.finalize(self, _unload, self._engine).atexit = False

    def address(self, symbol: str) -> int:
        """Of a function or a global."""
        with using_llvm():
            address: int = self._engine.get_global_value_address(symbol)
        if not address:
            raise KeyError(symbol)
        return address


@using_llvm()
def _unload(engine: llvm.ExecutionEngine) -> None:
    engine.close()
