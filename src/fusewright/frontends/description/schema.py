"""The parts of a description that carry meaning. Other keys are ignored."""

from __future__ import annotations

import reprlib
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct

from fusewright.errors import GraphError, UnsupportedError
from fusewright.frontends.description import limits
from fusewright.graph.dtypes import DType, Number
from fusewright.targets.platform import TargetInfo

Integer = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
IntegerList = Annotated[tuple[Integer, ...], Meta(max_length=limits.LIST_LENGTH)]

_COMPLEX = {"complex64": DType.float32, "complex128": DType.float64}
_ELEMENTS = {dtype.name: dtype for dtype in DType} | _COMPLEX
_QUOTER = reprlib.Repr()
_QUOTER.maxstring = 100


def quoted(value: object) -> str:
    """A user's value for a message: short, and on one line."""
    return _QUOTER.repr(value)


def number_of(dtype: DType, value: Number, label: str) -> Number:
    """A user's number in a type. `label` says what it is for."""
    try:
        return dtype.convert(value)
    except (ValueError, OverflowError):
        raise GraphError(f"{label} is {dtype}, and cannot be {quoted(value)}") from None


def capacity(dtype: DType) -> tuple[bool, int]:
    """Orders the types that meet in an operator: floats win over integers, then the wider."""
    return dtype.is_float, dtype.bits


class Tensor(Struct, frozen=True):
    tensor_name: str
    shape: Annotated[tuple[Integer, ...], Meta(max_length=limits.RANK)]
    data_type: str
    format: str | None = None
    value: bool | int | float | IntegerList | None = None
    symbolic_shape: tuple[str, ...] | None = None

    @property
    def label(self) -> str:
        return f"tensor {quoted(self.tensor_name)}"

    @property
    def dtype(self) -> DType:
        """The type within the graph, where a complex number is two floats."""
        if self.data_type not in _ELEMENTS:
            raise UnsupportedError(f"{self.label} has the unknown type {quoted(self.data_type)}")
        return _ELEMENTS[self.data_type]

    @property
    def parts(self) -> tuple[int, ...]:
        """What the graph's node has at the end of its shape, beyond the declared dimensions."""
        return (2,) if self.data_type in _COMPLEX else ()

    @property
    def array_dtype(self) -> np.dtype[Any]:
        return np.dtype(self.data_type) if self.parts else self.dtype.numpy

    @property
    def is_fractal(self) -> bool:
        return self.format == "FRACTAL_NZ" and len(self.shape) >= 4


class Attribute(Struct, frozen=True):
    name: str = ""
    value: Any = None


class Step(Struct, frozen=True):
    """An entry of `op_desc`."""

    name: str = ""
    input_desc: tuple[tuple[Tensor, ...], ...] | None = None
    output_desc: Annotated[tuple[Tensor, ...], Meta(max_length=limits.ARGUMENTS)] = ()
    attr: tuple[Attribute, ...] | Attribute | None = None  # old files write {} for none

    @property
    def inputs(self) -> list[Tensor]:
        tensors = [tensor for group in self.input_desc or () for tensor in group]
        if len(tensors) > limits.ARGUMENTS:
            raise GraphError(f"more than {limits.ARGUMENTS} inputs")
        return tensors

    @property
    def attributes(self) -> dict[str, Any]:
        listed = (self.attr,) if isinstance(self.attr, Attribute) else self.attr or ()
        return {attribute.name: attribute.value for attribute in listed}


class Document(Step, frozen=True):
    """The top level. In the single-op form, it is its own only step."""

    op: str = "kernel"
    composite: bool = True
    process: str = "cpu"
    version: Annotated[int, Meta(ge=0, le=2)] = 0
    op_desc: Annotated[tuple[Step, ...], Meta(max_length=limits.OPERATORS)] | None = None
    target_info: TargetInfo | None = None
    compute_capability: str | None = None  # where version 0 has it
    symbol_calc_expr: dict[str, str] | None = None
    dynamic_input_index: str | None = None

    def __post_init__(self) -> None:
        if self.op_desc is None and not self.output_desc:
            raise ValueError("it has neither op_desc nor output_desc")

    @property
    def steps(self) -> tuple[Step, ...]:
        return (self.op_desc or ()) if self.composite else (self,)
