"""Writes kernel descriptions for tests.

d = Writer()
x = d.input([4, "s0"])  # a string is a size known at launch
y = d.op("ReduceSum", d.op("Mul", x, 2.0), shape=[4], axis=[1])
description = d.finish(y)
"""

import numpy as np

from fusewright.frontends.description import read_description
from fusewright.graph.signature import Echo
from fusewright.reference.interpreter import interpret


def tensor(name, shape, dtype, format="DefaultFormat"):
    desc = {
        "tensor_name": name,
        "shape": [-1 if isinstance(size, str) else size for size in shape],
        "data_type": str(dtype),
        "format": format,
    }
    if any(isinstance(size, str) for size in shape):
        desc["symbolic_shape"] = [str(size) for size in shape]
    return desc


class Writer:
    def __init__(self, name="Fused_test", **top_level):
        self.top_level = {"op": name, "composite": True, "process": "cpu", "version": 2} | top_level
        self.inputs, self.steps = [], []

    def input(self, shape, dtype="float32", format="DefaultFormat", name=None):
        self.inputs.append(tensor(name or f"input_{len(self.inputs)}", shape, dtype, format))
        return self.inputs[-1]

    def op(self, name, *operands, shape=None, dtype=None, format="DefaultFormat", **attributes):
        """The result is like the first tensor operand, unless told otherwise.

        A number is a literal of that operand's type, and a list one of int64.
        """
        first = next((x for x in operands if isinstance(x, dict)), {})
        like = first.get("data_type", dtype)
        number = len(self.steps)
        result = tensor(f"output_{number}", shape or [], dtype or like, format)
        if shape is None:
            result |= {key: first[key] for key in ("shape", "symbolic_shape") if key in first}
        groups = [[_operand(x, f"literal_{number}_{k}", like)] for k, x in enumerate(operands)]
        attr = [{"name": key, "value": value} for key, value in attributes.items()] or None
        self.steps.append(
            {"name": name, "attr": attr, "input_desc": groups, "output_desc": [result]}
        )
        return result

    def finish(self, *outputs):
        inputs = [[x] for x in self.inputs] or None
        body = {"input_desc": inputs, "output_desc": list(outputs), "op_desc": self.steps}
        return self.top_level | body


def _operand(x, name, dtype):
    if isinstance(x, dict):
        return x
    shape, dtype = ([len(x)], "int64") if isinstance(x, list) else ([1], dtype)
    return tensor(name, shape, dtype) | {"value": x}


def interpreted(description):
    """Like `fusewright.build`, but in NumPy, and with no check of the arguments."""
    read = read_description(description)
    signature = read.signature

    def kernel(*inputs):
        arguments = [np.stack([x.real, x.imag], -1) if x.dtype.kind == "c" else x for x in inputs]
        outputs, updates, _ = interpret(read.graph, arguments)
        for position, value in zip(signature.written, updates, strict=True):
            inputs[position][...] = value
        return tuple(
            inputs[slot.input] if isinstance(slot, Echo) else _as_port(outputs.pop(0), slot)
            for slot in signature.results
        )

    return kernel


def _as_port(array, port):
    return array.view(port.dtype)[..., 0] if port.dtype.kind == "c" else array
