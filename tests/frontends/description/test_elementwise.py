import ml_dtypes
import numpy as np
import pytest
import scipy.special

from tests.support.describing import Writer

f32, i32 = np.float32, np.int32
SPECIAL = f32([0, -0.0, 1.5, -2.5, 0.5, np.inf, -np.inf, np.nan, 1e-40, 7])

MATH = {
    "Exp": np.exp,
    "Expm1": np.expm1,
    "Log": np.log,
    "Sqrt": np.sqrt,
    "Erf": scipy.special.erf,
    "Tanh": np.tanh,
    "Sin": np.sin,
    "Cos": np.cos,
    "Asin": np.arcsin,
    "ACos": np.arccos,
    "Atan": np.arctan,
    "Asinh": np.arcsinh,
    "Acosh": np.arccosh,
    "Rsqrt": lambda x: 1 / np.sqrt(x),
    "FastGeLU": lambda x: x / (1 + np.exp(-1.702 * x)),
}
EXACT = {
    "Abs": np.abs,
    "Neg": np.negative,
    "Sign": np.sign,
    "Floor": np.floor,
    "Round": np.round,
    "Square": np.square,
    "Reciprocal": np.reciprocal,
    "ZerosLike": np.zeros_like,
    "AddMinValue": lambda x: x + f32(2**-126),
    "IsNan": np.isnan,
    "IsInf": np.isinf,
    "IsFinite": np.isfinite,
    "LogicalNot": np.logical_not,
}
BINARY = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "RealDiv": np.divide,
    "FloorDiv": np.floor_divide,
    "Mod": np.fmod,
    "FloorMod": np.remainder,
    "Maximum": np.maximum,
    "Minimum": np.minimum,
    "Equal": np.equal,
    "NotEqual": np.not_equal,
    "Less": np.less,
    "LessEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterEqual": np.greater_equal,
    "LogicalAnd": np.logical_and,
    "LogicalOr": np.logical_or,
}

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize("name", MATH)
def test_math(expect, name):
    expect(MATH[name](SPECIAL), name, SPECIAL, tolerance=1e-6)


@pytest.mark.parametrize("name", EXACT)
def test_exact_unary(expect, name):
    expect(EXACT[name](SPECIAL), name, SPECIAL)


@pytest.mark.parametrize("name", BINARY)
def test_binary_operators_broadcast(expect, name):
    expect(BINARY[name](SPECIAL[:, None], SPECIAL), name, SPECIAL[:, None], SPECIAL)


def test_binary_math(expect):
    x, y = f32([[1], [-2], [0.5]]), f32([3, -1, 2])
    expect(np.arctan2(x, y), "Atan2", x, y, tolerance=1e-6)
    expect(x**y, "Pow", x, y, tolerance=1e-6)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("RealDiv", [-3, -3, 3, 0, -(2**31)]),
        ("Div", [-3, -3, 3, 0, -(2**31)]),
        ("FloorDiv", [-4, -4, 3, 0, -(2**31)]),
        ("Mod", [-1, 1, -1, 0, 0]),
        ("FloorMod", [1, -1, -1, 0, 0]),
    ],
)
def test_integer_division(expect, name, expected):
    expect(i32(expected), name, i32([-7, 7, -7, 5, -(2**31)]), i32([2, -2, -2, 0, -1]))


def test_the_declared_type_decides(expect):
    expect(f32([-3.5]), "Div", i32([-7]), i32([2]))
    expect(f32([1, 0]), "Greater", f32([2, 0]), 1.0)
    expect(np.array([True, False]), "Mul", np.array([True, True]), np.array([True, False]))


def test_integer_power(expect):
    expect(i32([8, 0, 1, -1, 1]), "Pow", i32([2, 2, 1, -1, 0]), i32([3, -1, -1, -3, 0]))


def test_round_to_decimals(expect):
    x = f32([1.255, -0.125, 1250, 1350])
    expect(np.round(x, 2), "Round", x, [2])
    expect(np.round(x, -2), "Round", x, [-2])


def test_casts(expect):
    expect(i32([1, -1]), "Cast", f32([1.9, -1.9]), [34])
    expect(np.array([True, False, True]), "Cast", f32([np.nan, -0.0, 0.1]), dst_type="bool")
    expect(f32([1.001, 3]).astype(ml_dtypes.bfloat16), "Cast", f32([1.001, 3]))


def test_selections(expect):
    x, y = f32([[1, 2], [3, 4]]), f32([[2, 2], [2, 2]])
    expect(f32([[1, 2], [3, 2]]), "Select", np.array([True, False]), x, y)
    expect(np.where(x > y, x, f32(9)), "SelectGT", x, y, x, 9.0)
    expect(np.where(x >= y, x, f32(0)), "SelectGE", x, y, x, 0.0)
    expect(np.where(x < y, x, f32(9)), "SelectLT", x, y, x, 9.0)
    expect(np.where(x <= y, x, f32(0)), "SelectLE", x, y, x, 0.0)


def test_literals_and_many_operands(expect):
    expect(f32([3.5]), "Add", 1.5, 2.0)
    expect(f32([[7, 7]]), "BroadcastTo", 7.0)
    expect(f32([6, 9]), "AddN", f32([1, 2]), f32([2, 3]), f32([3, 4]))


@pytest.mark.parametrize("shape", [(1,), (48,), (1, 48), (32, 1)])
def test_a_plain_vector_broadcasts_against_the_logical_matrix(expect, rng, shape):
    def blocked(x):
        return x.reshape(2, 16, 3, 16).transpose(2, 0, 1, 3).copy()

    matrix, vector = rng.random((32, 48), f32), rng.random(shape, f32)
    formats = ["DefaultFormat", "FRACTAL_NZ", "FRACTAL_NZ"]
    expect(blocked(vector - matrix), "Sub", vector, blocked(matrix), formats=formats)


def test_complex_numbers(build):
    d = Writer()
    z = d.input([3], "complex64")
    real, imaginary = d.op("CReal", z, dtype="float32"), d.op("CImag", z, dtype="float32")
    swapped = d.op("Complex", imaginary, real, dtype="complex64")
    given = np.complex64([1 + 2j, 3 - 4j, 5j])
    found = build(d.finish(swapped, real))(given)
    np.testing.assert_array_equal(found[0], given.imag + 1j * given.real)
    np.testing.assert_array_equal(found[1], given.real)
