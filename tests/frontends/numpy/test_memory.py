"""Writes, views and arguments that overlap."""

import tracemalloc

import numpy as np
import pytest

import fusewright as fw
from tests.support.jitting import agree, assert_same, integers, normal

LAYOUTS = {
    "dense": lambda: normal(6, 8),
    "fortran": lambda: normal(8, 6).T,
    "strided": lambda: normal(13, 20)[1::2, 17:1:-2],
}


def shift(a):
    a[1:] += a[:-1]
    a[:, 3:] = a[:, :-3]
    return a.sum(1)


def stencil(a):
    before = a * 1
    a[1:-1, 1:-1] = (a[2:, 1:-1] + a[:-2, 1:-1] + a[1:-1, 2:] + a[1:-1, :-2]) / 4
    return before, a


def through_views(a):
    row, corner = a[2], a[0, 0]
    a *= 2
    row[::-2] = corner
    a.T[1] -= 1
    return row, corner, a[::2]


def through_a_reshape(a):
    flat = a.reshape(-1)
    flat[5:30:4] = 9
    flat += 1
    return flat.sum(), a


def with_out(a):
    np.multiply(a, a[0], out=a, where=a > 0)
    np.sum(a[1:], 0, out=a[0])
    np.copyto(a, -1, where=a > 2)
    return np.exp(a[:, :1], out=a[:, 1:2])


def by_masks_and_indices(a):
    a[a < 0] = 0
    a[a[:, 0] > 0] = a.max()
    a[[1, 1, 4], 2:] += 3
    a[[0, 5], [1, -1]] = [7, 8]
    np.add.at(a, [2, 2], 1)


def swap_rows(a):
    a[0], a[1] = a[1].copy(), a[0].copy()
    a[2], a[3] = a[3], a[2]


def fill_new_arrays(a):
    out, total = np.zeros(a.shape), np.empty(a.shape[1], a.dtype)
    out[1:] = a[:-1]
    out += a
    total.fill(2)
    for row in a:
        total += row
    return out, total, out[0]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "function",
    [
        shift,
        stencil,
        through_views,
        through_a_reshape,
        with_out,
        by_masks_and_indices,
        swap_rows,
        fill_new_arrays,
    ],
)
def test_writes(function, layout):
    agree(function, make=lambda: [LAYOUTS[layout]()])


def test_the_gaps_of_a_strided_argument_are_left_alone():
    whole = np.ones((4, 6))
    fw.jit(lambda a: a.__imul__(3), strict=True)(whole[:, ::2])
    assert_same(whole, np.tile([3.0, 1.0], (4, 3)))


@pytest.mark.parametrize(
    "pair",
    [
        lambda x: (x, x),
        lambda x: (x, x[:]),
        lambda x: (x, x.T),
        lambda x: (x[1:], x[:-1]),
        lambda x: (x[:, ::2], x[:, 1::2]),
        lambda x: (x[:, ::2], x[::-1, ::2]),
    ],
)
def test_overlap_after_a_call_without_it(pair):
    def mix(a, b):
        old = b + 0
        a += b
        b *= 2
        return old, a - b, a is b

    compiled = fw.jit(mix, strict=True)
    compiled(pair(normal(6, 6))[0], pair(normal(6, 6))[1])
    ours, theirs = normal(6, 6), normal(6, 6)
    for _ in range(2):
        assert_same((compiled(*pair(ours)), ours), (mix(*pair(theirs)), theirs))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_read_only_argument_is_refused(layout):
    compiled, array = agree(shift, make=lambda: [LAYOUTS[layout]()]), LAYOUTS[layout]()
    array.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        compiled(array)
    assert_same(array, LAYOUTS[layout]())


@pytest.mark.parametrize("draws", [False, True])
def test_an_index_error_keeps_earlier_writes_and_makes_no_later_one(draws):
    jitter = np.random.default_rng(0).random if draws else float

    def update(a, picks):
        jitter()
        a += 1
        a[picks] = 0
        a *= 2

    compiled = fw.jit(update, strict=True)
    compiled(np.zeros(5), np.array([0, 1]))
    array = np.zeros(5)
    with pytest.raises(IndexError, match="index 5 is out of bounds"):
        compiled(array, np.array([0, 5]))
    assert_same(array, np.ones(5))


def test_an_index_error_can_be_caught_inside():
    def lookup(table, picks):
        try:
            return table[picks]
        except IndexError:
            return -table

    compiled = fw.jit(lookup)
    for picks in np.array([[0, 1], [0, 9], [2, 1]]):
        assert_same(compiled(normal(3), picks), lookup(normal(3), picks))


def test_writes_before_the_functions_own_error_are_kept():
    def fail(a):
        a += 1
        raise ValueError

    agree(fail, normal(3))


def test_results_are_fresh_each_time():
    compiled = agree(lambda a: (a + 0, a.copy(), np.zeros(3), np.tri(2)), normal(3))
    first = compiled(normal(3))
    for result in first:
        result[...] = 7
    assert_same(compiled(normal(3)), (normal(3), normal(3), np.zeros(3), np.tri(2)))
    assert all((result == 7).all() for result in first)


def test_scalars_and_arrays_without_dimensions():
    def mix(a, zero_d, scalar):
        total = kept = a.sum()
        total += 1
        zero_d += total
        return total, kept, zero_d, zero_d * 2, zero_d[()], zero_d[...], scalar * a, np.copy(total)

    agree(mix, np.float32([1, 2, 4]), np.array(2.0), np.float32(3))


def test_real_arrays_that_change_between_uses():
    def accumulate(a):
        weights, out = np.linspace(0, 1, 4), np.tri(4)
        first = a * weights
        weights[1] = 5
        out[2] = first
        out += a * weights
        return first, out

    agree(accumulate, normal(4, dtype=float), whole=False)


@pytest.mark.parametrize("view", [np.transpose, lambda a: a[::2, 1:], lambda a: a[::-1]])
def test_arguments_are_not_copied(view):
    array, compiled = view(normal(600, 600)), fw.jit(lambda a: (a * a).sum(0), strict=True)
    compiled(array)
    tracemalloc.start()
    result, peak = compiled(array), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < array.nbytes / 10
    assert_same(result, (array * array).sum(0))


def test_more_than_2_to_the_31_elements():
    huge = np.broadcast_to(integers(0, 2, 1 << 16, dtype=np.uint8), ((1 << 15) + 3, 1 << 16))
    total = fw.jit(lambda a: a.sum(), strict=True)(huge)
    assert total == int(huge[0].sum()) * len(huge)


@pytest.mark.parametrize(
    "array",
    [
        normal(6).astype(">f4"),
        np.zeros(6, "u1,f4")["f1"],
        normal(6).astype(complex),
        np.array([1, 2], object),
    ],
)
def test_arrays_that_no_kernel_reads(array):
    agree(lambda a, b: (a * 2 + 1, b + 1), make=lambda: (array, normal(3)), strict=False)
