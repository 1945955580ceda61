import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fusewright.frontends.torch import explain
from tests.frontends.torch.comparing import assert_alike, compiled


def network():
    layers = torch.nn.Conv2d(3, 8, 3, padding=1), torch.nn.BatchNorm2d(8), torch.nn.ReLU()
    return torch.nn.Sequential(*layers, torch.nn.Flatten(), torch.nn.Linear(288, 40)).eval()


def test_the_back_end_is_found_without_an_import():
    program = """
import torch
print(torch.compile(lambda x: x + 1, backend="fusewright")(torch.ones(())).item())
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "2.0\n", done.stderr


@torch.no_grad()
def test_weights_are_read_on_every_call():
    model, x = network(), torch.randn(9, 3, 6, 6)
    fast = compiled(model)
    for _ in range(2):
        assert_alike(model, x, fast=fast)
        for tensor in (model[0].weight, model[1].running_var, model[4].weight):
            tensor.data.mul_(1.5)


@torch.no_grad()
def test_frozen_models_of_one_class_keep_their_own_weights():
    x = torch.randn(9, 3, 6, 6)
    for _ in range(4):  # later ones may get the memory of those that were dropped
        models = network(), network()
        for model in models * 2:
            assert_alike(model, x, fast=compiled(model, freeze=True))
    last = weakref.ref(model[4].weight.untyped_storage())
    del model, models
    gc.collect()
    assert last() is None


@torch.no_grad()
def test_a_buffer_that_the_model_writes_is_not_frozen():
    model, x = network().train(), torch.randn(9, 3, 6, 6)
    twin = network().train()
    twin.load_state_dict(model.state_dict())
    fast = compiled(model, freeze=True)
    for _ in range(3):
        torch.testing.assert_close(fast(x), twin(x))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def sorts(x):
    return (x.exp().sort().values + 1).sum(0), torch.fft.rfft(x).abs() * 2


def test_what_we_lack_runs_in_pytorch_and_is_listed():
    x = torch.randn(4, 6)
    assert_alike(sorts, x, fast=compiled(sorts, strict=False))
    report = explain(sorts, x)
    assert [fallback.operator.split(".")[1] for fallback in report.fallbacks] == [
        "sort",
        "_fft_r2c",
        "abs",
    ]
    assert "in PyTorch: aten.sort.default at test_options.py" in str(report)
    assert len(report.graphs[0].regions) == 2


def test_strict_names_the_operator():
    with pytest.raises(Exception, match=r"aten\.sort\.default at test_options\.py:\d+ cannot be"):
        compiled(sorts)(torch.randn(4, 6))


@pytest.mark.parametrize(
    ("options", "message"), [({"frozen": True}, "unknown option"), ({"freeze": 3}, "freeze")]
)
def test_bad_options(options, message):
    with pytest.raises(Exception, match=f"FusewrightError: .*{message}"):
        compiled(sorts, **options)(torch.randn(4, 6))


def test_a_model_is_one_native_call_each_way():
    report = explain(network().train(), torch.randn(9, 3, 6, 6))
    assert [(x.name, len(x.regions), x.fallbacks) for x in report.graphs] == [
        ("forward", 1, []),
        ("backward", 1, []),
    ]


def test_calls_from_several_threads_at_any_thread_count():
    model, batches = network().requires_grad_(False), torch.randn(8, 9, 3, 6, 6).unbind()
    fast, before = compiled(model, freeze=True), torch.get_num_threads()
    expected = [fast(x) for x in batches]
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            fast(batches[0])  # Dynamo compiles again for each count
            with ThreadPoolExecutor(4) as pool:
                assert all(map(torch.equal, pool.map(fast, batches * 10), expected * 10))
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_frozen_model_follows_writes_to_its_weights(mode):
    with mode():
        model, x = network(), torch.randn(9, 3, 6, 6)
        fast = compiled(model, freeze=True)
        fast(x)
        model.load_state_dict(network().state_dict())
        assert_alike(model, x, fast=fast)
        model[1].running_var[2:].mul_(3)
        assert_alike(model, x, fast=fast)


def test_a_frozen_model_follows_writes_that_pytorch_does_not_count():
    model, x = network(), torch.randn(9, 3, 6, 6)
    fast, adam = compiled(model, freeze=True), torch.optim.Adam(model.parameters(), 0.1, fused=True)
    model(x).sum().backward()
    with torch.no_grad():
        for write in (x.sum, adam.step, lambda: model.train()(x), model[0].weight.data.neg_):
            write()
            assert_alike(model.eval(), x, fast=fast, tolerance=1e-4)


def test_a_report_lists_graph_breaks_and_says_why_nothing_was_compiled():
    def branches(x):
        return x + 1 if x.sum() > 0 else x * 2

    x = torch.randn(4, 6)
    assert [x.reason for x in explain(branches, x).fallbacks] == ["Data-dependent branching"]
    report = explain(torch.nn.LSTM(6, 3), x)
    assert "Nothing was compiled" in report and "LSTM" in report
    assert "found no operator on tensors" in explain(lambda x: x, x)
