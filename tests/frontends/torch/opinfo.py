"""Compares compiled operators with eager ones on PyTorch's own OpInfo samples.

    python -m tests.frontends.torch.opinfo [--dtypes A,B] [--samples N] [--dynamic] [NAME...]

A sample counts as lowered if it made a native call and its forward pass left nothing to PyTorch.
Results and gradients must agree with eager's, or else with those of eager in float64.
"""

import argparse
import itertools
import random
import sys
import warnings
from collections import Counter

import torch
from torch.testing._internal.common_methods_invocations import (
    foreach_binary_op_db,
    foreach_pointwise_op_db,
    foreach_unary_op_db,
    op_db,
)
from torch.utils import _pytree as pytree

from fusewright.frontends.torch import compile_fx
from fusewright.frontends.torch.region import Fragment

# Their results are random or uninitialised, so eager has no one answer.
_UNREPEATABLE = ("empty", "rand", "dropout", "bernoulli", "normal", "uniform", "resize", "rrelu")
_UNREPEATABLE += "multinomial", "lowrank"
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}


def operators():
    lists = (*foreach_unary_op_db, *foreach_binary_op_db, *foreach_pointwise_op_db)
    named = {op.full_name: op for op in (*op_db, *lists)}
    return {k: op for k, op in named.items() if not any(word in k for word in _UNREPEATABLE)}


def samples(op, dtype, count, seed=0):
    if dtype not in op.supported_dtypes("cpu"):
        return []
    torch.manual_seed(seed)
    has_gradient = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    limits = {"num_input_tensors": [3]} if op.name.startswith("_foreach") else {}
    found = list(op.sample_inputs("cpu", dtype, requires_grad=has_gradient, **limits))
    for sample in found:
        sample.kwargs.pop(
            "disable_fastpath", None
        )  # a note of the foreach samples, not an argument
    found = [sample for sample in found if not _has_dropout(op, sample)]
    return random.Random(seed).sample(found, min(count, len(found)))


def _has_dropout(op, sample):
    is_multi_head = op.name.endswith("multi_head_attention_forward")
    return bool(sample.args[9] if is_multi_head else sample.kwargs.get("dropout_p"))


def outcome(op, sample, dynamic=False):
    """Raises if the compiled operator disagrees with eager, in its results or its gradients."""
    leaves, structure = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
    captured, partitions = [], []

    def call(*given):
        given = iter(given)
        filled = [next(given) if isinstance(x, torch.Tensor) else x for x in leaves]
        first, args, kwargs = pytree.tree_unflatten(filled, structure)
        results = pytree.tree_leaves((op.op or op.method_variant)(first, *args, **kwargs))
        return [x for x in results if isinstance(x, torch.Tensor)]

    def backend(module, examples):
        captured.append(module)
        return compile_fx(module, examples, observe=lambda seen: partitions.append(seen.parts))

    torch.compiler.reset()
    whole = torch.compiler.allow_in_graph(call)  # so that Dynamo's own limits do not matter
    compiled = torch.compile(lambda *x: whole(*x), backend=backend, dynamic=dynamic, fullgraph=True)
    try:
        expected = _with_gradients(call, tensors)
    except Exception:
        return "refused by eager"
    try:
        got = _with_gradients(compiled, tensors)
    except Exception:
        if captured:
            raise
        return "not traceable"
    for number, (actual, wanted) in enumerate(zip(got, expected, strict=True)):
        try:
            _assert_agrees(actual, wanted)
        except AssertionError:  # eager's own rounding may be to blame
            if actual.dtype is not wanted.dtype or not wanted.is_floating_point():
                raise
            wide = [x.double() if x.is_floating_point() else x for x in tensors]
            _assert_agrees(actual, _with_gradients(call, wide)[number].to(wanted.dtype))
    if not partitions or partitions[0].fallbacks:
        return "left to PyTorch"
    is_native = any(isinstance(step, Fragment) for x in partitions for step in x.steps)
    return "lowered" if is_native else "only views"


def _with_gradients(function, tensors):
    tensors = [x.detach().requires_grad_(x.requires_grad) for x in tensors]
    results = function(*tensors)
    sources, ends = ([x for x in side if x.requires_grad] for side in (tensors, results))
    if not ends:
        return results
    generator = torch.Generator().manual_seed(0)
    weights = [(torch.randint(16, x.shape, generator=generator) / 16).to(x.dtype) for x in ends]
    gradients = torch.autograd.grad(ends, sources, weights, materialize_grads=True)
    return [*results, *gradients]


def _assert_agrees(actual, wanted):
    tolerance = _TOLERANCES.get(wanted.dtype, 1e-4 if wanted.is_complex() else 0)
    torch.testing.assert_close(actual, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--dtypes", default="float32")
    parser.add_argument("--samples", type=int, default=3)
    parser.add_argument("--dynamic", action="store_true")
    options, table = parser.parse_args(), operators()
    warnings.simplefilter("ignore")
    counts, lowered = Counter(), set()
    for name, dtype in itertools.product(options.names or table, options.dtypes.split(",")):
        for sample in samples(table[name], getattr(torch, dtype), options.samples):
            try:
                result = outcome(table[name], sample, options.dynamic)
            except Exception as error:
                result = "wrong"
                print(f"{name} on {sample.summary()}: {error!r}")
            counts[result] += 1
            if result == "lowered":
                lowered.add(name)
    print(f"{len(lowered)} operators lowered; samples: {dict(counts)}")
    return counts["wrong"] > 0


if __name__ == "__main__":
    sys.exit(main())
