"""What can be checked of CUDA tensors without a GPU."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from fusewright.compiler import compilation_of
from fusewright.frontends.torch import driver, launch
from fusewright.frontends.torch.partition import partition
from fusewright.frontends.torch.region import Fragment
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
