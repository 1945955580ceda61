import pytest
import torch

import fusewright as fw
from tests.frontends.torch.comparing import assert_alike, compiled


def chooses(x, w):
    scale = x.exp()
    return torch.cond(
        x.sum() > 0,
        lambda x: ((x @ w).t()[1:] * torch.tensor(2.0)).sum(0) + scale[:, 0],
        lambda x: x.sin().amax(1),
        (x,),
    ).tanh()


@pytest.mark.parametrize("dynamic", [False, True])
def test_cond(dynamic):
    fast, w = compiled(chooses, dynamic), torch.randn(4, 6)
    for x in (torch.rand(3, 4), -torch.rand(5, 4)):
        assert_alike(chooses, x, w, fast=fast, tolerance=1e-5)


def test_the_gradient_of_cond():
    fast, w = compiled(chooses), torch.randn(4, 6, requires_grad=True)
    for x in (torch.rand(3, 4), -torch.rand(3, 4)):
        leaves = x.requires_grad_(), w
        torch.testing.assert_close(
            *(
                torch.autograd.grad(f(x, w).sum(), leaves, materialize_grads=True)
                for f in (fast, chooses)
            )
        )


def test_only_the_branch_that_is_taken_can_fail():
    def function(x, place):
        return torch.cond(x[0] > 0, lambda: x[place] * 1, lambda: x[:1] + 1)

    fast, place = compiled(function), torch.tensor([7])
    assert fast(-torch.ones(3), place).item() == 0
    with pytest.raises(IndexError):
        fast(torch.ones(3), place)


def solves(x, limit):
    def step(count, guess):
        following = torch.cond(count % 2 == 0, lambda: guess * 1, lambda: (guess + x / guess) / 2)
        return count + 1, following

    def goes_on(count, guess):
        return (count < limit) & ((guess * guess - x).abs().max() > 1e-3)

    return torch.while_loop(goes_on, step, (torch.tensor(0), torch.ones_like(x)))


@pytest.mark.parametrize("dynamic", [False, True])
def test_while_loop(dynamic):
    fast = compiled(solves, dynamic)
    for length, limit in ((5, 0), (5, 3), (9, 100)):
        assert_alike(solves, torch.rand(length) + 4, torch.tensor(limit), fast=fast)
    assert len(fw.explain(solves, torch.rand(3), torch.tensor(3)).graphs[0].steps) == 1


def test_a_loop_that_counts_in_python_and_reads_rows():
    def function(rows):
        def step(k, total):
            return k + 1, total * k + rows[k]

        return torch.while_loop(lambda k, _: k < len(rows), step, (0, rows[0] * 1))[1]

    assert_alike(function, torch.randn(5, 3))


def test_a_loop_that_writes_rows():
    def function(rows):
        def step(k, out):
            return k + 1, out.index_copy(0, k[None], rows[k[None]] + out[k[None] - 1])

        return torch.while_loop(lambda k, _: k < 5, step, (torch.tensor(1), rows * 1))

    assert_alike(function, torch.randn(5, 3))


def test_each_round_draws_other_numbers():
    def function(x):
        def step(k, new, old):
            return k + 1, torch.rand_like(new), new.clone()

        return torch.while_loop(lambda k, *_: k < 2, step, (torch.tensor(0), x, x + 1))

    _, new, old = compiled(function)(torch.zeros(50))
    assert not torch.isin(new, old).any() and 0.3 < new.mean() < 0.7


def test_a_body_that_we_cannot_compile_is_named():
    def function(x):
        return torch.cond(x[0] > 0, lambda: x.sort().values, lambda: x + 1)

    assert_alike(function, torch.rand(5), fast=compiled(function, strict=False))
    with pytest.raises(Exception, match=r"it holds aten\.sort"):
        compiled(function)(torch.rand(5))
