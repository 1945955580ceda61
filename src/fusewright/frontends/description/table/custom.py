"""The operator that carries its own source code."""

from __future__ import annotations

import re

from fusewright.errors import GraphError, UnsupportedError
from fusewright.frontends.description.hybrid import apply_function, parse_function
from fusewright.frontends.description.operation import Operation
from fusewright.frontends.description.registry import operator
from fusewright.frontends.description.schema import quoted
from fusewright.graph.index import coordinates
from fusewright.graph.nodes import Node, View


@operator("Custom", "x*", "the function in `func_source_str`, written in the hybrid language")
def custom(op: Operation, *operands: Node) -> list[Node]:
    language = op.setting("func_type", str, "hybrid")
    if language != "hybrid":
        raise UnsupportedError(
            f"func_type {quoted(language)} is not supported, since it means running foreign code; "
            "write the operator in the hybrid language, or use register_op"
        )
    if op.flag("autodiff"):
        raise UnsupportedError("autodiff is not supported; write the gradient as a function too")
    function = parse_function(op.setting("func_source_str", str), op.setting("func_name", str, ""))
    names, others = function.parameters[: len(operands)], function.parameters[len(operands) :]
    if len(set(names)) < len(operands):
        raise GraphError(f"{function.name} cannot take {len(operands)} operands")
    arguments = dict(zip(names, _by_tensor(op, operands), strict=True))
    results, changed, shapes = apply_function(function, arguments, _attributes(op, others))
    for shape in dict.fromkeys(shapes):
        op.sizes.require_countable(shape)
    for k, name in enumerate(names):
        if name in changed and op.tensors[k].value is None:
            op.stores[k] = changed[name]
    for output, k in _pairs(op.setting("inplace_assign_output", str, "")):
        if not (0 <= output < len(results) and 0 <= k < len(operands)):
            raise GraphError(f"inplace_assign_output: there is no output {output} or input {k}")
        op.echoes[output] = k
        op.store(k, operands[k], results[output])
    return results


def _by_tensor(op: Operation, operands: tuple[Node, ...]) -> list[Node]:
    """Operands are one node exactly where they are one tensor, whose writes both must see."""
    nodes: dict[object, Node] = {}
    for tensor, x in zip(op.tensors, operands, strict=True):
        is_taken = x in nodes.values()
        alias = View(x.shape, x.dtype, (x,), coordinates(x.shape)) if is_taken else x
        nodes.setdefault((tensor.tensor_name, tensor.value, x.shape), alias)
    pairs = zip(op.tensors, operands, strict=True)
    return [nodes[tensor.tensor_name, tensor.value, x.shape] for tensor, x in pairs]


def _attributes(op: Operation, parameters: list[str]) -> dict[str, object]:
    """By name where `attr_names` has the parameters' names, and else in its order."""
    listed = op.attributes.get("attr_names") or []
    names = [listed] if isinstance(listed, str) else op.setting("attr_names", list[str], [])
    pairs = zip(names if set(names) <= set(parameters) else parameters, names, strict=False)
    return {parameter: op.attributes[name] for parameter, name in pairs if name in op.attributes}


def _pairs(text: str) -> list[tuple[int, int]]:
    words = text.split()
    if len(words) % 2 or not all(re.fullmatch("-?[0-9]{1,9}", word) for word in words):
        raise GraphError(f"inplace_assign_output must be pairs of numbers, not {quoted(text)}")
    pairs = zip(map(int, words[::2]), map(int, words[1::2]), strict=True)
    return [(output, k) for output, k in pairs if k != -1]
