import copy
import dataclasses
import gc
import itertools
import pickle
import sys
import threading
import time
import weakref

import ml_dtypes
import numpy as np
import pytest

from fusewright.errors import ArgumentError, UnsupportedError
from fusewright.llvm.processor import PROCESSORS
from fusewright.runtime import kernel as kernel_module
from fusewright.runtime import threads
from fusewright.runtime.kernel import Kernel
from tests.runtime import handmade

same = np.testing.assert_array_equal


@pytest.fixture(scope="module", params=[4, handmade.N], ids=["static", "symbolic"])
def add(request):
    return handmade.mirror_add(request.param)


@pytest.fixture
def x():
    return np.arange(12, dtype=np.float32).reshape(4, 3) ** 2


def expected(x, y):
    return x + y[::-1, ::-1]


def misaligned(array):
    moved = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


LAYOUTS = {
    "fortran": np.asfortranarray,
    "reversed": lambda a: a[::-1].copy()[::-1],
    "strided": lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
    "misaligned": misaligned,
    "swapped": lambda a: a.astype(a.dtype.newbyteorder()),
    "subclass": lambda a: a.copy().view(type("Subclass", (np.ndarray,), {})),
    "unpickled": lambda a: pickle.loads(pickle.dumps(a)),
}


def test_results_are_new_ordinary_arrays(add, x):
    (z,) = add(x, x + 1)
    same(z, expected(x, x + 1))
    assert type(z) is np.ndarray and z.base is None
    assert z.flags.owndata and z.flags.writeable and z.flags.c_contiguous


@pytest.mark.parametrize("wrap", [lambda z: (z,), lambda z: [z], lambda z: z])
def test_out_is_filled_and_returned_in_a_tuple(add, x, wrap):
    z = np.zeros_like(x)
    for call in (lambda: add(x, x, out=wrap(z)), lambda: add.attempt_into(wrap(z), x, x)):
        z[...] = 0
        results = call()
        assert type(results) is tuple and results[0] is z
        same(z, expected(x, x))


def test_none_asks_for_a_new_array(add, x):
    for out in (None, (None,)):
        same(add(x, x, out=out)[0], expected(x, x))
    same(add(x, x, **{})[0], expected(x, x))


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_layout_gives_the_same_values(add, x, layout):
    z = layout(np.zeros_like(x))
    assert add(layout(x), layout(x + 1), out=(z,))[0] is z
    same(z, expected(x, x + 1))
    total = layout(x.ravel()[:6].copy())
    assert handmade.accumulate()(total, np.ones(6, np.float32))[0] is total
    same(total, x.ravel()[:6] + 1)


def test_broadcast_and_read_only_inputs(add, x):
    y = np.broadcast_to(x[0], x.shape)
    x.flags.writeable = False
    same(add(x, y)[0], expected(x, y))
    assert add.attempt(x, x) is not None


def test_out_may_overlap_inputs_anywhere(add):
    for first, second, third in itertools.product(range(0, 25, 4), repeat=3):
        memory = np.arange(36, dtype=np.float32) ** 2
        x, y, z = (memory[k : k + 12].reshape(4, 3) for k in (first, second, third))
        want = memory.copy()
        want[third : third + 12] = expected(x, y).ravel()
        add(x, y, out=(z,))
        same(memory, want)


@pytest.mark.parametrize("count", [1, 2, 5, 6, 40, 300])
def test_the_native_entry_declines_exactly_the_overlaps(count):
    kernel, rng = handmade.copies(count), np.random.default_rng(count)
    for _ in range(60):
        memory = rng.random(4 * count + 1, np.float32)
        starts = rng.permutation(2 * count) * 2
        starts[rng.integers(2 * count)] += rng.integers(2)
        starts[rng.integers(count)] = starts[rng.integers(count)]
        arrays = [memory[start : start + 2] for start in starts]
        near = abs(starts[count:, None] - starts) < 2
        overlaps = near.sum() > count
        want = memory.copy()
        for start, source in zip(starts[count:], arrays, strict=False):
            want[start : start + 2] = source
        assert (kernel.attempt_into(arrays[count:], *arrays[:count]) is None) == overlaps
        if overlaps:
            kernel(*arrays[:count], out=arrays[count:])
        same(memory, want)


def test_out_is_written_in_order_whatever_its_layout():
    kernel, memory = handmade.copies(2), np.zeros(4, np.float32)
    kernel(np.float32([1, 2]), np.float32([3, 4]), out=(memory[::2], memory[:2]))
    same(memory, [3, 4, 2, 0])


def test_each_call_has_its_own_arrays_whichever_came_before():
    kernel, rng = handmade.mirror_add(handmade.N, work=10**9), np.random.default_rng(0)
    arrays = rng.random((3, 4, 3), np.float32)
    for first, second, rows in rng.integers([0, 0, 3], [3, 3, 5], (300, 3)):
        x, y = arrays[first, :rows], arrays[second, :rows]
        same(kernel(x, y)[0], expected(x, y))


def test_an_echo_is_the_input_and_its_slot_is_never_written():
    kernel = handmade.accumulate()
    for step in (np.ones(6, np.float32), np.ones(12, np.float32)[::2]):
        total, slot, old = np.zeros((3, 6), np.float32)
        for out in (None, (slot, old), (total, old), (None, old), ("ignored", None)):
            before = total.copy()
            results = kernel(total, step, out=out)
            assert results[0] is total and not slot.any()
            same(results[1], before)
            same(total, before + 1)


def test_a_written_input_may_overlap_another():
    total = np.arange(6, dtype=np.float32)
    assert handmade.accumulate()(total, total)[0] is total
    same(total, np.full(6, 5))


@pytest.mark.parametrize("dtype", [bool, np.int8, np.int64, ml_dtypes.bfloat16, float, complex])
def test_scalars_stand_for_arrays_of_no_axes(dtype):
    kernel, scalar = handmade.copies(1, dtype, ()), np.dtype(dtype).type(3)
    same(kernel.attempt(scalar)[0], scalar)
    same(kernel(True if dtype is bool else 3)[0], scalar)
    assert (kernel.attempt(3.0) is not None) == (dtype is float)


@pytest.mark.parametrize("number", [1.5, 1000])
def test_a_number_that_the_type_cannot_hold_is_refused(number):
    with pytest.raises(ArgumentError, match="int8"):
        handmade.copies(1, np.int8, ())(number)


def test_empty_arrays():
    empty = np.zeros((0, 3), np.float32)
    kernel = handmade.copies(1, shape=(0, 3))
    assert kernel(empty)[0].shape == (0, 3)
    assert kernel.attempt_into((empty,), empty)[0] is empty


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda k, x: k(x), "takes 2 inputs, not 1"),
        (lambda k, x: k(x, x, x), "takes 2 inputs, not 3"),
        (lambda k, x: k(x, x.astype(float)), r"input 1 \('y'\).* float32, not float64"),
        (lambda k, x: k(x.view(np.int32), x), r"input 0 \('x'\).* float32, not int32"),
        (lambda k, x: k(None, x), "input 0.*not NoneType"),
        (lambda k, x: k(x, [[1], []]), "input 1.*not an array"),
        (lambda k, x: k(x, np.ma.array(x)), "masked"),
        (lambda k, x: k(x[0, 0], x), r"input 0.*shape.*not \(\)"),
        (lambda k, x: k(x, x[:3]), r"input 1.*shape \(4, 3\).*not \(3, 3\)"),
        (lambda k, x: k(x, x, out=()), "must hold 1 arrays, not 0"),
        (lambda k, x: k(x, x, out=1), "tuple of arrays, not int"),
        (lambda k, x: k(x, x, out=[[0]]), r"out\[0\] \('z'\) is written.*not list"),
        (lambda k, x: k(x, x, out=[x.T.copy()]), r"out\[0\].*shape"),
        (lambda k, x: k(x, x, out=[read_only(x.copy())]), r"out\[0\].*read-only"),
    ],
)
def test_bad_arguments_are_named(add, x, call, message):
    with pytest.raises(ArgumentError, match="kernel 'mirror_add': .*" + message):
        call(add, x)


def test_a_read_only_input_is_not_written():
    with pytest.raises(ArgumentError, match=r"input 0 \('total'\).*read-only"):
        handmade.accumulate()(read_only(np.zeros(6, np.float32)), np.ones(6, np.float32))


def test_keywords(add, x):
    z = np.zeros_like(x)
    assert add(x, x, **{"".join(["o", "ut"]): (z,)})[0] is z
    for keywords in ({"into": (z,)}, {"out": (z,), "also": 1}):
        with pytest.raises(TypeError, match="unexpected keyword"):
            add(x, x, **keywords)


def test_attempt_declines_without_raising(add, x):
    for inputs in ((), (x,), (x, x.T), (x, x[:2]), (x, x.astype(float)), (1, x), (x[0, 0], x)):
        assert add.attempt(*inputs) is None
    assert add.attempt_into() is None


def test_symbolic_sizes_requirements_and_failures():
    kernel = handmade.differences()
    for size in (1, 2, 77, 2**20):
        x = np.arange(size, dtype=np.float32) % 13
        same(kernel.attempt(x)[0], np.diff(x))
    with pytest.raises(ArgumentError, match=r"axis 0 of input 0 .* size 1 or more, not 0"):
        kernel(np.zeros(0, np.float32))
    with pytest.raises(ArgumentError, match="x is too long"):
        kernel(np.zeros(2**20 + 1, np.float32))
    for call in (kernel, kernel.attempt, lambda x: kernel(x[::2])):
        with pytest.raises(IndexError, match="starts with NaN"):
            call(np.full(4, np.nan, np.float32))


def test_raw_addresses():
    kernel, launch = handmade.differences(), threads.pool_launcher()
    x, d = np.float32([1, 4, 9]), np.zeros(2, np.float32)
    addresses = x.ctypes.data, d.ctypes.data
    for refused in ((), (0,), (2**21,), (3, 3)):
        assert kernel.run_addresses(launch, *addresses, *refused) is False
    assert not d.any()
    assert kernel.run_addresses(launch, *addresses, 3) is True
    same(d, [3, 5])
    with pytest.raises(TypeError):
        kernel.run_addresses(launch, *addresses, "3")
    x[0] = np.nan
    with pytest.raises(IndexError):
        kernel.run_addresses(launch, *addresses, 3)


def test_no_route_leaks_a_reference(add, x):
    failing, bad = handmade.differences(), np.full(3, np.nan, np.float32)
    z, short = np.zeros_like(x), np.zeros(2, np.float32)
    out, watched = (z,), (add, failing, x, z, short, x.dtype)

    def every_route():
        add(x, x), add(x, x, out=out), add(x, x, out=[z]), add(x, z, out=z), add.attempt(x)
        for given in (None, [short]):
            try:
                failing(bad, out=given)
            except IndexError:
                continue
        return [sys.getrefcount(value) for value in (out, *watched)], sys.getrefcount(None)

    gc.collect()  # earlier tests' garbage holds references to None
    counts, nones = every_route()
    for _ in range(500):
        later, later_nones = every_route()
    assert later == counts and abs(later_nones - nones) < 100


def test_a_long_kernel_lets_other_threads_run():
    kernel, table = handmade.census(), np.zeros((1, 4), np.int64)
    caller = threading.Thread(target=kernel, args=(*np.int64([1, 300_000, 0]), table))
    caller.start()
    time.sleep(0.001)
    assert not table.any()
    caller.join()
    assert table.any()


def test_kernels_pickle_and_copy(add, x, monkeypatch):
    saved = pickle.dumps(add)
    for twin in (pickle.loads(saved), copy.deepcopy(add)):
        assert isinstance(twin, Kernel) and "mirror_add" in repr(twin)
        same(twin(x, x)[0], expected(x, x))
    monkeypatch.setattr(kernel_module, "COMPILER_VERSION", "later")
    with pytest.raises(UnsupportedError, match="another version"):
        pickle.loads(saved)


def test_code_for_another_processor_is_refused(add):
    host = add.binary.processor
    richer = dataclasses.replace(host, features=host.features | {"future"})
    foreign = PROCESSORS["avx2" if "neon" in host.features else "neon"]
    for processor in (richer, foreign):
        with pytest.raises(UnsupportedError, match="another processor"):
            Kernel(dataclasses.replace(add.binary, processor=processor))


def test_a_dropped_kernel_is_freed_at_once(add):
    library = weakref.ref(Kernel(add.binary).library)
    assert library() is None
