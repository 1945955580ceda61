"""What can be checked of CUDA tensors without a GPU."""

import torch
from pytorch.comparing import assert_alike, compiled
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from fusewright.compiler import compilation_of, compile_graph
from fusewright.frontends.torch import backend, launch
from fusewright.frontends.torch.partition import partition
from fusewright.frontends.torch.region import Fragment
from fusewright.options import Options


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


def test_the_device_launch_on_the_simulator(monkeypatch):
    def load(fragment, options, frozen):
        kernel = compile_graph(*launch.described(fragment), options, "cuda-sim")

        def on_tensors(*inputs, out):
            kernel(*(x.numpy() for x in inputs), out=[x.numpy() for x in out])

        return launch.on_device(fragment, on_tensors)

    def function(x, y):
        y.add_(x.sum(1))
        return x.exp(), (x[1:] * 2).softmax(-1)

    monkeypatch.setattr(backend, "load", load)
    fast = compiled(function, dynamic=True)
    for rows in (5, 40):
        assert_alike(function, torch.randn(9, rows).t(), torch.randn(2, rows)[1], fast=fast)
