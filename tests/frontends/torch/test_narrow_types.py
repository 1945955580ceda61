"""Quantised and bfloat16 operators and models compile whole, and agree with eager PyTorch."""

from dataclasses import replace

import pytest
import torch
import torch.ao.quantization.fx._decomposed  # defines the operators

from fusewright.frontends.torch import layers
from fusewright.frontends.torch.backend import compile_fx
from fusewright.frontends.torch.pieces import Piece
from fusewright.runtime.system import host_processor
from tests.frontends.torch.comparing import assert_alike, compiled

PT2E = torch.ops.quantized_decomposed
INT8, UINT8 = (-128, 127, torch.int8), (0, 255, torch.uint8)


def integers(*shape, dtype=torch.int8):
    return torch.randint(-128, 128, shape).to(dtype)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
def test_integer_product(dtype):
    assert_alike(
        lambda a, b: torch._int_mm(a, b.T), integers(33, 72, dtype=dtype), integers(40, 72)
    )


def test_product_with_integer_weights():
    arguments = torch.randn(3, 64), integers(40, 64), torch.rand(40) / 100
    assert_alike(lambda *x: torch._weight_int8pack_mm(*x), *arguments, tolerance=1e-4)


def test_each_operator_gives_the_same_bits():
    def function(x, scales, zero_points, grouped):
        chosen = PT2E.choose_qparams.tensor(x, 0, 255, 1e-7, torch.uint8)
        tokens = PT2E.choose_qparams_per_token_asymmetric(x, torch.int8)
        whole = PT2E.quantize_per_tensor(x, 0.013, -3, *INT8)
        dynamic = PT2E.quantize_per_tensor.tensor(x, *chosen, *UINT8)
        channels = PT2E.quantize_per_channel(x, scales, zero_points, 1, *INT8)
        by_token = PT2E.quantize_per_token(x, *tokens, *INT8)
        return (
            *(chosen, tokens, whole, dynamic, channels, by_token),
            PT2E.choose_qparams_symmetric.tensor(x, -127, 127, 1e-7, torch.int8),
            PT2E.dequantize_per_tensor(whole, 0.013, -3, *INT8),
            PT2E.dequantize_per_tensor.tensor(dynamic, *chosen, *UINT8),
            PT2E.dequantize_per_channel(channels, scales, zero_points, 1, *INT8),
            PT2E.dequantize_per_channel(channels, scales.double(), None, 1, *INT8),
            PT2E.dequantize_per_token(by_token, *tokens, *INT8, torch.float32),
            PT2E.dequantize_per_channel_group(whole, grouped, grouped, *INT8, 16, torch.float32),
        )

    scales, zero_points = torch.rand(64) / 50 + 0.001, torch.randint(-9, 9, (64,))
    arguments = torch.randn(50, 64), scales, zero_points, torch.rand(50, 4)
    torch.testing.assert_close(compiled(function)(*arguments), function(*arguments), rtol=0, atol=0)


def test_a_quantised_convolution():
    def function(x, weights, scales, zero_points):
        image = PT2E.dequantize_per_tensor(x, 0.02, 117, *UINT8)
        real = PT2E.dequantize_per_channel(weights, scales, zero_points, 0, *INT8)
        return torch.conv2d(image, real, padding=1).relu()

    parameters = torch.rand(32) / 100, torch.zeros(32, dtype=torch.int64)
    x, weights = integers(2, 16, 9, 9, dtype=torch.uint8), integers(32, 16, 3, 3)
    assert_alike(function, x, weights, *parameters, tolerance=1e-4)


@pytest.mark.parametrize("name", ["Int8WeightOnly", "Int8DynamicActivationInt8Weight"])
def test_torchao_models(name):
    quantization = pytest.importorskip("torchao.quantization")
    model = torch.nn.Sequential(torch.nn.Linear(64, 96), torch.nn.ReLU())
    quantization.quantize_(model, getattr(quantization, f"{name}Config")())
    fast = compiled(model, dynamic=True)
    with torch.no_grad():
        for rows in (2, 40):
            x = torch.randn(rows, 64)
            torch.testing.assert_close(fast(x), model(x), rtol=1e-5, atol=1e-5)


def test_bfloat16_attention_is_as_accurate_as_eager():
    def results(attend, dtype):
        leaves = [x.to(dtype).requires_grad_() for x in inputs]
        mixed = attend(*leaves)
        return [mixed, *torch.autograd.grad(mixed, leaves, gradient.to(dtype))]

    def attend(*x):
        return torch.nn.functional.scaled_dot_product_attention(*x, is_causal=True)

    *inputs, gradient = torch.randn(4, 2, 3, 77, 64).bfloat16()
    exact, eager = results(attend, torch.float64), results(attend, torch.bfloat16)
    for ours, theirs, true in zip(
        results(compiled(attend), torch.bfloat16), eager, exact, strict=True
    ):
        assert (ours - true).norm() <= 1.1 * (theirs - true).norm()


@pytest.mark.parametrize(
    ("cache", "is_quantised", "expected"),
    [(300_000, False, True), (600_000, False, False), (300_000, True, False)],
)
@torch.no_grad()
def test_a_model_streams_the_weights_that_it_reads_whole(
    cache, is_quantised, expected, monkeypatch
):
    model = torch.nn.Sequential(torch.nn.Embedding(4096, 512), torch.nn.Linear(512, 512))
    if is_quantised:
        ao = pytest.importorskip("torchao.quantization")
        ao.quantize_(model, ao.Int8WeightOnlyConfig())
    processor = replace(host_processor(), l3=cache // torch.get_num_threads())
    monkeypatch.setattr(layers, "host_processor", lambda: processor)
    found = []

    def backend(module, examples):
        found.append(layers.outgrows_caches(Piece.whole(module, examples)))
        return compile_fx(module, examples)

    assert_alike(model, torch.tensor([7]), fast=torch.compile(model, backend=backend))
    assert found == [expected]
