import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fusewright.runtime import results
from fusewright.runtime.kernel import Kernel
from fusewright.runtime.native.shared import runtime
from tests.runtime import handmade
from tests.support.systems import on_linux


@pytest.mark.parametrize("size", [1, 64, 65, 1025, 70_000, 3 << 20])
def test_results_are_aligned_and_reused_only_after_their_last_view(size):
    kernel = handmade.untouched(size)
    (first,) = kernel()
    address, view = first.ctypes.data, first[size // 2 :]
    del first
    (second,) = kernel()
    assert address % 64 == second.ctypes.data % 64 == 0
    assert abs(second.ctypes.data - address) >= size
    del view
    assert kernel()[0].ctypes.data == address


def test_results_of_many_sizes_keep_their_values():
    kernel, rng, held = handmade.differences(), np.random.default_rng(0), {}
    for size in np.exp(rng.uniform(0, 12, 2000)).astype(int):
        x, place = rng.random(size, np.float32), rng.integers(40)
        if place in held:
            assert np.array_equal(*held[place])
        held[place] = kernel(x)[0], np.diff(x)


def test_a_result_can_be_resized():
    (result,) = handmade.untouched(100)()
    result[:] = np.arange(100)
    result.resize(100_000, refcheck=False)
    assert np.array_equal(result[:100], np.arange(100)) and not result[100:].any()
    result.resize(10, refcheck=False)
    assert np.array_equal(result, np.arange(10))


def test_idle_memory_stays_under_the_cap(monkeypatch):
    monkeypatch.setattr(runtime().heap, "cap", 10 << 20)
    results.release_memory()
    for size in (1 << 20, 3 << 20, 11 << 20):
        kernel = handmade.untouched(size)
        held = [kernel() for _ in range(12)]
        while held:
            held.pop()
            assert 0 < results.idle_bytes() <= 10 << 20
    results.release_memory()
    assert results.idle_bytes() == 0


def test_tracemalloc_sees_results():
    kernel = handmade.untouched(1 << 22)
    tracemalloc.start()
    try:
        kernel()
        now, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert now < 1 << 20 and peak >= 1 << 22


@pytest.mark.parametrize(("size", "scratch"), [(1 << 47, 0), (1 << 60, 0), (8, 1 << 47)])
def test_too_much_is_a_memory_error(size, scratch):
    with pytest.raises(MemoryError):
        handmade.untouched(size, scratch)()


def test_concurrent_calls_have_scratch_of_their_own():
    kernel = handmade.differences(work=10**9)

    def is_right(seed):
        x = np.random.default_rng(seed).random(50_000, np.float32)
        return all(np.array_equal(kernel(x)[0], np.diff(x)) for _ in range(50))

    with ThreadPoolExecutor(8) as executor:
        assert all(executor.map(is_right, range(8)))


@on_linux
def test_memory_is_flat_over_calls():
    kernel, x = handmade.differences(), np.ones(9, np.float32)
    kernel(x)
    before = handmade.resident_bytes()
    for _ in range(1_000_000):
        kernel(x)
    assert handmade.resident_bytes() - before < 1 << 20


@on_linux
def test_memory_is_flat_over_dropped_kernels():
    binary = handmade.differences().binary
    before = handmade.resident_bytes()
    for _ in range(10_000):
        Kernel(binary)
    assert handmade.resident_bytes() - before < 1 << 20
