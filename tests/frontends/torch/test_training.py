import copy
import functools
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from fusewright.frontends.torch.gradients import passes
from tests.frontends.torch.comparing import assert_same_gradients, compiled
from tests.support import ROOT


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(50, 32, padding_idx=0)
        layer = nn.TransformerEncoderLayer(32, 4, 64, 0.0, "gelu", batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(16))

    def forward(self, tokens):
        states = self.layers(self.embedding(tokens[:, :-1]), self.mask, is_causal=True)
        logits = states @ self.embedding.weight.t()
        return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), ignore_index=0)


def test_a_transformer_follows_the_eager_loss_curve():
    batches = (torch.randint(0, 50, (50, 8, 1)) + torch.arange(17)) % 50
    start, curves = LanguageModel(), []
    for prepare in (compiled, lambda model: model):
        model = copy.deepcopy(start)
        call, optimiser = prepare(model), torch.optim.AdamW(model.parameters(), 1e-2)
        curves.append([])
        for tokens in batches:
            optimiser.zero_grad()
            loss = call(tokens)
            loss.backward()
            optimiser.step()
            curves[-1].append(loss.item())
    assert curves[1][-1] < curves[1][0] / 10
    assert curves[0] == pytest.approx(curves[1], rel=2e-3)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_convolutional_network(layout):
    model = nn.Sequential(
        nn.Conv2d(3, 8, 5, 2, 2, bias=False),
        nn.BatchNorm2d(8),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(3, 2, 1),
        nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=8),
        nn.SiLU(),
        nn.ConvTranspose2d(8, 6, 4, 2, 1, groups=2),
        nn.AvgPool2d(3, 2, ceil_mode=True),
        nn.Upsample(scale_factor=2, mode="bilinear"),
        nn.AdaptiveAvgPool2d(3),
    ).to(memory_format=layout)
    x = torch.randn(2, 3, 21, 24).contiguous(memory_format=layout)
    assert_same_gradients(model, x.requires_grad_())


@pytest.mark.parametrize(
    "make",
    [
        functools.partial(torch.optim.AdamW, foreach=True),
        functools.partial(torch.optim.Adam, foreach=False, amsgrad=True),
        functools.partial(torch.optim.SGD, momentum=0.9, weight_decay=0.1, foreach=True),
    ],
)
def test_optimiser_steps(make):
    ours = [torch.randn(shape, requires_grad=True) for shape in [(7, 19), (19,), ()]]
    theirs = copy.deepcopy(ours)
    fast = torch.compile(make(ours, lr=0.1).step, backend="fusewright", options={"strict": True})
    plain = make(theirs, lr=0.1).step
    for _ in range(3):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        fast()
        plain()
    torch.testing.assert_close(ours, theirs)


def _replica(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(300, 1000), nn.GELU(), nn.Linear(1000, 300), nn.LayerNorm(300))
    alone, batches = copy.deepcopy(model), torch.randn(2, 2, 6, 300)
    shared = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
    fast = torch.compile(shared, backend="fusewright", options={"strict": True})
    for batch in batches:
        fast(batch[rank]).sin().mean().backward()
        alone(batch).sin().mean().backward()
    torch.testing.assert_close(*([x.grad for x in m.parameters()] for m in (model, alone)))
    dist.destroy_process_group()


def test_distributed_data_parallel(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    script = "from tests.frontends.torch.test_training import _replica\n"
    script += f"_replica(%d, {str(tmp_path / 'store')!r})"
    replicas = [subprocess.Popen([sys.executable, "-c", script % k], cwd=ROOT) for k in (0, 1)]
    try:
        assert [replica.wait(120) for replica in replicas] == [0, 0]
    finally:
        for replica in replicas:
            replica.kill()


def test_backward_passes_are_compiled_early_only_once_one_has_run(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSEWRIGHT_CACHE_DIR", str(tmp_path))
    made, make = [], passes.compile_backward
    monkeypatch.setattr(passes, "compile_backward", lambda *job: made.append(job) or make(*job))
    x = torch.randn(3, requires_grad=True)
    first = compiled(lambda: x.sin())()
    assert not made
    first.sum().backward()
    second = compiled(lambda: x.exp())()
    assert len(made) == 2
    second.sum().backward()
    assert len(made) == 2
    torch.testing.assert_close(x.grad, x.cos() + x.exp())
