"""LLVM's translation to PTX, which the simulator does not see: the PTX itself is run."""

from itertools import cycle

import numpy as np
import pytest

from fusewright.graph.dtypes import DType
from fusewright.graph.nodes import apply, cast, parameter, where
from fusewright.graph.primitives import PRIMITIVES
from fusewright.graph.reductions import reduce
from fusewright.graph.views import transpose
from fusewright.operators.products import matmul
from fusewright.reference.samples import random_inputs
from fusewright.targets.cuda.codegen import device
from fusewright.verify import Reference
from tests.support.gpus import Interpreted, compilation, graph_of, runnable
from tests.support.ptx_interpreter import PtxFault
from tests.support.random_graphs import random_case

FLOATS = [0.0, -0.0, 1e-310, 1e-45, 6e-8, 0.5, 1, -1, 2.5, -3, 100, 65520, 1e22, -np.inf, np.nan, 7]


def check(graph, **options):
    compiled = compilation(graph, "cuda-sim", **options)
    reference = Reference(graph, compiled.signature, random_inputs(graph, compiled.signature))
    assert reference.mismatch(Interpreted(*compiled.module, compiled.signature)) is None


def edge_pairs(dtype):
    values = FLOATS
    if not dtype.is_float:
        (least, most), middle = dtype.limits, 1 << dtype.bits // 2
        values = [least, least + 1, most, most - 1, middle, middle + 3, dtype.bits, *range(-2, 7)]
        values = [value % 2**64 for value in values]
    with np.errstate(over="ignore"):
        values = np.array(values, np.float64 if dtype.is_float else np.uint64).astype(dtype.numpy)
    return [side.ravel() for side in np.meshgrid(values, values)]


@pytest.mark.parametrize(("dtype", "capability"), [*zip(DType, cycle([90, 70]))], ids=str)
def test_primitives_give_the_simulators_bits(target, dtype, capability):
    arrays = edge_pairs(dtype)
    x, y = (parameter(array.shape, dtype) for array in arrays)
    results = {
        name: apply(name, *[x, y, x][: row.arity])
        for name, row in PRIMITIVES.items()
        # Halves share the math functions of float32.
        if row.meaning and dtype.kind in row.kinds and (row.cost < 8 or not dtype.is_half)
    }
    # A float that an integer cannot hold has no defined conversion.
    results |= {o.name: cast(x, o) for o in DType if not (dtype.is_float and o.is_integer)}
    graph = graph_of(*results.values())
    simulated = compilation(graph, "cuda-sim")
    kernel = Interpreted(*simulated.module, simulated.signature, capability)
    if target == "cuda":
        kernel = runnable(compilation(graph))
    found = [np.empty(x.shape, result.dtype.numpy) for result in results.values()]
    kernel(*arrays, out=found)
    for name, ours, expected in zip(results, found, runnable(simulated)(*arrays), strict=True):
        if name not in ("min", "max"):  # which may give either zero
            is_number = expected == expected
            assert ours[is_number].tobytes() == expected[is_number].tobytes(), name
        np.testing.assert_array_equal(ours.astype(float), expected.astype(float), err_msg=name)


def check_graph(seed):
    case = random_case(seed, largest=6000, symbolic=seed % 5 == 0)
    compiled = compilation(case.graph, "cuda-sim", case.signature, sm_count=1 + seed % 2)
    code = compiled.single_launch if seed % 4 == 0 else compiled.module
    case.check(Interpreted(*code, case.signature, [70, 80, 90][seed % 3]))


@pytest.mark.parametrize("seed", range(30))
def test_random_graphs(seed):
    check_graph(seed)


@pytest.mark.parametrize("dtype", [DType.float16, DType.bfloat16])
@pytest.mark.parametrize(("m", "k", "n"), [(24, 32, 20), (70, 45, 33)])
def test_tensor_cores(dtype, m, k, n):
    check(graph_of(matmul(parameter([m, k], dtype), parameter([k, n], dtype))))


def test_a_choice_between_parameters():
    check(graph_of(where(*(parameter([], x) for x in (DType.bool, DType.int32, DType.int32)))))


def test_a_missing_barrier_is_a_race(monkeypatch):
    graph = graph_of(transpose(parameter([64, 64], DType.float32), [1, 0]))
    check(graph)
    monkeypatch.setattr(device, "barrier", lambda fn: None)
    with pytest.raises(PtxFault, match="race"):
        check(graph)


def test_blocks_that_run_together_wait_for_earlier_phases():
    x = parameter([40_000], DType.float32)
    compiled = compilation(graph_of(x - reduce("add", x, [0])), "cuda-sim", bind_thread="32")
    kernel = Interpreted(*compiled.single_launch, compiled.signature)
    for value in (1, 2):
        assert (kernel(np.full(40_000, value, np.float32))[0] == value * -39_999).all()
