"""Pieces are traced in one pass, unless they write or alias their arguments."""

import pytest
import torch
import torch.nn.functional as F

from fusewright.frontends.torch.tracing import Tracer
from tests.frontends.torch.comparing import assert_alike, compiled


def writes_its_own(x):
    y = (x @ x.t()).reshape(-1)
    y += torch.tensor(2.0)
    return F.relu_(y)[1:], x[x.argmax(0) % 2].contiguous().float(), len(x) * 2


def reads_an_older_view(x):
    y = x * 2
    row = y[0]
    return y.add_(1), row * 3


def writes_part_of_its_own(x):
    y = x * 2
    y[1:].neg_()
    return y


def widens_in_place(x):
    return x.half().add_(x)


def leaves_autocast_by_a_write(x):
    with torch.autocast("cpu"):
        x.add_(1)
        return x @ x.t()


def changes_what_it_saved(x):
    return x.exp().mul_(2)


def returns_two_views(x):
    y = x.sin()
    return y[0], y[1]


def stops_a_gradient(x):
    with torch.no_grad():
        scale = x.abs().max()
    return F.relu_(x @ x.t())[1:] / scale, scale


@pytest.fixture
def traced(monkeypatch, tmp_path):
    """The pieces that were left to AOTAutograd."""
    monkeypatch.setenv("FUSEWRIGHT_CACHE_DIR", str(tmp_path))
    traced, trace = [], Tracer._trace_fully
    monkeypatch.setattr(Tracer, "_trace_fully", lambda self: traced.append(self) or trace(self))
    return traced


@pytest.mark.parametrize(
    ("function", "is_recorded"),
    [
        (lambda x: (F.layer_norm(x, [4]).softmax(0),), True),
        (lambda x: (x[1:, :2].sum(0),), True),  # The backward pass needs a size, and no tensor.
        (stops_a_gradient, True),
        (returns_two_views, False),
        (lambda x: (x.t(),), False),
    ],
)
def test_gradients_are_recorded_too(traced, function, is_recorded):
    fast = compiled(function, dynamic=True)
    for rows in (3, 5):
        x = torch.randn(rows, 4, requires_grad=True)
        found, expected = (torch.autograd.grad(f(x)[0].sin().sum(), x) for f in (fast, function))
        torch.testing.assert_close(found, expected)
    assert bool(traced) != is_recorded


def test_anomaly_mode_finds_no_error_in_recording(traced):
    x = torch.randn(3, requires_grad=True)
    with torch.autograd.set_detect_anomaly(True):
        compiled(lambda x: x.sin().sum())(x).backward()
        assert torch.is_anomaly_enabled()
    torch.testing.assert_close(x.grad, x.detach().cos())
    assert not traced


def test_a_write_to_a_saved_tensor_is_an_error_as_in_eager():
    x = torch.randn(3, requires_grad=True)
    with pytest.raises(RuntimeError, match="inplace"):
        changes_what_it_saved(x).sum().backward()
    y = compiled(torch.exp)(x).mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("function", "is_recorded"),
    [
        (writes_its_own, True),
        (reads_an_older_view, False),
        (writes_part_of_its_own, False),
        (widens_in_place, False),
        (leaves_autocast_by_a_write, False),
        (lambda x: (x[1:], x + 1), False),
    ],
)
def test_which_pieces_are_recorded(traced, mode, function, is_recorded):
    with mode():
        fast = compiled(function, dynamic=True)
        for rows in (3, 5):
            assert_alike(function, torch.randn(rows, 4), fast=fast, tolerance=1e-2)
    assert bool(traced) != is_recorded and not torch.is_autocast_enabled("cpu")
