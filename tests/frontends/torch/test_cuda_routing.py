"""What can be checked of CUDA tensors without a GPU."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from fusewright.compiler import compilation_of
from fusewright.frontends.torch import compile_fx, driver, launch
from fusewright.frontends.torch.partition import partition
from fusewright.frontends.torch.region import Fragment
from fusewright.frontends.torch.settings import Settings
from fusewright.targets.cuda.runtime import arrays, kernel
from fusewright.targets.cuda.runtime.arrays import TorchArrays
from fusewright.targets.cuda.runtime.simulator import SimulatedModule
from fusewright.targets.options import Options
from tests.frontends.torch.comparing import assert_alike, compiled


def test_products_go_to_the_library_and_the_rest_becomes_ptx():
    def function(x, weights, scale):
        return torch.softmax(torch.mm(torch.relu(x), weights) * scale, -1)

    with FakeTensorMode():
        arguments = torch.empty(8, 8, device="cuda"), torch.empty(8, 8, device="cuda")
        module = make_fx(function, tracing_mode="fake")(*arguments, torch.empty(()))
    parts = partition(module.graph)
    assert [(x.operator, x.is_chosen) for x in parts.fallbacks] == [("aten.mm.default", True)]
    fragments = [step for step in parts.steps if isinstance(step, Fragment)]
    assert [fragment.device.type for fragment in fragments] == ["cuda", "cuda"]
    for fragment in fragments:
        files = compilation_of("cuda")(*launch.described(fragment), Options()).export()
        assert b".entry" in files[".ptx"]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, index: x.scatter(1, index, 0.0),
        lambda x, _: torch.ops.aten._scaled_dot_product_flash_attention(x, x, x)[0],
        lambda x, _: torch.ops.aten._scaled_dot_product_cudnn_attention(x, x, x, None, False)[0],
    ],
)
def test_what_is_left_to_the_library_passes_strict(function):
    with FakeTensorMode():
        x, index = (
            torch.empty(2, 2, 8, 8, dtype=t, device="cuda") for t in (torch.half, torch.long)
        )
        module = make_fx(function, tracing_mode="fake")(x, index)
    assert [fallback.is_chosen for fallback in partition(module.graph).fallbacks] == [True]


class HostArrays(TorchArrays):
    def __init__(self, torch):
        super().__init__(torch)
        self.stream = lambda device: 0

    def maker(self, shape, dtype, device):
        return lambda: torch.empty(shape, dtype=getattr(torch, dtype.name))


@pytest.fixture
def simulated_device(monkeypatch):
    """CPU tensors take the route of CUDA ones, into the simulator."""

    def load_module(code, device):
        module = SimulatedModule(code)
        module.memory = [(0, 1 << 62)]  # so that alignment counts as on a device
        return module

    def load(fragment, options, frozen):
        compilation = compilation_of("cuda-sim")(*launch.described(fragment), options)
        counts = len(fragment.sources), len(fragment.results), fragment.symbols
        return launch.DeviceLaunch(kernel.CudaKernel(*compilation.artefact()), *counts, None)

    monkeypatch.setattr(kernel, "shared_module", load_module)
    monkeypatch.setattr(arrays, "TorchArrays", HostArrays)
    monkeypatch.setattr(driver, "load", load)
    monkeypatch.setattr("fusewright.frontends.torch.backend.surroundings", lambda *_: None)


def test_strided_and_misaligned_tensors(simulated_device):
    def function(x, y):
        y.add_(x.sum(1))
        return x.exp(), (x[1:] * 2).softmax(-1)

    fast = compiled(function, dynamic=True)
    for rows in (5, 41):
        assert_alike(function, torch.randn(9, rows).t(), torch.randn(2, rows)[1], fast=fast)


def test_sizes_whose_product_overflows(simulated_device):
    def function(*vectors):
        return [x + 1 for x in vectors]

    vectors = [torch.randn(8000 + k) for k in range(6)]
    assert_alike(function, *vectors, fast=compiled(function, dynamic=True))


@pytest.mark.parametrize("is_annotated", [False, True])
def test_a_graph_that_chooses_streams_runs_eagerly(is_annotated):
    def backend(module, examples):
        (node,) = module.graph.find_nodes(op="call_method", target="sin")
        if is_annotated:  # as Dynamo marks what runs under `torch.cuda.stream`
            node.meta["custom"] = {"stream": 1}
        else:
            with module.graph.inserting_before(node):
                module.graph.call_function(torch.ops.streams.wait_stream, (0, 1))
        return compile_fx(module, examples, options={"strict": True})

    with pytest.raises(Exception, match="it chooses CUDA streams"):
        torch.compile(lambda x: x.sin(), backend=backend)(torch.ones(3))


def test_nothing_waits_for_a_constant_probability_or_a_scalar_on_the_host():
    def function(x, scale):
        return torch.ops.aten.bernoulli.p(x, 0.25) * scale

    with FakeTensorMode():
        arguments = torch.empty(8, device="cuda"), torch.empty(())
        module = make_fx(function, tracing_mode="fake")(*arguments)
    parts = partition(module.graph)
    assert not parts.steps[0].failures
    written = driver.write_driver(
        module, parts, Settings(options=Options(compute_capability="8.0"))
    )
    assert driver.scalar_on in [node.target for node in written.nodes]
