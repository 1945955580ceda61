"""Strides, aliasing and mutation are eager's."""

import pytest
import torch

from tests.frontends.torch.comparing import assert_alike, assert_same_gradients, compiled


def test_inputs_of_any_strides():
    def function(turned, gapped, spread, overlapping):
        return turned * 2, gapped.t().exp(), spread + gapped, overlapping.sum(0), gapped[1:, 2] + 1

    base = torch.randn(9, 40)
    views = base.t(), base[1::2, 3:20], base[0, :17].expand(4, 17), base[2].unfold(0, 7, 2)
    assert_alike(function, *views)


def test_results_that_copy_nothing_are_still_fresh():
    assert_alike(lambda x: (x * 1, x.clone(), x + 0, x.t().contiguous(), x[1:]), torch.randn(5, 7))


def test_views_of_one_result_share_its_memory():
    def function(x):
        y = x.sin()
        return y, y.t(), y[1:, ::2], *y.split(2), x.sin()

    assert_alike(function, torch.randn(4, 6))


def test_views_of_a_written_reshape_share_its_memory():
    def function(x):
        y = x.t().reshape(2, 6).detach()
        again = y.detach()
        return y.zero_(), again

    assert_alike(function, torch.randn(3, 4))


def test_chains_of_views():
    def function(x):
        y = (x + 1).permute(2, 0, 1)
        flat = y.reshape(6, -1)[1::2].unfold(1, 5, 3)
        return flat * 2, y.diagonal(1, 0, 2) - 1, (x * 2).as_strided((3, 4), (7, 2), 5) + 1

    assert_alike(function, torch.randn(4, 5, 6))


def test_bits_read_as_another_type():
    assert_alike(
        lambda x: ((x * 2).view(torch.int32) >> 23).view(torch.float32) * 2, torch.rand(19)
    )


def test_writes_through_views():
    def function(x, y):
        x[1:] += x[:-1].clone()
        x.t()[::2].mul_(3)
        x[2, 1:4] = y[:3]
        y.copy_(x.sum(0))
        return x[0], y + 1

    assert_alike(function, torch.randn(5, 21), torch.randn(21))


def test_swap():
    def function(a, b):
        kept = a.clone()
        a.copy_(b)
        b.copy_(kept.t())

    assert_alike(function, torch.randn(18, 18), torch.randn(18, 18).t())


def test_a_written_input_with_gaps_keeps_what_lies_between():
    base = torch.randn(6, 10)
    assert_alike(lambda whole, part: part.mul_(2).sum(), base.clone(), base[:, ::3])


def test_arguments_that_overlap_when_compiled():
    def function(a, b):
        a.mul_(2)
        return a[1:] + b

    base = torch.randn(30)
    assert_alike(function, base[:20], base[5:24])


def test_arguments_that_overlap_only_in_a_later_call():
    def function(a, b):
        a.add_(1)
        return a * b

    fast, base = compiled(function), torch.randn(41)
    assert_alike(function, torch.randn(40), torch.randn(40), fast=fast)
    assert_alike(function, base[1:], base[:-1], fast=fast)


def test_arguments_that_borrow_one_array():
    def function(a, b):
        return a.add_(1) * b

    def borrowed():
        array = torch.arange(9.0).numpy()
        return torch.from_numpy(array[1:]), torch.from_numpy(array[:-1])

    torch.testing.assert_close(compiled(function)(*borrowed()), function(*borrowed()))


def test_gradients_that_are_negated_lazily_or_batched():
    x, gradients = torch.randn(5, requires_grad=True), torch.randn(3, 5)
    y = compiled(lambda x: x.sin())(x)
    (negated,) = torch.autograd.grad(y, x, torch._neg_view(gradients[0]), retain_graph=True)
    (batched,) = torch.autograd.grad(y, x, gradients, is_grads_batched=True)
    torch.testing.assert_close((negated, batched), (-gradients[0] * x.cos(), gradients * x.cos()))


def test_as_strided_counts_from_the_storage_of_each_call():
    def function(x):
        return x.as_strided((4,), (2,), 9) + 1

    fast, base = compiled(function), torch.randn(40)
    for start in (0, 8):
        assert_alike(function, base[start : start + 20], fast=fast)


def test_a_write_is_seen_by_autograd():
    x = torch.randn(4)
    product = (torch.randn(4, requires_grad=True) * x).sum()
    compiled(lambda x: x.add_(1))(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_a_failed_index_leaves_only_the_earlier_writes():
    def function(cache, places, rows):
        cache += 1
        cache += rows[places].sum()

    fast, cache = compiled(function), torch.zeros(4, 3)
    assert_alike(function, cache, torch.tensor([-1, 1]), torch.ones(2, 3), fast=fast)
    with pytest.raises(IndexError):
        fast(cache, torch.tensor([0, 4]), torch.ones(2, 3))
    assert (cache == 1).all()


def test_saved_tensors_that_a_hook_lays_out_anew():
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.Tanh(), torch.nn.Linear(6, 5))

    def reversed_in_memory(x):
        order = list(range(x.ndim))[::-1]
        return x.permute(order).contiguous().permute(order)

    with torch.autograd.graph.saved_tensors_hooks(reversed_in_memory, lambda x: x):
        assert_same_gradients(model, torch.randn(2, 3, 8, 8, requires_grad=True))


def test_an_operator_whose_strides_differ_from_its_traced_ones():
    @torch.library.custom_op("fusewright_tests::turned", mutates_args=())
    def turned(x: torch.Tensor) -> torch.Tensor:
        return x.t().contiguous().t()

    turned.register_fake(torch.empty_like)
    fast, x = compiled(lambda x: turned(x + 1) * 2, strict=False), torch.randn(3, 5)
    torch.testing.assert_close(fast(x), (x + 1) * 2)


def test_empty_tensors():
    def function(x, y):
        return x.sum(0), x @ y, x.t() @ x, torch.cat([x, y.t()]), x.softmax(1), x.mean()

    assert_alike(function, torch.randn(0, 3), torch.randn(3, 2))


@pytest.mark.parametrize(
    "changed",
    [torch.t, torch._neg_view, lambda x: x[:1].expand(3, 3), lambda x: x[:2], torch.Tensor.double],
)
def test_a_later_argument_may_lie_otherwise(changed):
    compiled = torch.compile(lambda x: x * 2 + 1, backend="fusewright")
    x = torch.arange(9.0).view(3, 3)
    for argument in (x, changed(x), x):
        torch.testing.assert_close(compiled(argument), argument * 2 + 1)
