"""Both checks: the vendor's passes accept each kernel, and its CPU lowering gives right numbers."""

import numpy as np
import pytest
from ascend_kernels import KERNELS
from random_graphs import random_case

import fusewright as fw
from fusewright.backends.ascend.legalise import TYPES
from fusewright.frontends.description import read_description
from fusewright.graph.dtypes import DType
from fusewright.verify import Reference, description_inputs


@pytest.mark.parametrize("name", KERNELS)
def test_kernel(accepted, name):
    read = read_description(KERNELS[name])
    reference = Reference(read.graph, read.signature, description_inputs(read))
    assert reference.mismatch(accepted(read.graph, read.signature)) is None


@pytest.mark.parametrize("seed", range(30))
def test_random_graph(accepted, seed):
    dtypes = [DType.float32] * 4 + [dtype for dtype in DType if dtype in TYPES - {DType.bool}]
    largest = 20_000 if seed % 5 else 400_000
    case = random_case(seed, largest, dtypes=dtypes, without=("scan", "scatter"))
    case.check(accepted(case.graph, case.signature))


def test_build_gives_an_ordinary_kernel(toolchain, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_CACHE_DIR", str(tmp_path))
    kernel = fw.build(KERNELS["softmax"], target="ascend-sim")
    x = np.zeros((250, 130), np.float32).T
    x[7, 249] = np.nan
    (y,) = kernel(x)
    assert np.isnan(y[7]).all()
    assert (np.delete(y, 7, axis=0) == np.float32(1 / 250)).all()
    with pytest.raises(fw.FusewrightError, match="must have shape"):
        kernel(x.T)
