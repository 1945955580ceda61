"""Loops, branches and sizes from data, within threads and from the host."""

import dataclasses

import numpy as np
import pytest

from fusewright.graph.control import Block, branch, counter, loop
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Symbol, coordinates
from fusewright.graph.nodes import constant, parameter, view
from fusewright.graph.reductions import reduce
from fusewright.graph.signature import Failure
from fusewright.graph.views import overwrite, reshape
from fusewright.operators.products import matmul
from fusewright.targets.cuda.codegen.abi import HostIf, HostLoop, Launch
from fusewright.targets.cuda.schedule import nests
from tests.support.gpus import Interpreted, assemble, check, compilation, graph_of, runnable
from tests.support.random_graphs import signature_of
from tests.support.random_nests import random_nest

F32 = DType.float32


def kinds(compiled):
    return [type(action) for action in compiled.module[1].launches]


@pytest.fixture(params=["threads", "host"])
def place(request, monkeypatch):
    monkeypatch.setattr(nests, "suits_threads", lambda *_: request.param == "threads")


def check_nest(seed, target="cuda-sim"):
    """The seed also picks the sizes, and whether the kernel is an export."""
    extents, deepest = [((3, 4, 5, 7, 9), 3), ((5, 17, 33), 2), ((70, 150), 1)][seed % 3]
    case = random_nest(seed, extents, symbolic=seed % 4 == 3, deepest=deepest)
    case.check(runnable(compilation(case.graph, target, case.signature), seed % 5 == 0))


@pytest.mark.parametrize("seed", range(20))
def test_random_nests(target, seed):
    check_nest(seed, target)


@pytest.mark.parametrize("seed", range(100, 108))
def test_random_nests_in_either_place(target, place, seed):
    case = random_nest(seed, symbolic=seed % 4 == 3, deepest=2)
    case.check(runnable(compilation(case.graph, target, case.signature)))


@pytest.mark.parametrize("seed", range(200, 204))
def test_the_ptx_of_random_nests(seed, tmp_path):
    case = random_nest(seed, (3, 4), deepest=2)
    compiled = compilation(case.graph, "cuda-sim", case.signature)
    case.check(Interpreted(*compiled.single_launch, case.signature))
    assemble(compiled.export()[".ptx"].decode(), "sm_80", tmp_path)


def test_a_loop_of_scalars_is_one_launch_and_keeps_them_in_registers(target):
    x, total, k = parameter([500], F32), parameter([], F32), counter(0, 500)
    results = loop(k, [total], [constant(0, F32)], [total * 0.5 + view(x, (), [k]) * total + 1])
    compiled = check(graph_of(*results), target)
    assert set(kinds(compiled)) == {Launch}
    assert "st.local" not in dict(compiled.stages())["PTX"]


@pytest.mark.parametrize("vendor", [False, True])
def test_the_host_runs_a_loop_of_large_steps(target, vendor):
    weights, state = parameter([3, 64, 64], F32), parameter([64, 64], F32)
    k, (i, j) = counter(0, 3), coordinates([64, 64])
    following = matmul(state, view(weights, [64, 64], [k, i, j]))
    graph = graph_of(*loop(k, [state], [parameter([64, 64], F32)], [following]))
    assert HostLoop in kinds(check(graph, target, vendor_products=vendor))


def in_parallel(k, start, following):
    """A loop over an array, whose rounds are said to be independent."""
    carried = parameter(start.shape, start.dtype)
    (result,) = loop(k, [carried], [start], [following(carried)])
    marked = dataclasses.replace(result.source, is_parallel=True)
    return dataclasses.replace(result, operands=(marked,))


@pytest.mark.parametrize("length", [5, 200, Symbol(0)])
@pytest.mark.parametrize("single_launch", [False, True])
def test_independent_rounds_get_a_thread_each(target, length, single_launch):
    """Each round has a scratch row, which is on the stack or else in the workspace."""
    x, weights = parameter([30, 20], F32), parameter([length], F32)
    i, j, k, row = counter(0, 30), counter(1, 20), counter(2, 3), parameter([length], F32)
    (powers,) = loop(k, [row], [weights], [row * view(x, (), [i, j])])
    largest = reshape(reduce("max", powers, [0]), (1, 1))

    def columns(array):
        return in_parallel(j, array, lambda own: overwrite(own, largest, [i, j], [1, 1]))

    compiled = check(graph_of(in_parallel(i, x * 0, columns)), target, 67, single_launch)
    assert "rounds on" in dict(compiled.stages())["schedules"]


def test_the_host_runs_a_branch_of_large_steps(target):
    x = parameter([50_000], F32)
    graph = graph_of(*branch(view(x, (), [0]) > 0, [x - reduce("max", x, [0])], [x * x]))
    compiled = compilation(graph, target)
    assert HostIf in kinds(compiled)
    values, result = np.linspace(1, 2, 50_000, dtype=np.float32), np.empty(50_000, np.float32)
    for given, expected in ((values, values - 2), (-values, values * values)):
        runnable(compiled)(given, out=[result])
        np.testing.assert_array_equal(result, expected)


def test_a_failed_check_ends_a_loop_that_would_never_end(target, place):
    x, k = parameter([Symbol(0)], F32), counter(0, None)
    going, total = parameter([], DType.bool), parameter([], F32)
    later = total + reduce("add", x, [0])
    body = Block([later < 10, later], checks=[later < -10])
    start = [constant(True, DType.bool), constant(0, F32)]
    _, result, failed = loop(k, [going, total], start, body, is_conditional=True)
    graph = dataclasses.replace(graph_of(result), checks=(failed,))
    signature = dataclasses.replace(signature_of(graph), failures=(Failure(IndexError, "low"),))
    kernel, out = runnable(compilation(graph, target, signature)), np.empty((), np.float32)
    with pytest.raises(IndexError, match="low"):
        kernel(np.float32([-1, -2]), out=[out])
    kernel(np.float32([1, 2]), out=[out])
    assert out == 12
