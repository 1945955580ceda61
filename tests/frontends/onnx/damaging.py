"""Damages a model in a few bytes, or in one field so that it still parses."""

import numpy as np
import onnx
from onnx import AttributeProto

from fusewright.frontends.onnx.rules import RULES

FUZZED = """g (float[n, 2, 5, 4] x, int64[2] ids) => (float[?, ?] y, float[?, ?, ?, ?] z)
<int64[2] flat = {0, -1}, int64[1] start = {1}, int64[1] end = {9}, int64[1] axis = {1},
 int64[8] pads = {0, 0, 1, 1, 0, 0, 1, 0}, int64 rounds = {2}, float[4] scales = {1, 1, 2, 1.5}> {
    a = Conv<strides = [2, 1], pads = [1, 0, 1, 1], group = 2>(x, w)
    b = MaxPool<kernel_shape = [2, 2], ceil_mode = 1>(a)
    c = Pad<mode = "reflect">(b, pads)
    d = Resize<mode = "linear">(c, "", scales)
    z = ConvTranspose<strides = [1, 2]>(d, w)
    e = Reshape(b, flat)
    f = Slice(e, start, end, axis)
    h, i = Split<axis = 1, num_outputs = 2>(f)
    j = Gather<axis = 1>(table, ids)
    k = Einsum<equation = "ab,cd->ad">(h, j)
    y = Loop(rounds, "", k) <body = b (int64 m, bool p, float[?, ?] u) => (bool q, float[?, ?] v) {
        q = Identity(p)
        v = Softmax<axis = 0>(u)
    }>
}"""
OPERATORS = sorted(name for domain, name in RULES if not domain)
NUMBERS = 0, 1, 2, 3, 5, -1, -2, -7, 4000, 1 << 20, 1 << 31, 1 << 41, -(1 << 62), (1 << 63) - 1
FLOATS = 0.0, -1.0, 1e-30, 1e9, 1e30, np.inf, np.nan


def damaged(model, rng):
    model = onnx.ModelProto.FromString(content := model.SerializeToString())
    graph = model.graph
    node, other = rng.choices(graph.node, k=2)
    tensor = rng.choice(graph.initializer) if graph.initializer else None
    match rng.randrange(9):
        case 0:
            node.op_type = rng.choice(OPERATORS)
            del node.attribute[rng.randrange(2) :]
        case 1 if node.input:
            node.input[rng.randrange(len(node.input))] = rng.choice([*other.input, ""])
        case 2 | 3:
            _change_an_attribute(node, rng)
        case 4 | 5 if tensor and tensor.data_type in (1, 6, 7):
            array = onnx.numpy_helper.to_array(tensor)
            tensor.CopyFrom(onnx.numpy_helper.from_array(with_odd_numbers(array, rng), tensor.name))
        case 6 if tensor:
            tensor.dims[:] = rng.sample([*tensor.dims, 1], len(tensor.dims))
            tensor.data_type = rng.choice([tensor.data_type, rng.randrange(30)])
        case 7 if graph.input:
            for size in rng.choice(graph.input).type.tensor_type.shape.dim:
                size.dim_value = rng.choice([size.dim_value, rng.choice(NUMBERS)])
        case _:
            content = bytearray(content)
            for _ in range(rng.randint(1, 3)):
                content[rng.randrange(min(1400, len(content)))] = rng.randrange(256)
            return bytes(content)
    return model.SerializeToString()


def with_odd_numbers(array, rng):
    array = array.copy()
    for _ in range(rng.randint(1, 2) if array.size else 0):
        number = rng.choice(FLOATS if array.dtype.kind == "f" else NUMBERS)
        with np.errstate(all="ignore"):
            array.flat[rng.randrange(array.size)] = np.array(number).astype(array.dtype)
    return array


def _change_an_attribute(node, rng):
    """One that it has, or one more that its operator declares."""
    declared = onnx.defs.get_schema(node.op_type).attributes if onnx.defs.has(node.op_type) else {}
    for name in rng.sample(sorted(declared), min(len(declared), rng.randrange(2))):
        if all(x.name != name for x in node.attribute):
            node.attribute.add(name=name, type=int(declared[name].type), ints=[1, 1])
    for attribute in rng.sample(list(node.attribute), min(1, len(node.attribute))):
        attribute.i, attribute.f = rng.choice(NUMBERS), rng.choice(FLOATS)
        if attribute.type == AttributeProto.INTS:
            numbers = [*attribute.ints, *[1] * (rng.random() < 0.2)]
            attribute.ints[:] = [rng.choice([n, n, rng.choice(NUMBERS)]) for n in numbers]
