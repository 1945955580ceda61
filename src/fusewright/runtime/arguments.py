"""Calls that the native entry declines: each is refused with its reason, or put right by copies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from fusewright.errors import ArgumentError
from fusewright.graph.index import Atom, evaluate
from fusewright.graph.signature import Port, Signature

Array = NDArray[Any]


class Arguments:
    """One call's checked arguments."""

    def __init__(self, signature: Signature, inputs: Sequence[object], out: object) -> None:
        self._signature = signature
        self._written = set(signature.written)
        if len(inputs) != len(signature.inputs):
            self._refuse(f"it takes {len(signature.inputs)} inputs, not {len(inputs)}")
        self._inputs = [
            self._array(value, f"input {k}", port, k in self._written)
            for k, (port, value) in enumerate(zip(signature.inputs, inputs, strict=True))
        ]
        self.sizes = self._bind()
        for k, (port, array) in enumerate(zip(signature.inputs, self._inputs, strict=True)):
            self._check_shape(array, f"input {k}", port)
        self._outputs: list[Array | None] = []  # None where the caller gave no array
        self._own_results: list[object] = []
        for k, (result, value) in enumerate(zip(signature.results, self._slots(out), strict=True)):
            output = None
            if isinstance(result, Port):
                if min(self.shape(result), default=0) < 0:
                    self._refuse(f"result {result.name!r} would have shape {self.shape(result)}")
                if value is not None:
                    output = self._array(value, f"out[{k}]", result, is_written=True)
                    self._check_shape(output, f"out[{k}]", result)
            self._outputs.append(output)
            self._own_results.append(value if isinstance(result, Port) else inputs[result.input])

    def fitted(self, in_place: bool) -> tuple[list[Array], list[Array | None]]:
        """Dense inputs, and outputs. Unless `in_place`, all that is written has a stand-in: a copy
        of an input, or None for a new output."""
        inputs = []
        for k, (port, array) in enumerate(zip(self._signature.inputs, self._inputs, strict=True)):
            serves = in_place if k in self._written else _is_dense(array)
            inputs.append(array if serves else array.astype(port.dtype, order="C"))
        return inputs, self._outputs if in_place else [None] * len(self._outputs)

    def update(self, inputs: Sequence[Array]) -> None:
        """Moves what went into the stand-ins of inputs to the caller's own arrays."""
        for k in self._signature.written:
            if self._inputs[k] is not inputs[k]:
                self._inputs[k][...] = inputs[k]

    def deliver(self, inputs: Sequence[Array], results: Sequence[Array]) -> tuple[Any, ...]:
        """Moves what went into stand-ins to the caller's own objects, and returns those."""
        self.update(inputs)
        for array, stand_in in zip(self._outputs, results, strict=True):
            if array is not None and array is not stand_in:
                array[...] = stand_in
        own = zip(self._own_results, results, strict=True)
        return tuple(made if given is None else given for given, made in own)

    def _refuse(self, reason: str) -> NoReturn:
        raise ArgumentError(f"kernel {self._signature.name!r}: {reason}")

    def _slots(self, out: object) -> Sequence[object]:
        count = len(self._signature.results)
        slots = [None] * count if out is None else [out] if isinstance(out, np.ndarray) else out
        if not isinstance(slots, tuple | list):
            self._refuse(f"out must be a tuple of arrays, not {type(out).__name__}")
        if len(slots) != count:
            self._refuse(f"out must hold {count} arrays, not {len(slots)}")
        return slots

    def _array(self, value: object, place: str, port: Port, is_written: bool) -> Array:
        place = f"{place} ({port.name!r})"
        is_subclass = isinstance(value, np.ndarray) and type(value) is not np.ndarray
        if is_subclass and isinstance(value, np.ma.MaskedArray):  # `np.ma` is slow to import
            self._refuse(f"{place} is a masked array, whose mask would be lost")
        if is_written and not isinstance(value, np.ndarray):
            self._refuse(f"{place} is written, so it must be an array, not {type(value).__name__}")
        try:
            array = np.asarray(value, port.dtype if _is_number_for(value, port) else None)
        except (TypeError, ValueError, OverflowError, RuntimeError) as error:
            self._refuse(f"{place} is not an array of {port.dtype}: {error}")
        if not np.can_cast(array.dtype, port.dtype, "equiv"):
            found = type(value).__name__ if array.dtype == object else array.dtype
            self._refuse(f"{place} must be an array of {port.dtype}, not {found}")
        if array.ndim != len(port.shape):
            self._refuse(f"{place} must have shape {port.shape}, not {array.shape}")
        if is_written and not array.flags.writeable:
            self._refuse(f"{place} is written, but the array is read-only")
        return array

    def _bind(self) -> dict[Atom, int]:
        sizes: dict[Atom, int] = {}
        for symbol, (k, axis) in self._signature.sources.items():
            sizes[symbol] = size = self._inputs[k].shape[axis]
            if size < symbol.least:
                place = f"axis {axis} of input {k} ({self._signature.inputs[k].name!r})"
                self._refuse(f"{place} must have size {symbol.least} or more, not {size}")
        for requirement in self._signature.requirements:
            if evaluate(requirement.size, sizes) < 0:
                shapes = ", ".join(str(array.shape) for array in self._inputs)
                self._refuse(f"{requirement.message} (the inputs have shapes {shapes})")
        return sizes

    def shape(self, port: Port) -> tuple[int, ...]:
        return tuple(evaluate(size, self.sizes) for size in port.shape)

    def _check_shape(self, array: Array, place: str, port: Port) -> None:
        if array.shape != (shape := self.shape(port)):
            why = "" if shape == port.shape else ", to agree with the other sizes"
            self._refuse(f"{place} ({port.name!r}) must have shape {shape}{why}, not {array.shape}")


def _is_number_for(value: object, port: Port) -> bool:
    """Python's numbers have no width, so they take the port's if it can hold them."""
    if type(value) is int and port.dtype.kind in "iu":
        return bool(np.iinfo(port.dtype).min <= value <= np.iinfo(port.dtype).max)
    kinds = {int: "fcV", float: "fcV", complex: "c"}  # bfloat16 is of kind V
    return port.dtype.kind in kinds.get(type(value), "")


def _is_dense(array: Array) -> bool:
    return array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative
