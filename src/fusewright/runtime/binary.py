"""A compiled CPU kernel as plain data, fit for the disk cache and for pickling."""

from __future__ import annotations

from dataclasses import dataclass, field

from fusewright.backends.cpu.abi import CpuModule
from fusewright.backends.llvm.objects import compile_module
from fusewright.graph.index import Size, Symbol
from fusewright.graph.signature import Port, Signature
from fusewright.schedule.machine import Processor


@dataclass(frozen=True)
class Binary:
    """`code` is an object file. The last four fields are those of `CpuModule`."""

    code: bytes = field(repr=False)
    signature: Signature
    processor: Processor = field(repr=False)
    symbols: tuple[Symbol, ...]
    measured: tuple[Size, ...]
    scratch: Size
    work: int

    @staticmethod
    def of(module: CpuModule, signature: Signature, processor: Processor) -> Binary:
        code = compile_module(module.ir, processor)
        return Binary(
            code, signature, processor, module.symbols, module.measured, module.scratch, module.work
        )

    @property
    def ports(self) -> list[Port]:
        """One for each buffer before scratch: the inputs, then the results that are no echo."""
        return self.signature.ports

    @property
    def sources(self) -> dict[Symbol, tuple[int, int]]:
        """For each symbol in order, the input and the axis that a call reads it from."""
        first = self.signature.sources
        return {symbol: first[symbol] for symbol in self.symbols}
