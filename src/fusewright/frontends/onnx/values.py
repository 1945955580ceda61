"""What a name in an ONNX graph can stand for, and ONNX's element types."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto

from fusewright.errors import UnsupportedError
from fusewright.frontends.onnx.interface import working_type
from fusewright.graph.dtypes import DType
from fusewright.graph.nodes import Node, apply, bitcast, cast, where
from fusewright.operators.arithmetic import clip, equal, widen

_PACKED_BITS = {"int4": 4, "uint4": 4, "float4_e2m1fn": 4, "int2": 2, "uint2": 2}
_LACKING = ("object", "complex", "float6_")  # how the names of those NumPy types start


@dataclass(frozen=True)
class Narrow:
    """A tensor of 8-bit floats, or of fewer than 8 bits, with its values in a type of ours."""

    values: Node
    dtype: np.dtype[Any]

    @staticmethod
    def limits(dtype: np.dtype[Any]) -> tuple[int, int]:
        """Of an integer type."""
        return ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max


Tensor: TypeAlias = "Node | Narrow"
Value: TypeAlias = "Node | Narrow | tuple[Node, ...] | None"  # a sequence, or one that is left out


def numpy_type(element_type: int) -> np.dtype[Any]:
    if element_type not in onnx.helper.get_all_tensor_dtypes():
        raise UnsupportedError(f"the element type {element_type} is unknown")
    dtype: np.dtype[Any] = onnx.helper.tensor_dtype_to_np_dtype(element_type)
    if dtype.name.startswith(_LACKING):
        name = TensorProto.DataType.Name(element_type).lower()
        raise UnsupportedError(f"tensors of the type {name} are not supported")
    return dtype


def plain_type(element_type: int) -> DType:
    return DType.of(numpy_type(element_type))


def packed_bits(element_type: int) -> int:
    """The bits of an element if several share a byte in a file, and otherwise 0."""
    return _PACKED_BITS.get(numpy_type(element_type).name, 0)


def type_of(x: Tensor) -> np.dtype[Any]:
    return x.dtype if isinstance(x, Narrow) else x.dtype.numpy


def values_of(x: Tensor) -> Node:
    return x.values if isinstance(x, Narrow) else x


def typed(values: Node, dtype: np.dtype[Any]) -> Tensor:
    """A tensor of values that `dtype` can hold."""
    return values if working_type(dtype) == dtype else Narrow(values, dtype)


def convert(x: Node, dtype: np.dtype[Any], saturates: bool = True) -> Tensor:
    """ONNX's Cast."""
    working = DType.of(working_type(dtype))
    if working.numpy == dtype:
        is_wrapped = x.dtype.is_float and working.is_integer and working.bits < 32
        return cast(cast(x, DType.int32) if is_wrapped else x, working)
    if working.is_float:
        return Narrow(_rounded(x, dtype, saturates), dtype)
    least, greatest = Narrow.limits(dtype)
    if x.dtype.is_float:  # out of range the result is undefined, and ONNX's evaluator gives 0
        x = where((x > least - 1) & (x < greatest + 1), x, 0)
    return Narrow(
        cast(((cast(x, DType.int32) - least) & (greatest - least)) + least, working), dtype
    )


def _rounded(x: Node, dtype: np.dtype[Any], saturates: bool) -> Node:
    """To the nearest value of a small float type, ties to even."""
    facts = ml_dtypes.finfo(dtype)
    if not facts.nmant:
        raise UnsupportedError(f"a cast to {dtype} is not supported")
    x = widen(x) if x.dtype.is_float else cast(x, DType.float64)
    whole = DType[f"int{x.dtype.bits}"]
    infinity = int(np.array(math.inf, x.dtype.numpy).view(whole.numpy))
    power = bitcast(bitcast(x, whole) & infinity, x.dtype)
    greatest = float(facts.max)
    step = clip(power, float(facts.smallest_normal), 2 * greatest) * 2.0**-facts.nmant
    near = cast(apply("round", x / step) * step, DType.float32)
    overflow, nan, zero = np.array([math.inf, math.nan, -0.0]).astype(dtype).astype(float)
    if saturates or math.isfinite(overflow):
        near = clip(near, -greatest, greatest)
    else:
        near = where(apply("abs", near) > greatest, near * overflow, near)
    near = near if math.isnan(nan) else where(equal(near, near), near, nan)
    return near if math.copysign(1, zero) < 0 else near + 0.0
