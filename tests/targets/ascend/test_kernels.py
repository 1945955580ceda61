"""Both checks: the vendor's passes accept each kernel, and its CPU lowering gives right numbers."""

import random

import numpy as np
import pytest

import fusewright as fw
from fusewright.frontends.description import read_description
from fusewright.graph.dtypes import DType
from fusewright.graph.nodes import Graph, parameter
from fusewright.graph.reductions import reduce
from fusewright.targets.ascend.codegen.legalise import TYPES
from fusewright.targets.ascend.compilation import AscendCompilation
from fusewright.targets.options import Options
from fusewright.verify import Reference, description_inputs
from tests.support.random_graphs import random_case, signature_of
from tests.targets.ascend.kernels import KERNELS


@pytest.mark.parametrize("name", KERNELS)
def test_kernel(accepted, name):
    read = read_description(KERNELS[name])
    reference = Reference(read.graph, read.signature, description_inputs(read))
    assert reference.mismatch(accepted(read.graph, read.signature)) is None


@pytest.mark.parametrize("seed", range(20))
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


@pytest.mark.parametrize(
    ("shape", "axes"),
    [((147_457,), (0,)), ((48, 100_003), (1,)), ((20_003, 70), (0,)), ((33, 5, 2003), (0, 2))],
)
def test_sums_do_not_drift(accepted, shape, axes):
    x = parameter(shape, DType.float32)
    graph = Graph((x,), (reduce("add", x, axes),))
    array = np.full(shape, 0.1, np.float32)
    (found,) = accepted(graph, signature_of(graph))(array)
    np.testing.assert_allclose(found, array.sum(axes, np.float64), rtol=1e-6)


@pytest.mark.parametrize(
    "name", ["broadcast", "cast and select", "transpose of float16", "softmax", "middle maxima"]
)
@pytest.mark.parametrize("seed", range(2))
def test_any_tiling_is_honoured_and_right(accepted, name, seed):
    read, rng = read_description(KERNELS[name]), random.Random(seed)
    compilation = AscendCompilation(read.graph, read.signature, Options())
    spaces = compilation.bands()[0].axes
    sizes = [rng.randint(1, min(space.outer.most, 20)) for space in spaces]
    dim = " ".join(f"0 {k} {size} 1" for k, size in enumerate(sizes))
    assert list(compilation.with_options(dim=dim).scheduled.schedules[0].sizes.values()) == sizes
    reference = Reference(read.graph, read.signature, description_inputs(read))
    assert reference.mismatch(accepted(read.graph, read.signature, Options(dim=dim))) is None
