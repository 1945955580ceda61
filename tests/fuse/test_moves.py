"""Slice updates, gathers and stencils: right values, and work in proportion to the job."""

import random

import numpy as np
import pytest

from fusewright.graph import views
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Symbol, estimate, evaluate
from fusewright.graph.nodes import apply, broadcast_to, cast, constant, iota, parameter
from fusewright.graph.reductions import reduce
from fusewright.operators.indexing import take_along
from fusewright.operators.shapes import select, slice_axis, tile
from tests.support.building import compiled, tensor
from tests.support.random_graphs import Case


def points(compilation):
    return sum(estimate(step.points) for step in compilation.plan.program.steps)


def assert_right(compilation, sizes=None, spread=4):
    graph, rng = compilation.graph, np.random.default_rng(0)
    inputs = []
    for x in graph.inputs:
        shape, top = [evaluate(n, sizes or {}) for n in x.shape], 4 if x.dtype.is_float else spread
        inputs.append(np.asarray(rng.integers(-3, top, shape), x.dtype.numpy))
    Case(graph, compilation.signature, inputs).check(compilation.load(compilation.artefact()))


def with_row(x, k, row):
    return views.overwrite(x, row, [k, 0], [1, 1])


def test_filling_rows_in_a_loop_writes_each_once():
    x = y = tensor(200, 64)
    for k in range(1, 200):
        y = with_row(y, k, views.narrow(y, 0, k - 1, 1) + views.narrow(x, 0, k, 1))
    compilation = compiled([x], [y])
    assert points(compilation) <= 2 * x.size


def test_borders_are_set_without_copies_of_the_whole():
    x = tensor(300, 300)
    y = apply("abs", x * x - 2)
    for axis, edge, inner in [(0, 0, 1), (0, 299, 298), (1, 0, 1), (1, 299, 298)]:
        starts = [edge * (k == axis) for k in range(2)]
        y = views.overwrite(y, views.narrow(y, axis, inner, 1), starts, [1, 1])
    compilation = compiled([x], [y])
    assert points(compilation) < 1.1 * x.size
    assert_right(compilation)


def test_a_row_is_read_from_under_thousands_of_writes():
    x = tensor(2000, 200)
    y = constant(0, x.dtype, x.shape)
    for k in range(2000):
        y = with_row(y, k, views.narrow(x, 0, k, 1))
    assert points(compiled([x], [select(y, 0, 0)])) == 200


def test_a_long_chain_of_views_needs_little_stack():
    x = y = tensor(8, 8)
    for _ in range(400):
        y = views.transpose(-y, [1, 0])

    def from_deep_in_the_stack(frames):
        return from_deep_in_the_stack(frames - 1) if frames else compiled([x], [y]).plan

    assert len(from_deep_in_the_stack(400).program.steps) == 1


def random_shape(choose):
    """Static and symbolic sizes, and the values of the symbols."""
    lengths = choose.choice([[300], [9, 140], [20, 33], [5, 6, 40]])
    sizes = {Symbol(k, 4, n): n for k, n in enumerate(lengths) if choose.random() < 0.25}
    return [next((s for s in sizes if s.number == k), n) for k, n in enumerate(lengths)], sizes


def random_box(choose, shape):
    """The sides of a box, and two places for it."""
    sides = []
    for size in shape:
        if isinstance(size, int):
            count = choose.choice([size, 1, choose.randint(1, size)])
            sides.append((count, *(choose.randint(0, size - count) for _ in range(2))))
        else:
            sides.append(
                choose.choice([(size, 0, 0), (1, 0, 1), (1, size - 1, 0), (size - 2, 1, 2)])
            )
    return zip(*sides, strict=True)


def check_slice_updates(seed):
    choose = random.Random(seed)
    shape, sizes = random_shape(choose)
    x, other = tensor(*shape), tensor(*shape)
    states, ones = [choose.choice([x, -x])], [1] * len(shape)
    for _ in range(choose.randint(2, 7)):
        sides, start, origin = random_box(choose, shape)
        value = views.window(choose.choice([other, states[-1], *states]), origin, sides, ones)
        value = choose.choice([value, value + 1, views.flip(value, 0), constant(7, x.dtype, sides)])
        states.append(views.overwrite(states[-1], value, start, ones))
    sides, start, _ = random_box(choose, shape)
    glimpse = views.window(choose.choice(states), start, sides, ones)
    outputs = [views.transpose(glimpse, range(x.rank)[::-1])] * choose.randint(0, 1)
    updates = [(x, states[-1])] * choose.randint(0, 1)
    assert_right(compiled([x, other], outputs + states[-1:] * (not updates), updates), sizes)


@pytest.mark.parametrize("seed", range(40))
def test_random_slice_updates(seed):
    check_slice_updates(seed)


@pytest.mark.parametrize(
    "starts",
    [[(0, 0), (1, 1), (1, 0), (0, 1)], [(1, 1), (0, 0), (1, 1), (0, 1)], [(1, 1), (0, 0), (1, 0)]],
)
def test_strided_writes_that_cover_an_array_are_one_pass(starts):
    x, base = tensor(20, 33), tensor(40, 66)
    y = base
    for k, start in enumerate(starts):
        y = views.overwrite(y, x + k, start, [2, 2])
    compilation = compiled([x, base], [y])
    assert (points(compilation) == y.size) == (len(set(starts)) == 4)
    assert_right(compilation)


def test_a_write_with_a_huge_step_is_planned():
    x, y = tensor(1 << 40), tensor(2)
    assert points(compiled([x, y], updates=[(x, views.overwrite(x, y, [0], [1 << 39]))])) == 2


@pytest.mark.parametrize("axis", [0, 1])
def test_a_formula_of_a_concatenation_is_computed_piece_by_piece(axis):
    parts = [tensor(*[(n, 200), (200, n)][axis]) for n in (64, 33, 100)]
    joined = views.concatenate(parts, axis)
    scale, other = tensor(joined.shape[1]), tensor(*joined.shape)
    y = apply("max", joined * apply("abs", scale) - other, 0)
    compilation = compiled([*parts, scale, other], [y])
    assert points(compilation) == y.size
    assert_right(compilation)


def check_sparse_gather(seed):
    choose = random.Random(seed)
    shape, sizes = random_shape(choose)
    x, indices = tensor(*shape), parameter(choose.choice([[], [2], [1, 3]]), DType.int32)
    moves = [
        lambda y, axis: views.flip(y, axis),
        lambda y, axis: slice_axis(y, axis, slice(1, None, 2)),
        lambda y, axis: views.transpose(y, range(y.rank)[::-1]),
        lambda y, axis: views.reshape(y, [y.size]),
        lambda y, axis: views.pad(y, [1] * y.rank, [2] * y.rank, 5),
        lambda y, axis: y - reduce("max", y, [axis], keepdims=True),
        lambda y, axis: y + cast(iota(y.shape, axis), y.dtype),
        lambda y, axis: tile(y, [2]),
        lambda y, axis: broadcast_to(y, [2, *y.shape]),
        lambda y, axis: views.take(y, indices, axis) if y.rank > 1 else y,
    ]
    y = x
    for move in choose.choices(moves, k=choose.randint(1, 4)):
        y = move(y, choose.randrange(y.rank))
    axis = choose.randrange(y.rank)
    picked = views.take(y, indices, axis)
    assert_right(compiled([x, indices], [picked]), sizes, evaluate(y.shape[axis], sizes) + 3)


@pytest.mark.parametrize("seed", range(40))
def test_random_gathers_of_formulas(seed):
    check_sparse_gather(seed)


def test_a_gather_computes_only_what_it_picks():
    x, classes = tensor(100, 300), parameter([100, 1], DType.int64)
    shifted = x - reduce("max", x, [1], keepdims=True)
    compilation = compiled([x, classes], [take_along(shifted * x, classes, 1)])
    written = [buffer for step in compilation.plan.program.steps for buffer in step.writes]
    assert [buffer.size for buffer in written] == [100, 100]
    assert_right(compilation, spread=300)


def test_readers_of_separate_parts_compute_their_own():
    a, b = tensor(50, 128), tensor(50, 128)
    left, right = (views.narrow(a * b + a, 1, start, 64) for start in (0, 64))
    compilation = compiled([a, b], [left * right])
    assert len(compilation.plan.program.steps) == 1
    assert_right(compilation)


@pytest.mark.parametrize(("length", "kernels"), [(1000, 2), (1 << 21, 1)])
def test_a_stencil_redoes_its_operand_to_keep_it_out_of_memory(length, kernels):
    x = y = tensor(length)
    for _ in range(2):
        left, middle, right = (views.narrow(y, 0, k, y.size - 2) for k in range(3))
        y = left + right - middle * 2
    compilation = compiled([x], [y])
    assert len(compilation.plan.program.steps) == kernels
    assert_right(compilation)


def test_a_total_shares_the_pass_over_the_rows():
    x = tensor(512, 256)
    shifted = x - reduce("max", x, [1], keepdims=True)
    compilation = compiled([x], [reduce("add", shifted * shifted, [0, 1])])
    assert points(compilation) == x.size + 512
    assert_right(compilation)
