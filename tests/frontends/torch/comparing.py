"""Runs a function compiled and in eager PyTorch, and compares everything that a caller can see."""

import copy

import torch
from torch.utils import _pytree as pytree


def compiled(function, dynamic=None, **options):
    options.setdefault("strict", True)
    return torch.compile(
        function, backend="fusewright", fullgraph=True, dynamic=dynamic, options=options
    )


def assert_alike(function, *arguments, fast=None, tolerance=None):
    """Values, types, strides, what is written into the arguments, and what shares memory."""
    ours, theirs = copy.deepcopy(arguments), copy.deepcopy(arguments)
    got = _tensors((compiled(function) if fast is None else fast)(*ours), ours)
    assert_same_tensors(got, _tensors(function(*theirs), theirs), tolerance)


def assert_same_tensors(got, expected, tolerance=None):
    limits = {"rtol": tolerance, "atol": tolerance}
    torch.testing.assert_close(got, expected, equal_nan=True, **limits)
    assert [_steps(x) for x in got] == [_steps(x) for x in expected]
    assert _sharing(got) == _sharing(expected)


def assert_same_gradients(model, *arguments, fast=None, tolerance=1e-4):
    gradients = []
    for call in (compiled(model) if fast is None else fast, model):
        result = call(*arguments)
        leaves = [x for x in (*arguments, *model.parameters()) if x.requires_grad]
        gradients.append([result, *torch.autograd.grad(result.float().sin().sum(), leaves)])
    torch.testing.assert_close(*gradients, rtol=tolerance, atol=tolerance)


def _tensors(*trees):
    return [x for x in pytree.tree_leaves(trees) if isinstance(x, torch.Tensor)]


def _steps(tensor):
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return [step for size, step in pairs if size > 1 and tensor.numel()]


def _sharing(tensors):
    addresses = [x.untyped_storage().data_ptr() for x in tensors if x.numel()]
    return [addresses.index(address) for address in addresses]
