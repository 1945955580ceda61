"""Runs aarch64 libraries, under qemu-user where the host is another processor."""

import os
from pathlib import Path

import numpy as np
import pytest

from fusewright.api.exporting import exported
from fusewright.frontends.description import read_description
from fusewright.graph import nodes, reductions, views
from fusewright.graph.dtypes import DType
from fusewright.graph.nodes import Graph, apply, cast, parameter
from fusewright.graph.primitives import PRIMITIVES
from fusewright.operators import indexing, products, statistics, windows
from fusewright.reference.samples import random_inputs
from fusewright.targets.cpu.compilation import CpuCompilation
from fusewright.targets.options import Options
from fusewright.verify import Reference, description_inputs
from tests.support import ROOT
from tests.support.processors import SmallCaches
from tests.support.random_graphs import random_case, signature_of
from tests.targets.cpu.export.calling import called_from_c

EXAMPLES = sorted((ROOT / "examples").glob("*.json"))
NEON = Options(processor="neon")
F32, I32 = DType.float32, DType.int32


@pytest.fixture
def check(in_c):
    def compare(inputs, outputs, arrays=None):
        graph = Graph(tuple(inputs), tuple(outputs))
        signature = signature_of(graph)
        kernel = in_c(CpuCompilation(graph, signature, NEON).export())
        arrays = arrays or random_inputs(graph, signature)
        assert Reference(graph, signature, arrays).mismatch(kernel) is None

    return compare


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_examples(path, in_c):
    description = read_description(path)
    kernel = in_c(exported(path, {"processor": "neon"}, "cpu").files)
    reference = Reference(description.graph, description.signature, description_inputs(description))
    assert reference.mismatch(kernel) is None


def softmax(x):
    powers = apply("exp", apply("sub", x, reductions.reduce("max", x, [1], keepdims=True)))
    return apply("div", powers, reductions.reduce("add", powers, [1], keepdims=True))


SLIDES = [windows.Slide(2, 3), windows.Slide(3, 3)]
FAMILIES = {
    "broadcast": ([(37, 131), (37, 1)], lambda x, y: apply("mul", x, y)),
    "row sums": ([(37, 531)], lambda x: reductions.reduce("add", x, [1])),
    "column sums": ([(531, 37)], lambda x: reductions.reduce("add", x, [0])),
    "whole maximum": ([(531, 137)], lambda x: reductions.reduce("max", x, [0, 1])),
    "softmax": ([(37, 131)], softmax),
    "transpose": ([(67, 131)], lambda x: views.transpose(x, [1, 0])),
    "pad": ([(9, 21)], lambda x: views.pad(x, [1, 2], [3, 4])),
    "concatenate": ([(9, 21), (9, 5)], lambda x, y: views.concatenate([x, y], 1)),
    "scan": ([(9, 131)], lambda x: reductions.scan("add", x, 1)),
    "argmax": ([(9, 131)], lambda x: statistics.arg_extreme("max", x, 1)),
    "matmul": ([(37, 45), (45, 67)], products.matmul),
    "batched matmul": ([(3, 9, 17), (3, 17, 21)], products.matmul),
    "pool": ([(2, 3, 11, 13)], lambda x: windows.pool("max", x, SLIDES)),
    "convolution": ([(2, 3, 11, 13), (5, 3, 3, 3)], lambda x, w: windows.convolution(x, w, SLIDES)),
}


@pytest.mark.parametrize("dtype", [F32, DType.float16, DType.float64], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_families(family, dtype, check):
    shapes, make = FAMILIES[family]
    inputs = [parameter(shape, dtype) for shape in shapes]
    check(inputs, [make(*inputs)])


def test_gather_and_scatter(check):
    x, ids = parameter((23, 37), F32), parameter((23,), I32)
    check([x, ids], [indexing.take_or_zero(x, ids, 1), indexing.segment_sum(x, ids, 23)])


def awkward_values(dtype, seed):
    """Every pair of the type's extremes meets, when the seeds are 0 and 1."""
    rng = np.random.default_rng(seed)
    if dtype.is_float:
        limits = np.finfo(np.float32 if dtype.is_half else dtype.numpy)
        edges = [0, 0.5, 1, 2.5, 100, 1e22, limits.smallest_subnormal, limits.max, np.inf]
        edges = np.array([*edges, *np.negative(edges), np.nan])
        usual = rng.standard_normal(1000) * 10 ** rng.uniform(-3, 3, 1000)
    else:
        edges = np.array([*dtype.limits, 0, 1, 2, 7, dtype.convert(-1)], dtype.numpy)
        usual = rng.integers(-300, 300, 1000).astype(dtype.numpy)
    with np.errstate(over="ignore"):
        paired = (np.tile if seed else np.repeat)(edges, len(edges))
        return np.concatenate([usual, paired]).astype(dtype.numpy)


@pytest.mark.parametrize("dtype", DType, ids=str)
def test_every_primitive(dtype, check):
    arrays = [awkward_values(dtype, seed) for seed in (0, 1)]
    inputs = [parameter(array.shape, dtype) for array in arrays]
    outputs = [
        apply(name, *inputs[: row.arity])
        for name, row in PRIMITIVES.items()
        if row.meaning and row.arity < 3 and dtype.kind in row.kinds
    ]
    check(inputs, [*outputs, nodes.where(apply("lt", *inputs), *inputs)], arrays)


@pytest.mark.parametrize("dtype", DType, ids=str)
def test_every_cast(dtype, check):
    array = np.random.default_rng(0).uniform(0, 127, 203).astype(dtype.numpy)
    x = parameter(array.shape, dtype)
    check([x], [cast(x, other) for other in DType], [array])


def check_graph(seed):
    case = random_case(seed, symbolic=seed % 3 == 0)
    kind = SmallCaches if seed % 2 else CpuCompilation
    files = kind(case.graph, case.signature, NEON).export()
    case.check(called_from_c(files, Path(os.environ["FUSEWRIGHT_CACHE_DIR"])))


@pytest.mark.parametrize("seed", range(5000, 5060))
def test_random_graphs(seed):
    check_graph(seed)
