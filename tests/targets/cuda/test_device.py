"""What only a real GPU can show."""

import numpy as np
import pytest

import fusewright as fw
from tests.support.describing import Writer
from tests.support.gpus import has_gpu

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not has_gpu(), reason="needs a GPU")]


@pytest.fixture
def column_sums():
    """Two launches, with a workspace between them."""
    d = Writer(process="cuda")
    return fw.build(d.finish(d.op("ReduceSum", d.input([8192, 64]), shape=[64], axis=[0])))


def test_a_kernel_waits_for_the_work_on_its_stream(column_sums):
    torch = pytest.importorskip("torch")
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.zeros(8192, 64, device="cuda")
        column_sums(x)
        torch.cuda._sleep(100_000_000)
        assert column_sums(x.add_(1))[0].tolist() == [8192] * 64


def test_a_kernel_can_be_captured_and_replayed(column_sums):
    torch = pytest.importorskip("torch")
    x, graph = torch.zeros(8192, 64, device="cuda"), torch.cuda.CUDAGraph()
    column_sums(x)
    with torch.cuda.graph(graph):
        (sums,) = column_sums(x)
    for value in (1, 2):
        x.fill_(value)
        graph.replay()
        assert sums.tolist() == [8192 * value] * 64


def test_a_compiled_pytorch_function():
    torch = pytest.importorskip("torch")

    def function(x, weights, index):
        return (x[1:].softmax(-1) @ weights).tanh()[index].sum(0)

    fast = torch.compile(function, backend="fusewright", dynamic=True, options={"strict": True})
    for rows in (40, 301):
        x, weights = torch.randn(rows, 67, device="cuda"), torch.randn(67, 33, device="cuda")
        index = torch.randint(rows - 1, (20,), device="cuda")
        torch.testing.assert_close(fast(x, weights, index), function(x, weights, index))


def test_cupy_arrays(column_sums):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream():
        (sums,) = column_sums(cupy.ones((8192, 64), np.float32))
        assert sums.get().tolist() == [8192] * 64
