"""Conversions between every pair of types."""

import numpy as np
import pytest

from fusewright.graph.dtypes import DType
from fusewright.graph.primitives import compute
from fusewright.llvm.builder import VOID, Module
from fusewright.llvm.scalar import constant

from .harness import assert_same, extremes, on_each_processor, random_bits, run

HALVES = pytest.mark.parametrize("half", [DType.float16, DType.bfloat16], ids=str)


def values_of(dtype):
    if dtype is DType.bool:
        return extremes(dtype)
    rng = np.random.default_rng(3)
    moderate = rng.choice([-1, 1], 1000) * 2 ** rng.uniform(-2, 64, 1000)
    edges = extremes(dtype.widened)
    with np.errstate(all="ignore"):
        parts = [x.astype(dtype.numpy) for x in (edges, moderate, random_bits(rng, dtype, 1000))]
    return np.concatenate(parts)


@on_each_processor
@pytest.mark.parametrize("source", DType, ids=str)
def test_every_pair(source, processor):
    for result in DType:
        x = values_of(source)
        actual = run("cast", x, result=result, processor=processor)
        if source.is_float and result.is_integer:
            least, greatest = result.limits
            with np.errstate(invalid="ignore"):
                wide = x.astype(np.float64)
                fits = (np.trunc(wide) >= least) & (wide < greatest + 1)
            x, actual = x[fits], actual[fits]
        assert_same(actual, compute("cast", [x], result), x)


@pytest.mark.parametrize("result", [DType.uint8, DType.uint16, DType.uint32, DType.uint64], ids=str)
def test_negative_floats_wrap_into_unsigned_types(result):
    actual = run("cast", np.float32([-1.5, -100, -0.5]), result=result)
    assert_same(actual, np.int64([-1, -100, 0]).astype(result.numpy))


@on_each_processor
@HALVES
def test_every_half_widens(half, processor):
    x = np.arange(1 << 16, dtype=np.uint16).view(half.numpy)
    actual = run("cast", x, result=DType.float32, processor=processor)
    assert_same(actual, compute("cast", [x], DType.float32), x)


@on_each_processor
@HALVES
@pytest.mark.parametrize("source", [DType.float32, DType.float64], ids=str)
def test_every_tie_rounds_once(source, half, processor):
    infinity = np.array(np.inf, half.numpy).view(np.uint16)
    below = np.arange(infinity, dtype=np.uint16)
    values = below.view(half.numpy).astype(np.float64)
    gaps = np.diff(values)
    ties = (values + np.append(gaps, gaps[-1]) / 2).astype(source.numpy)
    x = np.concatenate([np.nextafter(ties, 0), ties, np.nextafter(ties, np.inf)])
    expected = np.concatenate([below, below + below % 2, below + 1])
    actual = run("cast", np.concatenate([x, -x]), result=half, processor=processor)
    assert_same(actual, np.concatenate([expected, expected | 0x8000]).view(half.numpy))


def test_bitcast():
    x = extremes(DType.int32)
    assert run("bitcast", x, result=DType.float32).tobytes() == x.tobytes()


def test_half_constants_are_bit_patterns():
    fn = Module().function("f", VOID, [])
    assert constant(fn, DType.float16, -2.0).literal == 0xC000
    assert constant(fn, DType.bfloat16, 1.0, lanes=8).literal == 0x3F80
