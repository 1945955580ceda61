"""A compiled CPU kernel as plain data, fit for the disk cache and for pickling."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from fusewright.graph.index import Size, Symbol
from fusewright.graph.signature import Port, Signature
from fusewright.llvm.pieces import Objects, Pieces
from fusewright.llvm.processor import Processor
from fusewright.runtime.abi import RUN, CpuModule

# Bytes of stack beyond a kernel's buffers, for spilled registers and the C library.
_SPARE_STACK = 64 << 10


@dataclass(frozen=True)
class Binary:
    """`symbols` and the fields after it are those of `CpuModule`."""

    code: Objects = field(repr=False)
    signature: Signature
    processor: Processor = field(repr=False)
    stack: int  # the bytes that each thread needs
    symbols: tuple[Symbol, ...]
    measured: tuple[Size, ...]
    scratch: Size
    work: int

    @staticmethod
    def of(module: CpuModule, signature: Signature, processor: Processor) -> Binary:
        code = Pieces(processor).finish(module.ir)
        return Binary.later(module, signature, processor, code)()

    @staticmethod
    def later(
        module: CpuModule, signature: Signature, processor: Processor, code: Callable[[], Objects]
    ) -> Callable[[], Binary]:
        """Gives a function that waits for the code, and does not keep the module's text."""
        stack = module.ir.stack_bytes(RUN) + _SPARE_STACK
        sizes = module.symbols, module.measured, module.scratch, module.work
        return lambda: Binary(code(), signature, processor, stack, *sizes)

    @property
    def ports(self) -> list[Port]:
        """One for each buffer before scratch: the inputs, then the results that are no echo."""
        return self.signature.ports

    @property
    def sources(self) -> dict[Symbol, tuple[int, int]]:
        """For each symbol in order, the input and the axis that a call reads it from."""
        first = self.signature.sources
        return {symbol: first[symbol] for symbol in self.symbols}
