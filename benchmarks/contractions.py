"""Times matrix products and convolutions.

    python benchmarks/contractions.py [SUITE ...] [--only TEXT]

The suites products, layers and convolutions are in float32, against NumPy and PyTorch. narrow
compares other types with our own float32, decoding compares with a plain sum over as many bytes,
and compilation times the compiler. The sides take turns, and the best time of each counts.
"""

import argparse
import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fusewright.compiler import compile_graph
from fusewright.compiler.frozen import compile_frozen
from fusewright.graph.dtypes import DType
from fusewright.graph.nodes import Graph, apply, cast, parameter
from fusewright.graph.reductions import reduce
from fusewright.graph.signature import Port, Signature
from fusewright.graph.views import narrow, transpose
from fusewright.operators.products import matmul
from fusewright.operators.quantisation import packed_matmul
from fusewright.operators.windows import Slide, convolution
from fusewright.runtime.kernel import Kernel
from fusewright.system.timing import time_calls
from fusewright.targets.cpu.compilation import CpuCompilation
from fusewright.targets.options import Options

# Batch, rows, depth, columns, and which operands are stored transposed.
PRODUCTS = [
    (1, 1, 768, 3072, "b"),
    (1, 1, 768, 2304, ""),
    (1, 4, 1024, 4096, "b"),
    (1, 8, 768, 3072, ""),
    (1, 32, 384, 384, "b"),
    (1, 32, 384, 1536, "b"),
    (1, 32, 1536, 384, "b"),
    (1, 77, 512, 2048, "b"),
    (1, 128, 576, 1536, "b"),
    (1, 128, 1536, 576, "b"),
    (1, 128, 768, 768, ""),
    (1, 197, 768, 3072, "b"),
    (1, 256, 768, 2304, ""),
    (1, 256, 3072, 768, ""),
    (1, 333, 1001, 777, ""),
    (1, 16, 768, 50257, "b"),
    (1, 512, 4096, 1024, "b"),
    (1, 1024, 384, 1536, "b"),
    (1, 1024, 1024, 1024, ""),
    (1, 384, 1024, 1536, "a"),
    (96, 128, 32, 128, "b"),
    (96, 128, 128, 32, ""),
    (12, 197, 64, 197, "b"),
    (12, 256, 256, 64, ""),
]
LAYERS = [(32, 384, 1536), (128, 576, 1536), (197, 768, 3072), (1024, 384, 1536)]
# Channels in and out, the image's side, the window's side, the stride, and the groups.
CONVOLUTIONS = [
    (3, 64, 224, 7, 2, 1),
    (64, 64, 56, 3, 1, 1),
    (64, 128, 56, 3, 2, 1),
    (64, 128, 56, 1, 2, 1),
    (128, 128, 28, 3, 1, 1),
    (128, 256, 28, 3, 2, 1),
    (128, 256, 28, 1, 2, 1),
    (256, 256, 14, 3, 1, 1),
    (256, 512, 14, 3, 2, 1),
    (256, 512, 14, 1, 2, 1),
    (512, 512, 7, 3, 1, 1),
    (144, 144, 56, 3, 1, 144),
    (192, 192, 28, 3, 2, 192),
    (96, 96, 56, 7, 1, 96),
    (384, 384, 14, 7, 1, 384),
]
# The types of the activations and of the weights. "4 bits" are in blocks of 32, with a scale each.
NARROW = [("bfloat16", "bfloat16"), ("uint8", "int8"), ("int8", "int8")]
DECODING = [
    ("float32", "float32"),
    ("bfloat16", "bfloat16"),
    ("float32", "int8"),
    ("float32", "4 bits"),
]
DECODED_BYTES = 128 << 20  # of all layers together, which is more than the caches hold
SUITES = ["products", "compilation", "layers", "convolutions", "narrow", "decoding"]
ROUNDS = 3
RNG = np.random.default_rng(0)


class Case(NamedTuple):
    name: str
    operations: int
    ours: Callable[[], object]
    theirs: Callable[[], object]


def random(*shape):
    return RNG.random(shape, np.float32) - np.float32(0.5)


def traced(function, shapes):
    inputs = tuple(parameter(shape, DType.float32) for shape in shapes)
    return Graph(inputs, (function(*inputs),))


def signature_of(graph):
    ports = [Port("x", x.dtype.numpy, x.shape) for x in (*graph.inputs, *graph.outputs)]
    return Signature("contraction", tuple(ports[:-1]), tuple(ports[-1:]))


def compiled(graph, arrays, frozen=()):
    """A call on `arrays`, into one result that is kept."""
    if frozen:
        prepare, kernel = compile_frozen(graph, signature_of(graph), Options(), frozen)
        arrays = (*arrays, *prepare(*(arrays[k] for k in frozen)))
    else:
        kernel = compile_graph(graph, signature_of(graph), Options())
    out = kernel(*arrays)
    return lambda: kernel(*arrays, out=out)[0]


def orders(flipped):
    return [(0, 2, 1) if side in flipped else (0, 1, 2) for side in "ab"]


def product_graph(batch, rows, depth, columns, flipped):
    a = (batch, depth, rows) if "a" in flipped else (batch, rows, depth)
    b = (batch, columns, depth) if "b" in flipped else (batch, depth, columns)
    return traced(lambda *sides: matmul(*map(transpose, sides, orders(flipped))), (a, b))


def product(batch, rows, depth, columns, flipped):
    graph = product_graph(batch, rows, depth, columns, flipped)
    arrays = [random(*x.shape) for x in graph.inputs]
    out = np.empty((batch, rows, columns), np.float32)
    theirs = functools.partial(np.matmul, *map(np.transpose, arrays, orders(flipped)), out=out)
    return 2 * batch * rows * depth * columns, compiled(graph, arrays), theirs


def layer(rows, depth, columns):
    """Frozen weights, a bias, and GELU in its tanh form."""

    def gelu(y, tanh):
        return 0.5 * y * (1 + tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y * y * y)))

    def function(x, weights, bias):
        y = matmul(x, transpose(weights, (1, 0))) + bias
        return gelu(y, functools.partial(apply, "tanh"))

    x, weights, bias = arrays = random(rows, depth), random(columns, depth), random(columns)
    ours = compiled(traced(function, [array.shape for array in arrays]), arrays, frozen=(1, 2))
    return 2 * rows * depth * columns, ours, lambda: gelu(x @ weights.T + bias, np.tanh)


def convolve(channels, outputs, side, window, stride, groups, layout, weighting):
    import torch

    order = (0, 2, 3, 1) if layout == "nhwc" else (0, 1, 2, 3)
    back = tuple(np.argsort(order).tolist())
    shapes = (1, channels, side, side), (outputs, channels // groups, window, window)
    arrays = [random(*(shape[k] for k in order)) for shape in shapes]
    slides = [Slide(back[k], window, stride, 1, window // 2, window // 2) for k in (2, 3)]
    graph = traced(
        lambda x, weights: convolution(x, transpose(weights, back), slides, back[1]),
        [array.shape for array in arrays],
    )
    ours = compiled(graph, arrays, frozen=(1,) if weighting == "frozen" else ())
    x, weights = (torch.from_numpy(array).permute(back) for array in arrays)

    def theirs():
        return torch.conv2d(x, weights, None, stride, window // 2, 1, groups).permute(order)

    return 2 * arrays[1].size * (side // stride) ** 2, ours, theirs


def linear_layers(types, rows, depth, columns, count=1, frozen=False):
    """A call of `count` layers, each waiting for the last, and the bytes of their weights."""
    y = x = parameter((rows, depth), DType[types[0]])
    weights = []
    for _ in range(count):
        y = cast(narrow(y, 1, 0, depth), x.dtype)
        if types[1] == "4 bits":
            weights.append(parameter((columns, depth // 32, 16), DType.uint8))
            weights.append(parameter((columns, depth // 32), DType.float32))
            y = packed_matmul(y, *weights[-2:])
        else:
            weights.append(parameter((columns, depth), DType[types[1]]))
            wide = DType.float32 if x.dtype.is_float else DType.int32
            y = matmul(cast(y, wide), cast(transpose(weights[-1], (1, 0)), wide))
    graph = Graph((x, *weights), (y,))
    arrays = [np.ones(node.shape, node.dtype.numpy) for node in graph.inputs]
    call = compiled(graph, arrays, range(1, len(arrays)) if frozen else ())
    return call, sum(array.nbytes for array in arrays[1:])


def best_times(calls):
    return np.min([[time_calls(x, 0.02).best for x in calls] for _ in range(ROUNDS)], axis=0)


def report_narrow():
    print(f"{'narrow':48}{'us':>10}{'GOP/s':>10}{'float32':>10}")
    for shape, frozen in itertools.product([(1024, 1024, 1024), (128, 576, 1536)], (False, True)):
        kinds = [("float32", "float32"), *NARROW]
        seconds = best_times([linear_layers(x, *shape, frozen=frozen)[0] for x in kinds])
        for types, own in zip(kinds, seconds, strict=True):
            name = f"{shape} {' x '.join(types)}{' frozen' * frozen}"
            rate = 2 * math.prod(shape) / own / 1e9
            print(f"{name:48}{own * 1e6:10.1f}{rate:10.0f}{seconds[0] / own:10.2f}")
    print()


def report_decoding():
    graph = traced(lambda x: reduce("add", x, [0]), [(DECODED_BYTES // 4,)])
    # Two arrays take turns, so that no sum finds the end of its own in the cache.
    sums = itertools.cycle([compiled(graph, [random(DECODED_BYTES // 4)]) for _ in range(2)])
    print(f"{'decoding':48}{'GB/s':>10}{'of a sum':>10}")
    for shape, types, frozen in itertools.product(
        [(1, 576, 1536), (1, 2048, 2048)], DECODING, (False, True)
    ):
        count = DECODED_BYTES // linear_layers(types, *shape)[1]
        call, size = linear_layers(types, *shape, count, frozen)
        own, floor = np.array([size, DECODED_BYTES]) / best_times([call, lambda: next(sums)()])
        name = f"{shape} {' x '.join(types)}{' frozen' * frozen}"
        print(f"{name:48}{own / 1e9:10.1f}{own / floor:10.2f}")
    print()


def timed(calls):
    time.sleep(0.15)  # until the other library's threads have stopped spinning
    return [time_calls(call, 0.01).best for call in calls]


def report(title, make, settings, only):
    cases = [Case(str(x), *make(*x)) for x in settings if only in str(x)]
    if not cases:
        return
    rounds = [(timed(x.ours for x in cases), timed(x.theirs for x in cases)) for _ in range(ROUNDS)]
    ours, theirs = np.min(rounds, axis=0)
    print(f"{title:48}{'us':>10}{'GFLOP/s':>10}{'theirs':>10}{'ratio':>8}")
    for case, own, other in zip(cases, ours, theirs, strict=True):
        np.testing.assert_allclose(case.ours(), case.theirs(), atol=1e-3)
        rates = "".join(f"{case.operations / seconds / 1e9:10.0f}" for seconds in (own, other))
        print(f"{case.name:48}{own * 1e6:10.1f}{rates}{other / own:8.2f}")
    ratios = [other / own for own, other in zip(ours, theirs, strict=True)]
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}\n")


def report_compilation():
    """Through the whole pipeline and past the cache, once the imports are paid for."""
    seconds = []
    for shape in (PRODUCTS[0], *PRODUCTS):
        graph = product_graph(*shape)
        start = time.perf_counter()
        Kernel(CpuCompilation(graph, signature_of(graph), Options()).artefact())
        seconds.append(time.perf_counter() - start)
    middle, longest = statistics.median(seconds[1:]), max(seconds[1:])
    print(f"compiling a product: median {middle * 1e3:.0f} ms, longest {longest * 1e3:.0f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=SUITES)
    parser.add_argument("--only", default="", help="the cases whose settings hold this text")
    options = parser.parse_args()
    if "products" in options.suites:
        report("products", product, PRODUCTS, options.only)
    if "compilation" in options.suites:
        report_compilation()
    if "layers" in options.suites:
        report("layers", layer, LAYERS, options.only)
    if "convolutions" in options.suites:
        for variant in (("nchw", "live"), ("nhwc", "live"), ("nhwc", "frozen")):
            settings = [(*shape, *variant) for shape in CONVOLUTIONS]
            report("convolutions", convolve, settings, options.only)
    if "narrow" in options.suites:
        report_narrow()
    if "decoding" in options.suites:
        report_decoding()


if __name__ == "__main__":
    main()
