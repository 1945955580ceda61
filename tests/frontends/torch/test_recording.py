"""Pieces without gradients are traced in one pass, unless they write or alias their arguments."""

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
def test_which_pieces_are_recorded(monkeypatch, tmp_path, mode, function, is_recorded):
    monkeypatch.setenv("FUSEWRIGHT_CACHE_DIR", str(tmp_path))
    traced, trace = [], Tracer._trace_fully
    monkeypatch.setattr(Tracer, "_trace_fully", lambda self: traced.append(self) or trace(self))
    with mode():
        fast = compiled(function, dynamic=True)
        for rows in (3, 5):
            assert_alike(function, torch.randn(rows, 4), fast=fast, tolerance=1e-2)
    assert bool(traced) != is_recorded and not torch.is_autocast_enabled("cpu")
