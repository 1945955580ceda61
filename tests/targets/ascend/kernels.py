"""Descriptions of each kind of kernel that the Ascend target takes."""

from tests.support.describing import Writer


def _elementwise(shape, dtype):
    d = Writer()
    x, y = d.input(shape, dtype), d.input(shape, dtype)
    return d.finish(d.op("Maximum", d.op("Sub", d.op("Mul", x, y), d.op("Abs", y)), d.op("Neg", x)))


def _broadcast():
    d = Writer()
    x, channel, row = d.input([5, 37, 49]), d.input([37, 1]), d.input([5, 1, 49])
    return d.finish(d.op("RealDiv", d.op("Add", x, channel), row))


def _masked():
    d = Writer()
    x, keep, count = d.input([33, 70], "float16"), d.input([33, 1], "bool"), d.input([70], "int32")
    above = d.op("Greater", x, d.op("Cast", count, dtype="float16"), dtype="bool")
    mask = d.op("LogicalOr", above, keep)
    chosen = d.op("Select", mask, x, d.op("Neg", x), dtype="float16")
    return d.finish(mask, chosen, d.op("Cast", d.op("Mul", x, 9.0), dtype="int32"))


def _transpose(shape, order, dtype):
    d = Writer()
    x = d.input(shape, dtype)
    return d.finish(d.op("Transpose", x, shape=[shape[k] for k in order], perm=order))


def _reduce(d, name, x, axes):
    shape = [1 if k in axes else size for k, size in enumerate(x["shape"])]
    return d.op(name, x, shape=shape, format=x["format"], axis=axes, keep_dims=True)


def _reduction(name, shape, axes, dtype="float32"):
    d = Writer()
    return d.finish(_reduce(d, name, d.input(shape, dtype), axes))


def _softmax(shape, axes, dtype="float32", format="DefaultFormat"):
    d = Writer()
    x = d.input(shape, dtype, format)
    powers = d.op("Exp", d.op("Sub", x, _reduce(d, "ReduceMax", x, axes)))
    return d.finish(d.op("RealDiv", powers, _reduce(d, "ReduceSum", powers, axes)))


def _parallel():
    d = Writer()
    short, long, table = d.input([3]), d.input([9001]), d.input([50, 60])
    sums = _reduce(d, "ReduceSum", table, [1])
    return d.finish(d.op("Sqrt", short), d.op("Log", long), sums)


def _centred_in_place():
    d = Writer()
    x = d.input([3, 50_001])
    return d.finish(d.op("Assign", x, d.op("Sub", x, _reduce(d, "ReduceMax", x, [1]))))


def _momentum():
    d = Writer()
    weight, speed, gradient, rate = (d.input(shape) for shape in (*[[7001]] * 3, [1]))
    faster = d.op("Add", d.op("Mul", speed, 0.9), gradient)
    moved = d.op("Sub", weight, d.op("Mul", faster, rate))
    return d.finish(d.op("Assign", speed, faster), d.op("Assign", weight, moved))


def _fractal_bias():
    d = Writer()
    x, bias = d.input([3, 5, 16, 16], "float16", "FRACTAL_NZ"), d.input([48], "float16")
    return d.finish(d.op("Add", x, bias, format="FRACTAL_NZ"))


def _to_fractal():
    d = Writer()
    formats = {"src_format": "DefaultFormat", "dst_format": "FRACTAL_NZ"}
    x = d.input([20, 35], "float16")
    return d.finish(d.op("TransData", x, shape=[3, 2, 16, 16], format="FRACTAL_NZ", **formats))


def _gather():
    d = Writer()
    table, rows = d.input([50, 24]), d.input([19], "int32")
    return d.finish(d.op("Gather", table, rows, shape=[19, 24], axis=0))


def _matmul():
    d = Writer()
    return d.finish(d.op("MatMul", d.input([33, 70]), d.input([70, 45]), shape=[33, 45]))


KERNELS = {
    "one element": _elementwise([1], "float32"),
    "float32 with a tail": _elementwise([200_003], "float32"),
    "float16": _elementwise([61, 67], "float16"),
    "int32": _elementwise([5003], "int32"),
    "broadcast": _broadcast(),
    "cast and select": _masked(),
    "transpose": _transpose([301, 777], [1, 0], "float32"),
    "transpose of float16": _transpose([6, 35, 19], [2, 0, 1], "float16"),
    "transpose of rows": _transpose([4, 9, 5, 24], [0, 2, 1, 3], "int32"),
    "row sums": _reduction("ReduceSum", [1001, 250], [1]),
    "column sums": _reduction("ReduceSum", [3001, 100], [0]),
    "channel sums": _reduction("ReduceSum", [31, 6, 1100], [0, 2], "float16"),
    "channel sums of few rows": _reduction("ReduceSum", [8, 4, 11_025], [0, 2]),
    "middle maxima": _reduction("ReduceMax", [7, 45, 33], [1], "int32"),
    "whole sum": _reduction("ReduceSum", [300_007], [0]),
    "softmax": _softmax([130, 250], [1]),
    "softmax of long rows": _softmax([2, 60_001], [1]),
    "softmax of few long rows": _softmax([3, 100_003], [1]),
    "softmax of FRACTAL_NZ": _softmax([6, 4, 3, 16, 16], [1, 4], "float16", "FRACTAL_NZ"),
    "bias of FRACTAL_NZ": _fractal_bias(),
    "to FRACTAL_NZ": _to_fractal(),
    "parallel": _parallel(),
    "assignments": _momentum(),
    "assignment after a reduction": _centred_in_place(),
    "gather": _gather(),
    "matmul": _matmul(),
}
