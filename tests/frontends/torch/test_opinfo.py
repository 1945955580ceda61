"""A seeded slice of PyTorch's OpInfo samples. `opinfo.py` runs them all."""

import random

import pytest
import torch

pytest.importorskip("expecttest")  # which PyTorch's test data imports

from tests.frontends.torch import opinfo

OPERATORS = opinfo.operators()
# Their rules have the most cases.
STRUCTURAL = """__getitem__ cat gather index_add matmul scatter_reduce.mean slice_scatter var_mean
    nn.functional.avg_pool2d nn.functional.batch_norm nn.functional.conv2d
    nn.functional.conv_transpose1d nn.functional.embedding nn.functional.group_norm
    nn.functional.max_pool2d nn.functional.nll_loss nn.functional.pad.constant"""


@pytest.mark.parametrize("name", STRUCTURAL.split())
def test_structural_operators(name):
    op = OPERATORS[name]
    assert "lowered" in [opinfo.outcome(op, x) for x in opinfo.samples(op, torch.float32, 3)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool], ids=str)
def test_operators_drawn_at_random(dtype):
    supported = [op for op in OPERATORS.values() if dtype in op.supported_dtypes("cpu")]
    chosen = random.Random(str(dtype)).sample(supported, 25)
    outcomes = [opinfo.outcome(op, x) for op in chosen for x in opinfo.samples(op, dtype, 1)]
    assert outcomes.count("lowered") >= 10
