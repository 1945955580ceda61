"""The simulator must notice broken kernels, or its passing the others means little."""

import numpy as np
import pytest

from fusewright.graph.dtypes import DType
from fusewright.graph.nodes import parameter
from fusewright.graph.reductions import reduce
from fusewright.graph.signature import Port, Signature
from fusewright.graph.views import transpose
from fusewright.llvm.builder import F32, I32, VOID, Module
from fusewright.operators.products import matmul
from fusewright.runtime.system import host_processor
from fusewright.targets.cuda.codegen import device
from fusewright.targets.cuda.codegen.abi import Launch, Launches
from fusewright.targets.cuda.codegen.simulated import translate
from fusewright.targets.cuda.runtime.simulator import DeviceFault, SimulatedKernel
from tests.support.gpus import check, compilation, graph_of, runnable

X = parameter([4, 4096], DType.float32)
SQUARE = parameter([64, 64], DType.float32)
CENTRED = X - reduce("max", X, [1], keepdims=True)


@pytest.mark.parametrize(
    ("result", "options", "barriers"),
    [
        (CENTRED * reduce("add", CENTRED, [1], keepdims=True), {}, 2),
        (CENTRED, {"bind_block": "1"}, 2),
        (transpose(SQUARE, [1, 0]), {}, 1),
        (matmul(SQUARE, SQUARE), {}, 2),
    ],
)
def test_every_barrier_is_needed(monkeypatch, result, options, barriers):
    graph, place = graph_of(result), device.barrier
    assert (
        str(check(graph, "cuda-sim", **options).module[0]).count("call void @llvm.nvvm.bar")
        == barriers
    )
    for removed in range(barriers):
        numbers = iter(range(-removed, barriers))
        monkeypatch.setattr(device, "barrier", lambda fn, k=numbers: next(k) and place(fn))
        with pytest.raises(AssertionError, match="elements are wrong"):
            check(graph, "cuda-sim", **options)


def run(body):
    """One block of 64 threads, on an array of 64 floats."""
    module = Module(frozenset({"nvptx"}))
    fn = module.function("test", VOID, [device.GLOBAL], "ptx_kernel")
    body(fn.parameters[0], device.linear_number(fn, device.THREAD, (64, 1, 1)))
    launches = Launches((Launch("test", (1, 1, 1), (64, 1, 1), (0,)),), (), 0)
    signature = Signature("test", (Port("x", np.dtype("f4"), (64,)),), (), written=(0,))
    array = np.arange(64, dtype=np.float32)
    SimulatedKernel(translate(module, host_processor()), launches, signature)(array)
    return array


def barrier_in_half(_, thread):
    with thread.fn.when(thread < 32):
        device.barrier(thread.fn)


def shuffle_in_half(_, thread):
    with thread.fn.when(thread < 16):
        device.shuffle(thread, 1, 32)


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        (lambda x, t: device.load(x.offset(F32, t + 1), F32, is_constant=True), "out of bounds"),
        (lambda x, t: device.store(x.offset(I32, t - 1), t), "out of bounds"),
        (lambda x, t: device.store(x.offset(F32, t * 4), t.like(0).splat(4)), "out of bounds"),
        (lambda x, t: device.add_atomically(x.offset(I32, t + 1), t), "out of bounds"),
        (lambda x, t: device.load(x.offset(F32, 2), F32.times(4)), "misaligned"),
        (barrier_in_half, "divergent barrier"),
        (shuffle_in_half, "divergent warp"),
    ],
)
def test_faults_are_reported_and_the_next_launch_works(body, fault):
    with pytest.raises(DeviceFault, match=fault):
        run(body)

    def swap(x, thread):
        own = x.offset(F32, thread)
        device.store(own, device.shuffle(device.load(own, F32), 5, 32))

    np.testing.assert_array_equal(run(swap), np.arange(64) ^ 5)


def test_one_launch_runs_its_phases_in_order():
    graph = graph_of(reduce("add", parameter([100_000], DType.float32), [0]))
    compiled = compilation(graph, "cuda-sim")
    kernel, ones = runnable(compiled, single_launch=True), np.ones(100_000, np.float32)
    assert [kernel(ones * k)[0] for k in (1, 2, 3)] == [1e5, 2e5, 3e5]
