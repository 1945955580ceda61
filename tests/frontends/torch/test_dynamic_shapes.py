import pytest
import torch
import torch.nn.functional as F

from tests.frontends.torch.comparing import assert_alike, assert_same_gradients, compiled


@pytest.fixture(autouse=True)
def compiled_once():
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield


def test_sizes_in_shapes_and_as_values():
    def function(x, y):
        joined = torch.cat([x, y.t()]).flatten()[1::3]
        padded = F.pad(x, (1, 2, 0, -1)).mean(0) * x.shape[0] ** 0.5
        return joined.cumsum(0), padded, x[:, -1] + torch.arange(x.shape[0]), x.shape[1] + 1

    fast = compiled(function, dynamic=True)
    for rows, columns, more in [(5, 7, 4), (33, 18, 9), (4, 100, 3)]:
        assert_alike(function, torch.randn(rows, columns), torch.randn(columns, more), fast=fast)


def test_integer_and_float_arguments():
    def function(x, count, rate):
        return (x + count) * rate

    fast = compiled(function, dynamic=True)
    for count, rate in [(3, 0.5), (-7, 2.25), (2**40, -1.5)]:
        assert_alike(function, torch.randn(9), count, rate, fast=fast)


def test_a_transformer_layer_trains_at_any_batch_and_length():
    layer = torch.nn.TransformerEncoderLayer(16, 2, 24, 0.0, "gelu", batch_first=True)
    fast = compiled(layer, dynamic=True)
    for batch, length in [(3, 5), (2, 37)]:
        assert_same_gradients(layer, torch.randn(batch, length, 16), fast=fast)


def test_convolutions_train_at_any_image_size():
    model = torch.nn.Sequential(
        torch.nn.Conv2d(3, 6, 3, 2, 1),
        torch.nn.GroupNorm(2, 6),
        torch.nn.MaxPool2d(3, 2, 1),
        torch.nn.Conv2d(6, 4, 3, 2),
    )
    fast = compiled(model, dynamic=True)
    for shape in [(2, 3, 29, 34), (4, 3, 40, 23)]:
        assert_same_gradients(model, torch.randn(shape), fast=fast)


def test_sizes_that_come_from_data():
    def function(x):
        kept = x[x > 0]
        return kept * 2, kept.exp().sum()

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        fast = compiled(function, strict=False)
        for x in (torch.randn(30), -torch.rand(30), torch.eye(30)[0]):
            assert_alike(function, x, fast=fast)


def test_a_remainder_in_the_partial_tile_of_a_reduction():
    def function(x):
        rest = x % -1.5
        return rest, rest.min(-1)[1]

    assert_alike(function, torch.randn(7, 5), fast=compiled(function, dynamic=True))


def test_a_tensor_with_gaps_and_any_number_of_rows():
    fast = compiled(lambda x: x.sum(0))
    for rows in (4, 0, 1):
        x = torch.randn(rows, 6)[:, ::2]
        torch._dynamo.decorators.mark_unbacked(x, 0)
        torch.testing.assert_close(fast(x), x.sum(0))
