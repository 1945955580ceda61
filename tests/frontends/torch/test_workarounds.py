"""Programs that PyTorch's own tracing gets wrong, whatever the back end."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

from fusewright.frontends.torch import explain
from tests.frontends.torch.comparing import assert_alike, compiled


def test_a_write_to_a_float64_scalar_is_kept():
    def read(x, total):
        return x * total

    def write(x, total):
        total.add_(x.sum())

    for function in (read, write):  # Dynamo remembers arguments by name
        assert_alike(function, torch.randn(3), torch.tensor(2.0, dtype=torch.float64))


def test_a_write_through_unfold():
    def function(x):
        x.unfold(1, 2, 2).clamp_(min=1)
        return x + 1

    x = torch.randn(3, 5)
    assert_alike(function, x, fast=compiled(function, strict=False))
    assert "unfold" in explain(function, x).fallbacks[0].reason
    with pytest.raises(Exception, match=r"cannot be compiled: .* unfold"):
        compiled(function)(x)


@pytest.mark.parametrize("first", [slice(9), slice(3, 12)])
def test_a_view_of_a_written_slice_at_a_dynamic_place(first):
    def function(x):
        return x.mul_(2)[len(x) // 2 :]

    fast, base = compiled(function, dynamic=True, strict=False), torch.randn(20)
    for part in (first, slice(5, 16), slice(0, 20, 2)):
        assert_alike(function, base[part], fast=fast)


def test_views_of_written_arguments_that_overlap():
    def function(a, b):
        return a.mul_(2)[:1], b[:2]

    base = torch.randn(9)
    assert_alike(function, base[1:6], base[3:], fast=compiled(function, strict=False))


def test_written_arguments_that_overlap_within_a_slice():
    def function(a, b):
        a[1] = 7
        b.add_(1)
        return a * 2

    def arguments():
        base = torch.arange(20.0)[2:].detach()
        return base[:6], base[3:8]

    fast = compiled(function, strict=False)
    torch.testing.assert_close(fast(*arguments()), function(*arguments()))


def test_as_strided_of_a_written_slice():
    def function(x):
        return x.mul_(2).as_strided((3,), (2,), 3) + 1

    assert_alike(function, torch.randn(12)[2:], fast=compiled(function, strict=False))


def test_as_strided_after_a_scatter_into_a_slice():
    def function(x):
        return (x + 1)[2:].slice_scatter(x[:2], 0, 0, 2).as_strided((3,), (1,), 0) + 1

    assert_alike(function, torch.randn(9), fast=compiled(function, strict=False))


def test_forward_mode_differentiation_of_what_was_compiled_without():
    fast, x = compiled(lambda x: x.sin(), strict=False), torch.randn(4)
    fast(x)
    with forward_ad.dual_level():
        result = forward_ad.unpack_dual(fast(forward_ad.make_dual(x, torch.ones(4))))
    torch.testing.assert_close(result.tangent, x.cos())


@pytest.mark.parametrize("dynamic", [False, True])
def test_bytes_are_resized_exactly(dynamic):
    def function(x):
        halved = F.interpolate(x, x.shape[-1] // 2, None, "bilinear")
        doubled = F.interpolate(x, scale_factor=2, mode="bicubic", align_corners=True)
        return halved, doubled, F.interpolate(x, (5, 4)), F.upsample_bilinear(x, (7, 30))

    image = torch.randint(256, (2, 3, 12, 17), dtype=torch.uint8)
    assert_alike(function, image, fast=compiled(function, dynamic, strict=False), tolerance=0)


def channels_last(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


def test_operators_whose_traced_strides_would_differ():
    def function(x, y):
        pooled, places = F.max_pool2d(x, 2, return_indices=True)
        moved = x.roll(1, 2), x.roll(3), F.channel_shuffle(x, 2), F.max_unpool2d(pooled, places, 2)
        return *moved, x.copysign(y), x // y, x.div(2, rounding_mode="floor"), x.xlogy(y.abs())

    assert_alike(function, channels_last(2, 4, 6, 6), torch.randn(6))


def test_operators_that_do_not_follow_a_permuted_input():
    def function(x, mean, variance):
        return (
            F.one_hot((x > 0).long(), 2),
            F.logsigmoid(x),
            2**x,
            *(F.batch_norm(x, mean, variance, training=k) for k in (False, True)),
        )

    assert_alike(function, torch.randn(2, 3, 4, 5).permute(2, 0, 3, 1), *torch.rand(2, 2) + 1)


@pytest.mark.parametrize("operator", [lambda x: x.roll(1, 2), F.pixel_unshuffle, torch.tril])
def test_as_strided_of_a_result_whose_strides_are_in_doubt(operator):
    def function(x):
        y = operator(x, 2) if operator is F.pixel_unshuffle else operator(x)
        return y.as_strided((5,), (1,)) + 0

    assert_alike(function, channels_last(1, 3, 2, 2), fast=compiled(function, strict=False))


def test_returned_views_of_written_slices_compile():
    def function(x):
        return x.mul_(2)[len(x) // 2 :], x.unsqueeze(0).t()

    assert_alike(function, torch.randn(30)[3::2], fast=compiled(function, dynamic=True))
