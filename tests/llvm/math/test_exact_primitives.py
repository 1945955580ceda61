"""The primitives that have one right answer, against NumPy."""

import numpy as np
import pytest

from fusewright.graph.dtypes import DType
from fusewright.graph.primitives import PRIMITIVES, compute

from .accuracy import BOUNDS, arguments
from .harness import (
    FLOATS,
    all_pairs,
    assert_same,
    extremes,
    on_each_processor,
    random_bits,
    run,
    signature,
)

WHOLE_TYPES = [dtype for dtype in DType if not dtype.is_float]


def primitives_of(dtype):
    skipped = {"cast", "bitcast", "select", *(BOUNDS if dtype.is_float else ())}
    return [
        name for name, row in PRIMITIVES.items() if dtype.kind in row.kinds and name not in skipped
    ]


def whole_operands(dtype):
    if dtype is DType.bool:
        return all_pairs(extremes(dtype))
    rng = np.random.default_rng(1)
    a, b = (random_bits(rng, dtype, 2000) for _ in range(2))
    b = b >> rng.integers(dtype.bits, size=len(b)).astype(b.dtype)
    return [np.concatenate(parts) for parts in zip(all_pairs(extremes(dtype)), (a, b), strict=True)]


def check(name, operands, **how):
    dtype = DType.of(operands[0].dtype)
    actual = run(name, *operands, **how)
    expected = compute(name, list(operands), signature(name, dtype)[1])
    if name in ("max", "min") and dtype.is_float:  # either zero is the greater of two
        with np.errstate(invalid="ignore"):
            actual, expected = actual + 0, expected + 0
    assert_same(actual, expected, *operands)


@pytest.mark.parametrize(("processor", "lanes"), [("host", 1), ("host", None), ("sse", None)])
@pytest.mark.parametrize("dtype", WHOLE_TYPES, ids=str)
def test_integers(dtype, processor, lanes):
    for name in primitives_of(dtype):
        check(
            name, whole_operands(dtype)[: PRIMITIVES[name].arity], processor=processor, lanes=lanes
        )


@on_each_processor
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_floats(dtype, processor):
    for name in primitives_of(dtype):
        check(name, arguments(name, dtype, 1000), processor=processor)


@on_each_processor
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_remainder_of_near_multiples(dtype, processor):
    rng = np.random.default_rng(2)
    b = random_bits(rng, dtype, 50_000)
    with np.errstate(all="ignore"):
        a = b * np.rint(2 ** rng.uniform(0, dtype.bits, len(b))).astype(b.dtype)
        check(
            "rem",
            [np.nextafter(a, a * rng.integers(3, size=len(a)).astype(a.dtype)), b],
            processor=processor,
        )


@pytest.mark.parametrize(
    ("name", "dtype", "constants"),
    [
        ("div", DType.int32, [0, 1, -1, 7, -(2**31)]),
        ("div", DType.uint8, [0, 3, 255]),
        ("rem", DType.int64, [0, -1, 10]),
        ("shl", DType.int16, [3, 16, -1]),
        ("max", DType.float32, [0.0, -np.inf, np.nan]),
        ("min", DType.float64, [6.0, np.nan]),
    ],
)
def test_constant_operand(name, dtype, constants):
    x = extremes(dtype)
    for constant in constants:
        check(name, [x, np.full_like(x, constant)], last=constant)


@pytest.mark.parametrize("dtype", [DType.bool, DType.int8, DType.float16, DType.float64], ids=str)
def test_select_takes_any_nonzero_byte_for_true(dtype):
    a, b = all_pairs(extremes(dtype))
    condition = np.resize(np.uint8([0, 1, 2, 0, 128]), len(a))
    assert_same(run("select", condition.view(bool), a, b), np.where(condition != 0, a, b))
