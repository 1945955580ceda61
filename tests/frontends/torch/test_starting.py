"""Identical layers are compiled once, and what was compiled is found again without tracing."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusewright as fw
from fusewright.frontends.torch import launch, tracing
from fusewright.runtime import cache
from tests.frontends.torch.comparing import assert_alike, assert_same_gradients, compiled


class Layer(nn.Module):
    def __init__(self, shift=0.5):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 12), nn.Linear(12, 8)
        self.shift = shift

    def forward(self, x):
        return x + self.down(F.silu(self.up(self.norm(x))) * 2 - self.shift).tanh()


class Decoder(nn.Module):
    """Each layer has a cache of its own, which it either extends or writes in place."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(5))

    def forward(self, x, caches, place=None):
        scale, extended = x.cos(), []
        for layer, known in zip(self.layers, caches, strict=True):
            if place is None:
                extended.append(known := torch.cat([known, x]))
            else:
                known.index_copy_(0, place, x)
            x = layer(x) * scale + known[len(known) // 2 :].mean(0)
        return x.sum(-1), extended


@pytest.fixture
def traces(monkeypatch, tmp_path):
    """Lists what is traced, starting from an empty cache."""
    monkeypatch.setenv("FUSEWRIGHT_CACHE_DIR", str(tmp_path))
    traced, trace = [], tracing.Tracer.trace
    monkeypatch.setattr(tracing.Tracer, "trace", lambda self: traced.append(self) or trace(self))
    return traced


def restart(traces):
    torch.compiler.reset()
    cache._recent.clear()
    traces.clear()


@torch.no_grad()
@pytest.mark.parametrize("freeze", [False, True])
def test_layers_are_compiled_once_and_run_in_one_call(traces, monkeypatch, freeze):
    calls, call = [], launch.Launches.__call__
    monkeypatch.setattr(launch.Launches, "__call__", lambda *x: calls.append(1) or call(*x))
    model = Decoder()
    for most in (4, 0):  # the start, the first layer, the others, and the end
        fast = compiled(model, freeze=freeze)
        for length in (3, 4, 9, 2):
            calls.clear()
            traces.clear()
            caches = [torch.randn(length, 8) for _ in range(5)]
            assert_alike(model, torch.randn(1, 8), caches, fast=fast, tolerance=1e-5)
            assert len(calls) == 1 and len(traces) <= most
        restart(traces)


@torch.no_grad()
def test_layers_that_write_their_caches(traces):
    model, stack, place = Decoder(), torch.randn(5, 6, 8), torch.tensor([2])
    fast = compiled(model)
    for caches in (stack.unbind(), [stack[0][:] for _ in range(5)]):
        assert_alike(model, torch.randn(1, 8), caches, place, fast=fast, tolerance=1e-5)
    assert len(traces) == 4


def test_layers_train_and_restart_without_tracing(traces):
    model, x = nn.Sequential(*(Layer() for _ in range(4))), torch.randn(3, 8, requires_grad=True)
    assert_same_gradients(model, x)
    assert len(traces) <= 2  # The first layer takes an input of another kind.
    restart(traces)
    assert_same_gradients(model, x)
    assert not traces
    assert "layer 1 of 4" in fw.explain(model, x)


def test_a_backward_pass_that_was_not_needed_before_the_restart(traces):
    model, x = Layer(), torch.randn(3, 8)
    compiled(model)(x)
    restart(traces)
    assert_same_gradients(model, x)
    assert len(traces) == 1


@torch.no_grad()
def test_layers_that_only_look_alike():
    model = nn.Sequential(*(Layer() for _ in range(5)))
    model[2].norm.eps, model[3].up.weight.data = 1.0, torch.randn(8, 12).t()
    assert_alike(model, torch.randn(3, 8), tolerance=1e-5)


def test_guards_that_tracing_added_come_back_from_the_cache(traces):
    def function(x):
        return x[:5].sum(0), x.reshape(-1)[3:]

    for _ in range(2):
        fast = compiled(function, dynamic=True)
        for rows in (9, 3):
            assert_alike(function, torch.randn(rows, 2), fast=fast)
        restart(traces)


def test_the_key_covers_the_state_of_the_thread(traces):
    def function(x):
        return x @ x + torch.ones(1)

    x = torch.randn(4, 4)
    assert_alike(function, x)
    with torch.autocast("cpu"):
        assert_alike(function, x, tolerance=1e-2)
    torch.set_default_dtype(torch.float64)
    try:
        assert_alike(function, x, tolerance=1e-5)
    finally:
        torch.set_default_dtype(torch.float32)


def test_an_operator_of_the_users_own_is_traced_each_time(traces):
    x = torch.randn(3, requires_grad=True)
    for slope in (2, 3):
        scale = torch.library.custom_op(
            "fusewright_tests::scale", torch.clone, mutates_args=(), schema="(Tensor x) -> Tensor"
        )
        scale.register_fake(torch.empty_like)
        scale.register_autograd(lambda ctx, gradient, slope=slope: gradient * slope)
        y = compiled(lambda x, scale=scale: scale(x).sum(), strict=False)(x)
        assert torch.autograd.grad(y, x)[0].tolist() == [slope] * 3
        restart(traces)


@pytest.mark.parametrize("patch", [torch.tanh, lambda x: x * 3, functools.partial(torch.exp)])
def test_a_function_that_pytorch_calls_is_replaced(traces, monkeypatch, patch):
    x = torch.randn(5)
    assert_alike(lambda x: F.relu(x), x)
    restart(traces)
    monkeypatch.setattr(torch, "relu", patch)
    assert_alike(lambda x: F.relu(x), x)


def saved_function(x, weights):
    return (x @ weights).sin().sort().values * torch.tensor([1.0, 2.0])


def test_aot_compile(traces, tmp_path):
    x, weights = torch.randn(3, 4), torch.randn(4, 2, requires_grad=True)
    fast = compiled(saved_function, strict=False)
    fast.aot_compile(((x, weights), {})).save_compiled_function(tmp_path / "saved")
    restart(traces)
    with open(tmp_path / "saved", "rb") as file:
        loaded = torch.compiler.load_compiled_function(file)
    results = [f(x, weights) for f in (loaded, saved_function)]
    torch.testing.assert_close(*([y, torch.autograd.grad(y.sum(), weights)] for y in results))
    assert not traces


@torch.no_grad()
def test_precompile(traces, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "precompiled"))
    x, weights = torch.randn(3, 4), torch.randn(4, 2)
    with torch._dynamo.config.patch(caching_precompile=True):
        compiled(saved_function, strict=False)(x, weights)
        torch._dynamo.precompile_context.PrecompileContext.save_to_dynamo_cache()
        restart(traces)
        fast = compiled(saved_function, strict=False)
        with torch.compiler.set_stance("fail_on_recompile"):
            torch.testing.assert_close(fast(x, weights), saved_function(x, weights))
