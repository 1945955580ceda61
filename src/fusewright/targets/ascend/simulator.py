"""Makes a CPU kernel of an Ascend module: the vendor's CPU lowering, called for each block."""

from __future__ import annotations

import re
from collections.abc import Sequence

from fusewright.graph.index import Atom, Size, Symbol, estimate
from fusewright.graph.signature import Signature
from fusewright.llvm.builder import I1, I8, I32, I64, PTR, VOID, Function, Module, Reg
from fusewright.llvm.indices import emit_fits, emit_index
from fusewright.runtime.abi import MEASURE, RUN, CpuModule
from fusewright.runtime.binary import Binary
from fusewright.runtime.system import host_processor
from fusewright.targets.ascend.codegen.program import AscendModule
from fusewright.targets.ascend.toolchain import lower_for_cpu

_WORK = 10**6  # in nanoseconds: long enough to let other Python threads run


class _Extended(Module):
    """A module that also has the functions of some LLVM IR."""

    def __init__(self, text: str) -> None:
        super().__init__()
        self._definitions = re.findall(r"^define .*?^}", text, re.MULTILINE | re.DOTALL)
        for declaration in re.finditer(r"^declare .*@([\w.]+)\(.*\)", text, re.MULTILINE):
            self.declarations[declaration[1]] = declaration[0]

    def __str__(self) -> str:
        return "\n".join([super().__str__(), *self._definitions])


def simulated(module: AscendModule, signature: Signature) -> Binary:
    ir = _Extended(lower_for_cpu(module.text))
    fn = ir.function(RUN, I32, [PTR, PTR, PTR], prefix="")
    symbols, firsts = tuple(signature.sources), {"input": 0, "output": len(signature.inputs)}

    def array(slot: int) -> Reg:
        return fn.parameters[0].offset(PTR, slot).load(PTR)

    def word(kind: str, number: Size) -> Reg:
        if kind in firsts:
            return array(firsts[kind] + estimate(number))
        value = emit_index(fn, number, _loaded(symbols, fn.parameters[1]))
        return value if kind == "size" else array(len(signature.ports)).offset(I8, value)

    for entry in module.entries:
        words = [word(*argument) for argument in entry.arguments]
        with fn.loop(0, entry.blocks) as block:
            fn.call(fn.symbol(entry.name), VOID, [block, *words])
    fn.ret(fn.const(I32, 0))
    sizes = [size for port in signature.ports for size in port.shape]
    sizes += [*(requirement.size for requirement in signature.requirements), module.workspace_bytes]
    measured = tuple(x for x in dict.fromkeys(sizes) if not isinstance(x, int | Symbol))
    if symbols:
        _emit_measure(ir.function(MEASURE, I1, [PTR], prefix=""), symbols, measured)
    code = CpuModule(ir, symbols, measured, module.workspace_bytes, _WORK)
    return Binary.of(code, signature, host_processor())


def _loaded(symbols: Sequence[Symbol], words: Reg) -> dict[Atom, Reg]:
    return {symbol: words.offset(I64, k).load(I64) for k, symbol in enumerate(symbols)}


def _emit_measure(fn: Function, symbols: Sequence[Symbol], measured: Sequence[Size]) -> None:
    bound = _loaded(symbols, words := fn.parameters[0])
    for k, size in enumerate(measured, len(symbols)):
        words.offset(I64, k).store(emit_index(fn, size, bound))
    fn.ret(emit_fits(fn, measured, bound))
