import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from torch.utils.checkpoint import checkpoint

from tests.frontends.torch.comparing import compiled

COUNT = 20_000


def draw(x):
    return torch.rand_like(x), torch.rand_like(x), torch.randn_like(x), F.dropout(x, 0.3)


def test_draws_follow_the_seed():
    fast, x = compiled(draw), torch.ones(100)
    runs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        runs.append(torch.cat([*fast(x), *fast(x)]).view(8, -1))
    assert torch.equal(runs[0], runs[1])
    assert len(torch.cat([runs[0], runs[2]]).unique(dim=0)) == 16


def test_distributions():
    first, second, normal, dropped = compiled(draw)(torch.ones(COUNT))
    assert stats.kstest(first, "uniform").pvalue > 1e-3
    assert stats.kstest(normal, "norm").pvalue > 1e-3
    assert stats.pearsonr(first, second).pvalue > 1e-3
    assert stats.pearsonr(first[1:], first[:-1]).pvalue > 1e-3
    assert stats.binomtest(int((dropped == 0).sum()), COUNT, 0.3).pvalue > 1e-3
    torch.testing.assert_close(dropped.max(), torch.tensor(1 / 0.7))


def test_bernoulli():
    fast = compiled(torch.bernoulli)
    shares = fast(torch.tensor([0.0, 0.25, 1.0]).repeat(COUNT, 1)).mean(0)
    torch.testing.assert_close(shares, torch.tensor([0, 0.25, 1]), atol=0.01, rtol=0)
    with pytest.raises(RuntimeError, match="probability"):
        fast(torch.full((COUNT, 3), 1.5))


@pytest.mark.parametrize("is_recomputed", [False, True])
def test_the_gradient_of_dropout_uses_the_same_mask(is_recomputed):
    def drop(x):
        return F.dropout(x.sin(), 0.5)

    def function(x):
        return checkpoint(drop, x, use_reentrant=False) if is_recomputed else drop(x)

    x = torch.rand(300, requires_grad=True)
    y = compiled(function, strict=not is_recomputed)(x)
    y.sum().backward()
    torch.testing.assert_close(x.grad, (y != 0) * 2 * x.cos())


def test_checkpointed_noise_feeds_views_and_convolutions():
    def block(x, weights):
        return F.conv2d(F.dropout(x * torch.rand_like(x), 0.5).mT, weights)

    fast = compiled(lambda *both: checkpoint(block, *both, use_reentrant=False), strict=False)
    x, weights = (torch.ones(1, 1, size, size, requires_grad=True) for size in (9, 1))
    y = fast(x, weights)
    y.sum().backward()
    torch.testing.assert_close((x.grad, weights.grad.sum()), (y.mT, y.sum()))
