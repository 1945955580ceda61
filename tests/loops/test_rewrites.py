"""Each loop gives the interpreter's results, and is compiled in the way that makes it fast."""

import numpy as np
import pytest

from fusewright.graph import control
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Bounded, Symbol, coordinates, estimate
from fusewright.graph.nodes import Contract, Graph, apply, constant, parameter, view
from fusewright.graph.reductions import contract, scatter
from fusewright.graph.views import narrow, overwrite, reshape, window
from fusewright.kernel.ir import Kernel, LoopStep, Nest
from fusewright.targets.cpu.compilation import CpuCompilation
from fusewright.targets.options import Options
from tests.support.random_graphs import Case, signature_of


def arrays(*shapes, dtype=DType.float64):
    return [parameter(shape, dtype) for shape in shapes]


def repeat(count, initial, body, depth=0, outside=()):
    k, carried = control.counter(depth, count), parameter(initial.shape, initial.dtype)
    return control.loop(k, [carried], [initial], [body(k, carried)], outside)[0]


def at(x, *position):
    return view(x, (), position)


def put(x, position, value):
    return overwrite(x, reshape(value, [1] * x.rank), position, [1] * x.rank)


def compiled(inputs, outputs=(), updates=()):
    graph = Graph(tuple(inputs), tuple(outputs), tuple(updates))
    rng = np.random.default_rng(0)
    values = [rng.integers(1, 5, [*map(estimate, x.shape)]).astype(x.dtype.numpy) for x in inputs]
    case = Case(graph, signature_of(graph), values)
    compilation = CpuCompilation(graph, case.signature, Options())
    case.check(compilation.load(compilation.artefact()))
    return compilation


def steps(program):
    for step in program.steps:
        yield step
        for body in step.bodies if isinstance(step, Nest) else ():
            yield from steps(body)


def loops(compilation):
    return [step for step in steps(compilation.plan.program) if isinstance(step, LoopStep)]


def most_points(compilation):
    kernels = [step for step in steps(compilation.plan.program) if isinstance(step, Kernel)]
    return max(estimate(kernel.points) for kernel in kernels)


def test_the_ends_of_an_argument_are_copied_in_place():
    (u,) = arrays([5000])
    first = put(u, [0], at(u, 1))
    assert most_points(compiled([u], updates=[(u, put(first, [4999], at(first, 4998)))])) == 1


def test_swapping_rows_saves_one_row():
    (a,) = arrays([50, 40])
    first = overwrite(a, narrow(a, 0, 7, 1), [3, 0], [1, 1])
    swapped = overwrite(first, narrow(a, 0, 3, 1), [7, 0], [1, 1])
    assert most_points(compiled([a], updates=[(a, swapped)])) == 40


@pytest.mark.parametrize("is_scattered", [False, True])
def test_a_row_of_one_layer_of_a_cache_is_written_in_place(is_scattered):
    cache, row = arrays([4, 3, 50, 8], [3, 1, 8])
    (position,) = arrays([1], dtype=DType.int64)
    layer = reshape(narrow(cache, 0, 2, 1), [3, 50, 8])
    layer = (
        scatter(None, layer, position, row, 1)
        if is_scattered
        else overwrite(layer, row, [0, 9, 0], [1] * 3)
    )
    whole = overwrite(cache, reshape(layer, [1, 3, 50, 8]), [2, 0, 0, 0], [1] * 4)
    assert (
        most_points(compiled([cache, row, position], [narrow(layer, 1, 9, 1)], [(cache, whole)]))
        == 24
    )


def test_an_old_element_does_not_keep_the_old_array():
    (a,) = arrays([30, 30])

    def eliminate(k, a):
        pivot = at(a, k, k)
        return repeat(29, a, lambda j, b: put(b, [k, j + 1], at(b, 29 - k, j) / pivot), 1, [pivot])

    assert most_points(compiled([a], updates=[(a, repeat(30, a, eliminate))])) == 1


@pytest.mark.parametrize("size", [40, Symbol(0, hint=40)])
def test_independent_rounds_become_array_code(size):
    x, y = arrays([size, 9], [9, size])
    result = repeat(
        size, y, lambda i, y: repeat(9, y, lambda j, y: put(y, [j, i], at(x, i, j) + 1), 1)
    )
    assert not loops(compiled([x, y], [result]))


@pytest.mark.parametrize("dtype, count", [(DType.int32, 0), (DType.float32, 1)])
def test_only_exact_sums_are_reordered(dtype, count):
    (x,) = arrays([300], dtype=dtype)
    assert (
        len(loops(compiled([x], [repeat(300, constant(0, dtype), lambda k, s: s + at(x, k))])))
        == count
    )


def test_ordered_sums_run_side_by_side_in_lanes():
    a, b, c = arrays([8, 30], [30, 64], [8, 64])

    def add(i, j, c):
        return repeat(
            30, c, lambda k, c: put(c, [i, j], at(c, i, j) + at(a, i, k) / at(b, k, j)), 2
        )

    result = repeat(8, c, lambda i, c: repeat(64, c, lambda j, c: add(i, j, c), 1))
    compilation = compiled([a, b, c], updates=[(c, result)])
    assert [loop.is_parallel for loop in loops(compilation)] == [True, True, False]
    assert most_points(compilation) >= 8


def test_a_round_that_reads_the_last_one_keeps_its_order():
    (x,) = arrays([100])
    result = repeat(99, x, lambda k, x: put(x, [k + 1], at(x, k) + at(x, k + 1)))
    assert [loop.is_parallel for loop in loops(compiled([x], [result]))] == [False]


def test_products_with_one_matrix_are_taken_before_the_loop():
    data, out = arrays([40, 30], [30, 30])

    def covariances(k, out):
        row = contract(window(data, [0, k], [40, 1], [1, 1]), narrow(data, 1, k, 30 - k), [0], True)
        return overwrite(
            overwrite(out, row, [k, k], [1, 1]), reshape(row, [30 - k, 1]), [k, k], [1, 1]
        )

    compilation = compiled([data, out], [repeat(30, out, covariances)])
    assert any(isinstance(node, Contract) for node in compilation.simplified.nodes())


def test_an_array_that_is_walked_by_columns_is_transposed():
    (y,) = arrays([64, 50])

    def column(k, y):
        return overwrite(y, narrow(y, 1, k, 1) + narrow(y, 1, k + 1, 1), [0, k + 1], [1, 1])

    (loop,) = control.nested_in(compiled([y], updates=[(y, repeat(49, y, column))]).simplified)
    assert loop.arguments[-1].shape == (50, 64)


def test_a_row_and_a_column_are_saved_so_that_the_whole_is_updated_in_place():
    (path,) = arrays([20, 20])

    def relax(k, path):
        i, j = coordinates(path.shape)
        return apply("min", path, view(path, path.shape, [i, k]) + view(path, path.shape, [k, j]))

    (loop,) = loops(compiled([path], updates=[(path, repeat(20, path, relax))]))
    assert sorted(step.points for step in loop.bodies[0].steps)[:-1] in ([20], [20, 20])


def test_a_count_from_data_needs_no_limit():
    (n,) = arrays([], dtype=DType.int64)
    size = Bounded(0, None)
    total = repeat(size, n, lambda k, s: s + view(n, (), ()) * 3, 1)
    assert loops(compiled([n], control.with_sizes({size: n * 2000}, [total])))


@pytest.mark.parametrize("rounds", [8, 11])
@pytest.mark.parametrize("is_periodic", [False, True])
def test_a_stencil_is_not_copied_back_in_each_round(rounds, is_periodic):
    def step(k, u):
        if is_periodic:
            return (u + view(u, u.shape, [(coordinates(u.shape)[0] + 1) % 1500])) * 0.5
        inner = overwrite(u, (narrow(u, 0, 0, 1498) + narrow(u, 0, 2, 1498)) * 0.5, [1], [1])
        return put(inner, [0], at(inner, 1))

    (u,) = arrays([1500])
    pairs = loops(compiled([u], updates=[(u, repeat(rounds, u, step))]))[0]
    assert pairs.counter.most + 1 == rounds // 2
    assert sum(step.points > 1000 for step in pairs.bodies[0].steps) == 2
