"""What `legalise` writes in other operations, at the values where that could go wrong."""

import itertools

import numpy as np
import pytest

from fusewright.graph.dtypes import DType
from fusewright.graph.nodes import Graph, apply, cast, parameter
from fusewright.graph.primitives import PRIMITIVES, compute
from fusewright.targets.ascend.codegen.functions import FUNCTIONS
from fusewright.targets.ascend.codegen.legalise import TYPES
from tests.support.random_graphs import signature_of

EDGES = [0, 1e-45, 1e-20, 0.5, 1, 1.5, 2, 2.5, 3, 2**23 - 0.5, 2**23 + 1, 3e38, np.inf, np.nan]
EDGES = np.array([*EDGES, *(-x for x in EDGES)], np.float32)
EXACT = {"round", "floor", "ceil", "trunc", "neg", "abs", "copysign", "max", "min"}
NOT_FOR_INTEGERS = {"pow", "shl", "shr", "popcount"}


@pytest.fixture
def run(accepted):
    def evaluate(function, *arrays):
        inputs = tuple(parameter(x.shape, DType.of(x.dtype)) for x in arrays)
        graph = Graph(inputs, tuple(function(*inputs)))
        return accepted(graph, signature_of(graph))(*arrays)

    return evaluate


def hard_cases(rng, count):
    """Huge angles and those nearest to multiples of pi/2; powers close to the ends of the range."""
    turns = [*np.arange(1, 2000) * np.pi / 2, 16367173 * 2.0**72, 10741887 * 2.0**11]
    x = np.hstack([turns, np.exp(rng.uniform(-103, 88, count)), rng.uniform(0.6, 1.5, count)])
    return np.array([x, rng.uniform(-104, 89, len(x)) / np.log(x)])


def samples(arity):
    rng, count = np.random.default_rng(0), 20_000
    edges = np.array(list(itertools.product(EDGES, repeat=arity))).T
    spread = rng.choice([-1, 1], (arity, count)) * np.exp(rng.uniform(-12, 12, (arity, count)))
    plain = rng.uniform(-5, 5, (arity, count))
    return list(np.hstack([edges, spread, plain, hard_cases(rng, count)[:arity]]).astype("f"))


@pytest.mark.parametrize("name", sorted({*FUNCTIONS, *EXACT}))
def test_float_function(run, name):
    arrays = samples(PRIMITIVES[name].arity)
    (found,) = run(lambda *xs: [apply(name, *xs)], *arrays)
    exact = compute(name, [x.astype(np.float64) for x in arrays], DType.float64)
    with np.errstate(all="ignore"):
        rounded = exact.astype(np.float32)
        errors = np.abs(found - exact) / np.spacing(np.abs(rounded))
        allowed = 0 if name in EXACT else 3
    same = (found == rounded) | (np.isnan(found) & np.isnan(rounded))
    wrong = ~(same | (errors <= allowed))
    assert not wrong.any(), [x[wrong][:5] for x in (*arrays, found, rounded)]
    zeros = (rounded == 0) & (name not in ("max", "min"))
    assert (np.signbit(found[zeros]) == np.signbit(rounded[zeros])).all()


@pytest.mark.parametrize("dtype", [DType.bool, DType.int32, DType.int64], ids=str)
def test_integer_and_bool_operations(run, dtype):
    least, greatest = dtype.limits
    values = np.array([least, -7, -1, 0, 1, 2, 7, greatest]).astype(dtype.numpy)
    arrays = [x.ravel() for x in np.meshgrid(values, values)]
    names = [name for name, row in PRIMITIVES.items() if row.meaning and row.arity < 3]
    names = [n for n in names if dtype.kind in PRIMITIVES[n].kinds and n not in NOT_FOR_INTEGERS]
    arities = {name: PRIMITIVES[name].arity for name in names}
    results = run(lambda *xs: [apply(n, *xs[:arity]) for n, arity in arities.items()], *arrays)
    for (name, arity), found in zip(arities.items(), results, strict=True):
        expected = compute(name, arrays[:arity], DType.of(found.dtype))
        np.testing.assert_array_equal(found, expected, err_msg=name)


@pytest.mark.parametrize("source", [dtype for dtype in DType if dtype in TYPES], ids=str)
def test_casts(run, source):
    x = np.array([0, -0.0, 0.3, -0.7, 1, -2.5, 257, 2049, 4099.7, -60000]).astype(source.numpy)
    targets = [dtype for dtype in DType if dtype in TYPES - {source}]
    results = run(lambda x: [cast(x, dtype) for dtype in targets], x)
    for dtype, found in zip(targets, results, strict=True):
        assert found.tobytes() == x.astype(dtype.numpy).tobytes(), dtype


def test_whole_powers_need_no_float64(run):
    x, exponents = np.linspace(-3, 3, 1000, dtype=np.float32), (4, 5, -2, 63, -20)
    powers = run(lambda x: [apply("pow", x, n) for n in exponents], x)
    for n, found in zip(exponents, powers, strict=True):
        with np.errstate(over="ignore"):
            expected = (x.astype(np.float64) ** n).astype(np.float32)
        np.testing.assert_array_max_ulp(found, expected, 3)
