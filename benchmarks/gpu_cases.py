"""Kernels for the GPU report, each written once for both graphs and PyTorch tensors."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import torch

from fusewright.compiler import compile_graph
from fusewright.graph.dtypes import DType
from fusewright.graph.nodes import Graph, apply, cast, parameter
from fusewright.graph.reductions import reduce, scan
from fusewright.graph.signature import Port, Signature
from fusewright.graph.views import transpose
from fusewright.operators.products import matmul
from fusewright.targets.options import Options

GRAPH = SimpleNamespace(
    math=apply,
    cast=lambda x, name: cast(x, DType[name]),
    sum=lambda x, axes: reduce("add", x, axes, keepdims=True),
    max=lambda x, axes: reduce("max", x, axes, keepdims=True),
    cumsum=lambda x, axis: scan("add", x, axis),
    permute=transpose,
    matmul=lambda a, b: cast(matmul(a, b), a.dtype),
)
TORCH = SimpleNamespace(
    math=lambda name, x: getattr(torch, name)(x),
    cast=lambda x, name: x.to(getattr(torch, name)),
    sum=lambda x, axes: x.sum(axes, keepdim=True),
    max=lambda x, axes: x.amax(axes, keepdim=True),
    cumsum=torch.cumsum,
    permute=lambda x, order: x.permute(order).contiguous(),
    matmul=torch.matmul,
)


def gelu(ops, x, bias):
    x = x + bias
    return [x * 0.5 * (ops.math("erf", x * 0.5**0.5) + 1)]


def adam(ops, weights, gradient, mean, variance):
    mean, variance = mean * 0.9 + gradient * 0.1, variance * 0.99 + gradient * gradient * 0.01
    return [weights - mean * 0.001 / (ops.math("sqrt", variance) + 1e-8), mean, variance]


def softmax(ops, x):
    wide = ops.cast(x, "float32")
    e = ops.math("exp", wide - ops.max(wide, [1]))
    return [ops.cast(e / ops.sum(e, [1]), str(x.dtype).removeprefix("torch."))]


def layer_norm(ops, x, gain, bias):
    centred = x - ops.sum(x, [1]) * (1 / x.shape[1])
    variance = ops.sum(centred * centred, [1]) * (1 / x.shape[1])
    return [centred * (1 / ops.math("sqrt", variance + 1e-5)) * gain + bias]


def layer(ops, x, weights, bias):
    return [ops.math("tanh", ops.matmul(x, weights) * (1 / x.shape[1]) + bias)]


class Case(NamedTuple):
    """In `shapes`, None stands for the number of rows."""

    name: str
    function: Callable
    shapes: list[tuple]
    dtype: str = "float32"
    options: Options = Options()
    moves_memory: bool = True  # rather than being bound by arithmetic

    def sized(self, rows):
        return [tuple(rows if size is None else size for size in shape) for shape in self.shapes]

    def kernel(self, rows, target):
        inputs = tuple(parameter(shape, DType[self.dtype]) for shape in self.sized(rows))
        outputs = tuple(self.function(GRAPH, *inputs))
        ports = (
            tuple(Port(f"{stem}{k}", x.dtype.numpy, x.shape) for k, x in enumerate(tensors))
            for stem, tensors in (("x", inputs), ("y", outputs))
        )
        signature = Signature(self.name, *ports)
        return compile_graph(Graph(inputs, outputs), signature, self.options, target)

    def eager(self, *tensors):
        return self.function(TORCH, *tensors)


ROWS, ROW, LAYER = (None, 1024), (1024,), [(None, 1024), (1024, 1024), (1024,)]
OWN_PRODUCTS = Options(vendor_products=False)
CASES = [
    Case("bias and GELU", gelu, [ROWS, ROW]),
    Case("Adam", adam, [ROWS] * 4),
    Case("softmax", softmax, [ROWS]),
    Case("softmax, float16", softmax, [ROWS], "float16"),
    Case("layer norm", layer_norm, [ROWS, ROW, ROW]),
    Case("row sums", lambda ops, x: [ops.sum(x * x, [1])], [ROWS]),
    Case("column sums", lambda ops, x: [ops.sum(x, [0])], [ROWS]),
    Case("whole sum", lambda ops, x: [ops.sum(x * x, [0, 1])], [ROWS]),
    Case("channel sums", lambda ops, x: [ops.sum(x, [0, 2])], [(None, 20, 49)]),
    Case("transpose", lambda ops, x: [ops.permute(x, [1, 0])], [ROWS]),
    Case("cumulative sum", lambda ops, x: [ops.cumsum(x, 1)], [ROWS]),
    Case("layer, vendor", layer, LAYER, "float16", moves_memory=False),
    Case("layer, tensor cores", layer, LAYER, "float16", OWN_PRODUCTS, moves_memory=False),
    Case("layer, float32", layer, LAYER, "float32", OWN_PRODUCTS, moves_memory=False),
]
