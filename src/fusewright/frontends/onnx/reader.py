"""Parses a model, and refuses one that is damaged or has operators that we lack."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, TensorProto

from fusewright.errors import UnsupportedError
from fusewright.frontends.onnx import limits
from fusewright.frontends.onnx.files import OWN, ModelError, ModelFiles, Stored, Weight
from fusewright.frontends.onnx.interface import Interface, ModelMetadata, NodeArg
from fusewright.frontends.onnx.rules import RULES
from fusewright.frontends.onnx.values import numpy_type, packed_bits
from fusewright.frontends.onnx.wire import without_weights

_NODES_LISTED = 5  # of each operator that is refused


class Model:
    """A parsed model, whose large tensors are still in its files."""

    def __init__(self, files: ModelFiles) -> None:
        self.files = files
        try:
            with files[OWN].mapped(0, files[OWN].size) as content:
                self.proto = onnx.ModelProto.FromString(without_weights(content))
        except (ModelError, DecodeError, UnicodeError) as error:
            raise ModelError(f"cannot read {files.name}: {error}") from None
        if not self.proto.graph.output or not self.proto.opset_import:
            raise ModelError(f"cannot read {files.name}: it has no outputs, or names no opset")
        self.opsets = opsets_of(self.proto.opset_import)
        self.functions = {(x.domain, x.name, x.overload): x for x in self.proto.functions}

    def interface(self) -> Interface:
        self._refuse_unknown()
        proto, graph = self.proto, self.proto.graph
        given = {tensor.name for tensor in graph.initializer}
        given |= {tensor.values.name for tensor in graph.sparse_initializer}
        if len({port.name for port in graph.input}) < len(graph.input):
            raise ModelError(f"{self.files.name} has two inputs of one name")
        texts = proto.producer_name, graph.name, graph.doc_string, proto.domain, proto.doc_string
        properties = {str(entry.key): str(entry.value) for entry in proto.metadata_props}
        stored = (x for x in self._tensors() if x.data_location == TensorProto.EXTERNAL)
        return Interface(
            tuple(_port(x) for x in graph.input if x.name not in given),
            tuple(_port(x) for x in graph.input if x.name in given),
            tuple(map(_port, graph.output)),
            ModelMetadata(*texts, proto.model_version, properties),
            tuple(sorted({self._stored(tensor).location for tensor in stored} - {OWN})),
        )

    def weight(self, tensor: TensorProto) -> Weight:
        """Elements of fewer than 8 bits stay packed, as a row of bytes."""
        if tensor.data_location == TensorProto.EXTERNAL:
            return self._stored(tensor)
        dtype, shape = _layout(tensor)
        try:
            if not packed_bits(tensor.data_type):
                return onnx.numpy_helper.to_array(tensor)
            octets = tensor.raw_data or bytes(iter(tensor.int32_data))
            return np.frombuffer(octets, dtype).reshape(shape)
        except (ValueError, TypeError) as error:
            raise ModelError(f"the tensor {tensor.name!r} is damaged: {error}") from None

    def _stored(self, tensor: TensorProto) -> Stored:
        entries = {entry.key: str(entry.value) for entry in tensor.external_data}
        offset, location = entries.get("offset", "0"), entries.get("location")
        if location is None or not (offset.isdecimal() and len(offset) < 20):
            raise ModelError(f"the tensor {tensor.name!r} does not say where its data lies")
        stored = Stored(location, int(offset), *_layout(tensor))
        is_whole = entries.get("length", str(stored.nbytes)) == str(stored.nbytes)
        if not is_whole or stored.offset + stored.nbytes > self.files[location].size:
            raise ModelError(f"the data of the tensor {tensor.name!r} does not fit its shape")
        return stored

    def _tensors(self) -> Iterator[TensorProto]:
        yield from self.proto.graph.initializer
        for node, _ in self._nodes():
            for attribute in node.attribute:
                if attribute.type == AttributeProto.TENSOR:
                    yield attribute.t
                elif attribute.type == AttributeProto.GRAPH:
                    yield from attribute.g.initializer

    def _nodes(self) -> Iterator[tuple[NodeProto, Mapping[str, int]]]:
        """Those of the graph, its subgraphs and the functions that they call, with their opsets."""
        pending: list[tuple[GraphProto | FunctionProto, Mapping[str, int]]]
        pending, uncalled = [(self.proto.graph, self.opsets)], dict(self.functions)
        while pending:
            body, opsets = pending.pop()
            for node in body.node:
                yield node, opsets
                pending += [(x.g, opsets) for x in node.attribute if x.type == AttributeProto.GRAPH]
                if function := uncalled.pop((node.domain, node.op_type, node.overload), None):
                    pending.append((function, {**opsets, **opsets_of(function.opset_import)}))

    def _refuse_unknown(self) -> None:
        unknown: dict[str, list[str]] = defaultdict(list)
        for node, opsets in self._nodes():
            if (node.domain, node.op_type, node.overload) not in self.functions:
                domain = domain_of(node)
                if name := _lacking(domain, node.op_type, opsets.get(domain, 0)):
                    unknown[name].append(name_of(node))
        parts = [
            f"{operator} (at {', '.join(map(repr, nodes[:_NODES_LISTED]))}"
            + (f" and {len(nodes) - _NODES_LISTED} more)" if nodes[_NODES_LISTED:] else ")")
            for operator, nodes in unknown.items()
        ]
        if parts:
            listed = "; ".join(parts)
            raise UnsupportedError(f"{self.files.name} has unsupported operators: {listed}")


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(entry): entry.version for entry in imports}


def domain_of(proto: NodeProto | onnx.OperatorSetIdProto) -> str:
    return "" if proto.domain == "ai.onnx" else proto.domain


def name_of(node: NodeProto) -> str:
    """A node without a name goes by its first output."""
    return str(node.name or next(iter(node.output), ""))[:200]


@functools.lru_cache(1024)
def schema_of(domain: str, operator: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(operator, opset, domain)
    except (onnx.defs.SchemaError, TypeError):  # the latter for a name that is no text
        return None


@functools.lru_cache(1024)
def _lacking(domain: str, operator: str, opset: int) -> str | None:
    """The operator's name, unless a rule or a function defines it in this opset."""
    name = ascii(f"{domain}.{operator}" if domain else operator)[1:-1][:200]
    schema, found = schema_of(domain, operator, opset), RULES.get((domain, operator))
    if not domain and opset > onnx.defs.onnx_opset_version():
        return f"{name} of opset {opset}, which is newer than the onnx package"
    if found:
        return None if opset >= found.since else f"{name} of opset {opset}"
    has_body = schema and (schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]
    return None if has_body else name


def _layout(tensor: TensorProto) -> tuple[np.dtype[Any], tuple[int, ...]]:
    dtype, shape = numpy_type(tensor.data_type), tuple(tensor.dims)
    count = math.prod(max(size, 1) for size in shape[: limits.RANK])
    if len(shape) > limits.RANK or min(shape, default=0) < 0 or count > limits.ELEMENTS:
        raise ModelError(f"the tensor {tensor.name!r} has a shape that is negative or too large")
    if bits := packed_bits(tensor.data_type):
        return np.dtype(np.uint8), (-(-math.prod(shape) * bits // 8),)
    return dtype, shape


def _port(value: onnx.ValueInfoProto) -> NodeArg:
    if not value.type.HasField("tensor_type"):
        raise UnsupportedError(f"{value.name!r} is no tensor, which an input or output must be")
    tensor = value.type.tensor_type
    shape = [
        x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else x.dim_param or None
        for x in tensor.shape.dim[: limits.RANK + 1]
    ]
    if len(shape) > limits.RANK:
        raise ModelError(f"{value.name!r} has more than {limits.RANK} dimensions")
    try:
        dtype = numpy_type(tensor.elem_type)
    except UnsupportedError as error:
        raise UnsupportedError(f"{value.name!r}: {error}") from None
    kind = TensorProto.DataType.Name(tensor.elem_type).lower()
    return NodeArg(value.name, f"tensor({kind})", shape, dtype, tensor.HasField("shape"))
