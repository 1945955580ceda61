"""Both checks: the vendor's passes accept each kernel, and its CPU lowering gives right numbers."""

import random
import subprocess

import numpy as np
import pytest

import fusewright as fw
from fusewright.frontends.description import read_description
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Symbol, coordinates
from fusewright.graph.nodes import Graph, apply, cast, parameter, view
from fusewright.graph.reductions import contract, reduce, scan
from fusewright.graph.views import pad, transpose
from fusewright.operators.products import matmul
from fusewright.reference.samples import random_inputs
from fusewright.targets.ascend.codegen.legalise import TYPES
from fusewright.targets.ascend.compilation import AscendCompilation
from fusewright.targets.options import Options
from fusewright.verify import Reference, description_inputs
from tests.support.gpus import graph_of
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
    case = random_case(seed, largest, seed % 4 == 3, dtypes, without=("scatter",))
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


F32 = DType.float32


def check(accepted, *outputs, sizes=(67,)):
    """Returns the MLIR."""
    graph = graph_of(*outputs)
    kernel = accepted(graph, signature := signature_of(graph))
    for size in sizes:
        inputs = random_inputs(graph, signature, size=size)
        assert Reference(graph, signature, inputs).mismatch(kernel) is None
    return AscendCompilation(graph, signature, Options()).module.text


def matrix(rows, columns, dtype, is_turned):
    if is_turned:
        return transpose(parameter([columns, rows], dtype), [1, 0])
    return parameter([rows, columns], dtype)


@pytest.mark.parametrize(
    ("dtype", "turned"),
    [(F32, (0, 0)), (F32, (1, 1)), (DType.float16, (0, 1)), (DType.bfloat16, (1, 0))],
)
def test_products_use_the_cube_unit(accepted, dtype, turned):
    product = matmul(matrix(70, 300, dtype, turned[0]), matrix(300, 45, dtype, turned[1]))
    text = check(accepted, apply("max", cast(product, dtype) + parameter([45], dtype), 0))
    assert text.count("mmadL1") == 1
    assert text.count("func.func") == 2


def test_a_large_stack_of_products_is_one_launch(accepted):
    text = check(accepted, matmul(parameter([7, 200, 20], F32), parameter([7, 20, 130], F32)))
    assert "tensor<128x128xf32>" in text
    assert text.count("func.func") == 1


def test_a_padded_convolution_uses_the_cube_unit(accepted):
    image = pad(parameter([2, 9, 9, 16], DType.float16), [0, 1, 1, 0], [0, 1, 1, 0])
    weights, shape = parameter([24, 3, 3, 16], DType.float16), [2, 9, 9, 24, 3, 3, 16]
    n, h, w, o, i, j, c = coordinates(shape)
    sides = view(image, shape, [n, h + i, w + j, c]), view(weights, shape, [o, i, j, c])
    assert "mmadL1" in check(accepted, contract(*sides, [4, 5, 6]))


@pytest.mark.parametrize(
    ("reducer", "dtype", "shape", "axis"),
    [
        ("add", F32, [700, 300], 0),
        ("add", DType.float16, [70, 3000], 1),
        ("add", F32, [200_003], 0),
        ("max", F32, [5, 40, 33], 1),
        ("add", DType.int64, [30, 20], 0),
        ("min", DType.int32, [Symbol(0)], 0),
    ],
)
def test_scans(accepted, reducer, dtype, shape, axis):
    check(accepted, scan(reducer, parameter(shape, dtype), axis))


@pytest.mark.parametrize("kind", ["softmax", "whole sum", "padding", "product"])
def test_sizes_known_only_at_launch(accepted, kind):
    x = parameter([Symbol(0), Symbol(1)], F32)
    powers = apply("exp", x - reduce("max", x, [1], keepdims=True))
    result = {
        "softmax": powers / reduce("add", powers, [1], keepdims=True),
        "whole sum": x - reduce("add", x, [0, 1], keepdims=True),
        "padding": transpose(pad(x, [1, 2], [0, 3]), [1, 0]) + 1,
        "product": matmul(transpose(x, [1, 0]), parameter([Symbol(0), 40], F32)),
    }[kind]
    check(accepted, result, sizes=(0, 1, 67, 1100 if kind != "product" else 150))


def test_a_product_of_no_terms_is_zero(accepted):
    graph = graph_of(matmul(parameter([20, Symbol(0)], F32), parameter([Symbol(0), 30], F32)))
    kernel = accepted(graph, signature_of(graph))
    for length in (5, 0):
        (found,) = kernel(np.ones((20, length), np.float32), np.ones((length, 30), np.float32))
        assert (found == length).all()


@pytest.mark.parametrize("rows", [70, Symbol(0)])
def test_the_vendors_compiler_gets_as_far_as_the_device_tools(toolchain, rows, tmp_path):
    product = matmul(parameter([rows, 300], DType.float16), parameter([300, 45], DType.float16))
    graph = graph_of(scan("add", apply("sin", product), 0))
    code = AscendCompilation(graph, signature_of(graph), Options()).export()[".mlir"]
    (tmp_path / "k.mlir").write_bytes(code)
    switches = ("hivm-compile", "auto-multi-buffer", "static-bare-ptr")
    command = [toolchain / "bin" / "bishengir-compile", "k.mlir", "--target=Ascend910B1"]
    command += [*(f"--enable-{name}=true" for name in switches), "-o", "k.o"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 or "External hivmc run fails" in done.stderr
