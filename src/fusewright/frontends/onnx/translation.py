"""Walks a model's graph, and turns each node into ours by a rule or by its function body."""

from __future__ import annotations

import graphlib
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, TensorProto

from fusewright.errors import FusewrightError, GraphError, UnsupportedError
from fusewright.frontends.onnx import limits
from fusewright.frontends.onnx.files import ModelError, Stored, Weight
from fusewright.frontends.onnx.interface import working_type
from fusewright.frontends.onnx.reader import Model, domain_of, name_of, opsets_of, schema_of
from fusewright.frontends.onnx.rules import RULES, Body, Rule, Site
from fusewright.frontends.onnx.trace import Trace
from fusewright.frontends.onnx.values import (
    Narrow,
    Tensor,
    Value,
    numpy_type,
    packed_bits,
    type_of,
    typed,
    values_of,
)
from fusewright.graph.index import Expr
from fusewright.graph.nodes import Node, View, constant
from fusewright.graph.printing import printable
from fusewright.graph.reductions import scatter
from fusewright.graph.views import reshape, take
from fusewright.operators.indexing import scatter_nd
from fusewright.operators.quantisation import unpack
from fusewright.operators.shapes import merge_axes

# What Python raises when a rule is given operands or attributes of the wrong number or kind.
_MISFITS = TypeError, ValueError, LookupError, AttributeError, ArithmeticError
# A model with more has some for each layer, such as its scales. As constants of the code they
# would keep equal layers from sharing their kernels.
_MOST_INLINED_SCALARS = 12


@dataclass(frozen=True)
class Scope:
    """`attributes` are those of the call of the function that is being expanded."""

    values: ChainMap[str, Value]
    opsets: Mapping[str, int]
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)
    path: str = ""
    depth: int = 0

    def read(self, name: str) -> Value:
        if name and name not in self.values:
            raise ModelError(f"nothing gives {name!r} a value")
        return self.values[name] if name else None


class Translator:
    def __init__(self, model: Model, trace: Trace) -> None:
        self.model, self.trace = model, trace
        self._count = 0
        self._stored: dict[tuple[Stored, int], Tensor] = {}

    def main(self, feeds: Mapping[str, Value]) -> list[Value]:
        return self._graph(self.model.proto.graph, Scope(ChainMap(), self.model.opsets), feeds)

    def _graph(self, graph: GraphProto, outer: Scope, given: Mapping[str, Value]) -> list[Value]:
        scope = replace(outer, values=outer.values.new_child())
        scalars = sum(not x.dims and x.data_type == TensorProto.FLOAT for x in graph.initializer)
        is_calibrated = scalars > _MOST_INLINED_SCALARS
        scope.values.update({x.name: self._tensor(x, is_calibrated) for x in graph.initializer})
        scope.values.update({x.values.name: self._sparse(x) for x in graph.sparse_initializer})
        scope.values.update(given)
        return self._nodes(graph.node, scope, [port.name for port in graph.output])

    def _nodes(self, nodes: Sequence[NodeProto], scope: Scope, wanted: list[str]) -> list[Value]:
        if scope.depth > limits.NESTING:
            raise ModelError(f"graphs and functions are nested more than {limits.NESTING} deep")
        for node in _needed(nodes, wanted):
            self._count += 1
            if self._count > limits.NODES:
                raise ModelError(f"the model has more than {limits.NODES} nodes, once expanded")
            place = scope.path + printable(f"{node.op_type} {name_of(node)!r}")
            try:
                results = self._node(node, scope, place)
            except FusewrightError as error:
                raise error if hasattr(error, "place") else _placed(error, place) from None
            except _MISFITS as error:
                reason = f"its inputs or attributes do not fit the operator ({error!s:.200})"
                raise _placed(GraphError(reason), place) from error
            scope.values.update(zip(node.output, results, strict=False))
        return [scope.read(name) for name in wanted]

    def _node(self, node: NodeProto, scope: Scope, place: str) -> Sequence[Value]:
        inputs, domain = [scope.read(name) for name in node.input], domain_of(node)
        attributes = {}
        for x in node.attribute:
            if not x.ref_attr_name or x.ref_attr_name in scope.attributes:
                attributes[x.name] = scope.attributes[x.ref_attr_name] if x.ref_attr_name else x
        inner = replace(scope, path=f"{place} > ", depth=scope.depth + 1)
        if function := self.model.functions.get((node.domain, node.op_type, node.overload)):
            return self._call(function, node, inputs, attributes, inner)
        opset = scope.opsets.get(domain, 0)
        schema, found = schema_of(domain, node.op_type, opset), RULES.get((domain, node.op_type))
        declared = _declared(schema, attributes) if schema and (attributes or not found) else {}

        def translated(operands: list[Value]) -> Sequence[Value]:
            if found:
                settings = {name: self._attribute(x, inner) for name, x in attributes.items()}
                self.trace.place = place
                site = Site(self.trace, opset, len(node.output))
                return [self._noted(x, place) for x in _apply(found, site, operands, settings)]
            if schema is None:
                raise UnsupportedError("the operator is not supported")
            body = _function_body(schema, opset, node, operands, attributes)
            return self._call(body, node, operands, declared | attributes, inner)

        try:
            return translated(inputs)
        except GraphError as error:
            # Where a formula for a size is not enough, the node is compiled for the sizes at hand.
            is_static = all(isinstance(x.size, int) for value in inputs for x in nodes_in(value))
            if is_static or self.trace.sizes.is_guessing or hasattr(error, "place"):
                raise
            return translated([*map(self._with_fixed_shape, inputs)])

    def _with_fixed_shape(self, value: Value) -> Value:
        if isinstance(value, Node | Narrow):
            x, sizes = values_of(value), self.trace.sizes
            return typed(sizes.conform(x, [*map(sizes.fixed, x.shape)]), type_of(value))
        return value

    def _call(
        self,
        function: FunctionProto,
        node: NodeProto,
        inputs: Sequence[Value],
        attributes: Mapping[str, AttributeProto],
        scope: Scope,
    ) -> list[Value]:
        given = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        inner = replace(
            scope,
            values=ChainMap(given),
            opsets={**scope.opsets, **opsets_of(function.opset_import)},
            attributes={**{x.name: x for x in function.attribute_proto}, **attributes},
        )
        pairs = zip(function.output, node.output, strict=False)
        return self._nodes(function.node, inner, [own if name else "" for own, name in pairs])

    def _attribute(self, attribute: AttributeProto, scope: Scope) -> Any:
        match attribute.type:
            case AttributeProto.TENSOR:
                return self._tensor(attribute.t)
            case AttributeProto.SPARSE_TENSOR:
                return self._sparse(attribute.sparse_tensor)
            case AttributeProto.STRING:
                return attribute.s.decode()
            case AttributeProto.STRINGS:
                return [text.decode() for text in attribute.strings]
            case AttributeProto.GRAPH:
                return self._body(attribute, scope)
        return onnx.helper.get_attribute_value(attribute)

    def _body(self, attribute: AttributeProto, scope: Scope) -> Body:
        graph = attribute.g

        def run(inputs: Sequence[Value], label: str) -> list[Value]:
            given = dict(zip((port.name for port in graph.input), inputs, strict=True))
            place = self.trace.place
            try:
                return self._graph(graph, replace(scope, path=scope.path + label), given)
            finally:
                self.trace.place = place

        read = [scope.values[name] for name in _read_by(graph) if name in scope.values]
        return Body(run, len(graph.output), [x for value in read for x in nodes_in(value)])

    def _tensor(self, tensor: TensorProto, is_calibrated: bool = False) -> Tensor:
        weight, dtype = self.model.weight(tensor), numpy_type(tensor.data_type)
        key = (weight, tensor.data_type) if isinstance(weight, Stored) else None
        if key in self._stored:
            return self._stored[key]
        bits, working = packed_bits(tensor.data_type), working_type(dtype)
        if working == dtype:
            values = self.trace.weight(weight, not (is_calibrated and _seems_measured(weight)))
        else:
            values = self.trace.weight(weight.view(np.dtype(np.uint8)))
            if bits:
                values = unpack(values, bits, int(np.prod(tensor.dims)), working.kind == "i")
            if working.kind == "f":
                table = np.arange(1 << (bits or 8), dtype=np.uint8).view(dtype).astype(working)
                values = take(self.trace.weight(table), values, 0)
        made = typed(reshape(values, tuple(tensor.dims)), dtype)
        return self._stored.setdefault(key, made) if key else made

    def _sparse(self, tensor: onnx.SparseTensorProto) -> Tensor:
        values, places = (values_of(self._tensor(x)) for x in (tensor.values, tensor.indices))
        if not tensor.dims or min(tensor.dims) < 0:
            raise ModelError(f"the tensor {tensor.values.name!r} has no valid shape")
        zeros = constant(0, values.dtype, tuple(tensor.dims))
        if places.rank > 1:
            return scatter_nd(None, zeros, places, values)
        return reshape(
            scatter(None, merge_axes(zeros, 0, zeros.rank), places, values, 0), zeros.shape
        )

    def _noted(self, value: Value, place: str) -> Value:
        for x in nodes_in(value):
            size = x.size if all(isinstance(n, int) for n in x.shape) else _fixed_part(x)
            if x.rank > limits.RANK or not isinstance(size, int) or size > limits.ELEMENTS:
                raise GraphError("its result has too many dimensions or elements")
            computed = x.operands[0] if isinstance(x, View) else x
            if computed.operands:
                self.trace.origins.setdefault(computed, place)
        return value


def nodes_in(value: Value) -> tuple[Node, ...]:
    return value if isinstance(value, tuple) else () if value is None else (values_of(value),)


def _seems_measured(weight: Weight) -> bool:
    """Whether it may be a scale or a zero point. A round number may simplify a formula."""
    if isinstance(weight, Stored) or weight.size != 1:
        return False
    if weight.dtype == np.float32:
        return bool(weight.view(np.uint32).item() & 0xFFFF)
    return weight.dtype in (np.int8, np.uint8) and bool(weight.item())


def _fixed_part(x: Node) -> int | None:
    """The product of the dimensions that are numbers. None if the formulas have grown too long."""
    if sum(len(size.key) for size in x.shape if isinstance(size, Expr)) > limits.SIZE_TEXT:
        return None
    return int(np.prod([max(size, 1) for size in x.shape if isinstance(size, int)], dtype=object))


def _placed(error: FusewrightError, place: str) -> FusewrightError:
    made = type(error)(f"{place}: {error}")
    vars(made)["place"] = place
    return made


def _apply(
    rule: Rule, site: Site, inputs: list[Value], settings: Mapping[str, Any]
) -> Sequence[Value]:
    while inputs and inputs[-1] is None:
        inputs = inputs[:-1]
    narrow = next((x for x in inputs if isinstance(x, Narrow)), None)
    if narrow and rule.narrow == "refused":
        raise UnsupportedError(f"it does not take {narrow.dtype}")
    if narrow and rule.narrow == "moved":
        inputs = [x.values if isinstance(x, Narrow) else x for x in inputs]
    made = rule.function(site, *inputs, **settings)
    results = made if isinstance(made, list) else [made]
    if narrow and rule.narrow == "moved":
        return [Narrow(x, narrow.dtype) for x in results]
    return results


def _declared(schema: Any, attributes: Mapping[str, AttributeProto]) -> dict[str, AttributeProto]:
    """Checks the attributes, and gives the defaults."""
    declared = schema.attributes
    for name, attribute in attributes.items():
        if name not in declared or attribute.type != int(declared[name].type):
            raise ModelError(f"its attribute {name!r} is unknown, or of the wrong type")
    return {name: x.default_value for name, x in declared.items() if x.default_value.type}


def _function_body(
    schema: Any,
    opset: int,
    node: NodeProto,
    inputs: Sequence[Value],
    attributes: Mapping[str, AttributeProto],
) -> FunctionProto:
    """ONNX's own definition of an operator by others, which may depend on the types."""

    def newest(versions: Sequence[int]) -> int:
        return max((version for version in versions if version <= opset), default=min(versions))

    if not schema.min_input <= len(inputs) <= schema.max_input:
        raise ModelError(f"it cannot take {len(inputs)} inputs")
    if schema.has_function:
        text = schema.get_function_with_opset_version(newest(schema.function_opset_versions))
    elif schema.has_context_dependent_function:
        call = NodeProto(op_type=node.op_type, input=node.input, output=node.output)
        for name, attribute in attributes.items():
            call.attribute.append(attribute)
            call.attribute[-1].name = name
        version = newest(schema.context_dependent_function_opset_versions)
        try:
            text = schema.get_context_dependent_function_with_opset_version(
                version, call.SerializeToString(), [_type(x).SerializeToString() for x in inputs]
            )
        except (RuntimeError, onnx.shape_inference.InferenceError) as error:
            raise GraphError(f"{error!s:.200}") from None
    else:
        text = b""
    if not text:
        raise GraphError("ONNX does not define it for these inputs and attributes")
    body: FunctionProto = FunctionProto.FromString(text)
    return body


def _type(value: Value) -> onnx.TypeProto:
    if value is None or isinstance(value, tuple):
        element = _type(value[0]) if value else onnx.TypeProto()
        return element if value is None else onnx.helper.make_sequence_type_proto(element)
    shape = [size if isinstance(size, int) else None for size in values_of(value).shape]
    element_type = onnx.helper.np_dtype_to_tensor_dtype(type_of(value))
    return onnx.helper.make_tensor_type_proto(element_type, shape)


def _read_by(graph: GraphProto) -> Iterator[str]:
    yield from (port.name for port in graph.output)
    for node in graph.node:
        yield from _reads(node)


def _reads(node: NodeProto) -> list[str]:
    """With the names that its subgraphs use."""
    bodies = (x.g for x in node.attribute if x.type == AttributeProto.GRAPH)
    return [*node.input, *(name for body in bodies for name in _read_by(body))]


def _needed(nodes: Sequence[NodeProto], wanted: Sequence[str]) -> list[NodeProto]:
    """Those that lead to the wanted names. A file need not list them in order."""
    nodes = list(nodes)
    makers = {name: k for k, node in enumerate(nodes) for name in node.output if name}
    sources: dict[int, list[int]] = {}
    pending = [makers[name] for name in wanted if name in makers]
    while pending:
        if (k := pending.pop()) not in sources:
            # A subgraph may have a name of its own that this node gives to a result too.
            names = {*_reads(nodes[k])} - ({*nodes[k].output} - {*nodes[k].input})
            sources[k] = sorted(makers[name] for name in names if name in makers)
            pending += sources[k]
    if all(makers.get(name, -1) < k for k in sources for name in nodes[k].input):
        return [nodes[k] for k in sorted(sources)]
    try:
        return [nodes[k] for k in graphlib.TopologicalSorter(sources).static_order()]
    except graphlib.CycleError:
        raise ModelError("the nodes of a graph form a cycle") from None
