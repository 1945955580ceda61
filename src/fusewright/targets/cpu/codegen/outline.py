"""Moves a piece of code into a function of its own."""

from __future__ import annotations

from collections.abc import Callable

from fusewright.graph.index import Atom, Symbol
from fusewright.kernel.ir import Kernel
from fusewright.llvm.builder import VOID, Reg
from fusewright.targets.cpu.codegen.place import Place


def outlined(place: Place, kernel: Kernel, emit: Callable[[Place], None]) -> None:
    """Calls a new function, whose body `emit` writes for the kernel's buffers and all symbols.

    Inside a loop, LLVM would hold the kernel's constants in registers that its neighbours need.
    """
    module = place.fn.module
    buffers = list(dict.fromkeys((*kernel.reads, *kernel.writes)))
    symbols = [atom for atom in place.bound if isinstance(atom, Symbol)]
    arguments = [*(place.pointers[b] for b in buffers), *(place.bound[s] for s in symbols)]
    fn = module.function(f"nested{len(module.functions)}", VOID, [x.type for x in arguments])
    pointers = dict(zip(buffers, fn.parameters[: len(buffers)], strict=True))
    bound: dict[Atom, Reg] = dict(zip(symbols, fn.parameters[len(buffers) :], strict=True))
    emit(Place(fn, pointers, bound))
    place.fn.call(fn.name, VOID, arguments)
