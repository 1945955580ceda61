"""A compiled CPU kernel that Python can call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn, Self

from fusewright.errors import ArgumentError, UnsupportedError
from fusewright.graph.signature import Signature
from fusewright.llvm.objects import using_llvm
from fusewright.runtime.abi import MEASURE, POLL, RUN
from fusewright.runtime.arguments import Arguments, Array
from fusewright.runtime.binary import Binary
from fusewright.runtime.cache import COMPILER_VERSION
from fusewright.runtime.loader import Library
from fusewright.runtime.native.shared import runtime, with_native_methods
from fusewright.runtime.native.table import Table, tabulate
from fusewright.runtime.portable import Portable
from fusewright.runtime.system import host_processor

Results = tuple[Array, ...]


class _Entry:
    __slots__ = ("_table",)  # native code reads it at the start of the object

    _table: bytes


class Kernel(_Entry, Portable):
    """`kernel(*inputs)` returns a tuple of results; `kernel(*inputs, out=arrays)` fills those.

    Front ends have three native methods besides, which never copy and never explain:

    `attempt(*inputs)` and `attempt_into(out, *inputs)` return None, with nothing run, unless every
    argument fits as it is. A NumPy scalar fits a read-only port of its type and of shape (), and
    so does a Python float if the type is float64.

    `run_addresses(launch, *addresses, *sizes)` takes ints: a launcher from `threads`, the data of
    each of `binary.ports`, and the value of each of `binary.symbols`. It returns False, with
    nothing run, if their count or the sizes are refused. The caller vouches for the memory.
    """

    binary: Binary
    library: Library
    _table_owner: Table
    attempt: Callable[..., Results | None]
    attempt_into: Callable[..., Results | None]
    run_addresses: Callable[..., bool]
    # Given the inputs and `out` of a call that does not fit, another kernel that should take it.
    redirect: Callable[[tuple[Any, ...], Any], Callable[..., Results] | None] | None = None

    def __new__(cls, binary: Binary) -> Self:
        _check_processor(binary)
        base: type = cls
        self: Self = object.__new__(with_native_methods(base))
        self.binary, self.library = binary, Library(*binary.code)
        measure = self.library.address(MEASURE) if binary.symbols else None
        polls, stacks = POLL in self.library.imports, runtime().stacks
        with using_llvm():  # as a lock
            stacks.deepest = max(stacks.deepest, binary.stack)
        self._table_owner = tabulate(binary, self.library.address(RUN), measure, polls)
        self._table = bytes(self._table_owner)
        return self

    @property
    def signature(self) -> Signature:
        return self.binary.signature

    def __repr__(self) -> str:
        inputs = ", ".join(f"{port.dtype}{list(port.shape)}" for port in self.signature.inputs)
        return f"<fusewright kernel {self.signature.name!r} of ({inputs})>"

    def __reduce__(self) -> tuple[Callable[..., Kernel], tuple[object, ...]]:
        return _unpickle, (type(self).__base__, COMPILER_VERSION, self.binary)

    def __call__(self, *inputs: Any, out: Any = None) -> Results:
        """The native call, which takes this one's place, passes on what it cannot run as it is."""
        if self.redirect and (other := self.redirect(inputs, out)):
            return other(*inputs, out=out)
        arguments = Arguments(self.signature, inputs, out)
        for in_place in (True, False):  # the entry declines a written array that overlaps another
            fitted, outputs = arguments.fitted(in_place)
            try:
                results = self.attempt_into(outputs, *fitted)
            except BaseException:
                arguments.update(fitted)  # what was written before the failure stands
                raise
            if results is not None:
                return arguments.deliver(fitted, results)
        raise ArgumentError(f"kernel {self.signature.name!r}: its sizes overflow 64 bits")

    _call_carefully = __call__

    def _raise_failure(self, status: int) -> NoReturn:
        failure = self.signature.failures[status - 1]
        raise failure.error(failure.message)


def _check_processor(binary: Binary) -> None:
    host, built = host_processor(), binary.processor
    architecture = built.triple.split("-")[0]
    missing = sorted(built.features - host.features)
    if not host.triple.startswith(architecture) or missing:
        lacks = ", ".join(missing[:4]) if host.triple.startswith(architecture) else architecture
        raise UnsupportedError(
            f"kernel {binary.signature.name!r} was built for another processor: this one "
            f"cannot run {lacks} code"
        )
    if ("windows" in built.triple) != ("windows" in host.triple):
        raise UnsupportedError(f"kernel {binary.signature.name!r} was built for another system")


def _unpickle(cls: type[Kernel], version: str, binary: Binary) -> Kernel:
    if version != COMPILER_VERSION:
        name = binary.signature.name
        raise UnsupportedError(f"kernel {name!r} comes from another version; build it again")
    return cls(binary)
