"""Makes a CPU kernel of an Ascend module: the vendor's CPU lowering, called for each block."""

from __future__ import annotations

import re

from fusewright.graph.signature import Port, Signature
from fusewright.llvm.builder import I8, I32, PTR, VOID, Module
from fusewright.runtime.abi import RUN, CpuModule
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
    inputs = len(signature.inputs)
    arrays = inputs + sum(isinstance(result, Port) for result in signature.results)
    for entry in module.entries:
        pointers = []
        for kind, number in entry.arguments:
            slot = {"input": number, "output": inputs + number, "workspace": arrays}[kind]
            array = fn.parameters[0].offset(PTR, slot).load(PTR)
            pointers.append(array.offset(I8, number if kind == "workspace" else 0))
        with fn.loop(0, entry.blocks) as block:
            fn.call(fn.symbol(entry.name), VOID, [block, *pointers])
    fn.ret(fn.const(I32, 0))
    return Binary.of(
        CpuModule(ir, (), (), module.workspace_bytes, _WORK), signature, host_processor()
    )
