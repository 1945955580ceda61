"""Builds a description's graph, one operator after another."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from difflib import get_close_matches

from fusewright.errors import FusewrightError, GraphError, UnsupportedError
from fusewright.frontends.description.batch import with_batch
from fusewright.frontends.description.operation import Indices, Operation
from fusewright.frontends.description.registry import Operator
from fusewright.frontends.description.schema import Document, Step, Tensor, number_of, quoted
from fusewright.frontends.description.sizes import Sizes, check_volume
from fusewright.frontends.description.source import (
    DescriptionLike,
    Source,
    load_description,
    read_document,
)
from fusewright.frontends.description.table import OPERATORS
from fusewright.graph.nodes import Graph, Input, Node, View, cast, constant, parameter
from fusewright.graph.signature import Echo, Failure, Port, Signature
from fusewright.graph.views import concatenate
from fusewright.targets.reproducer import reproduced_by


@dataclass(frozen=True)
class Description:
    source: Source
    document: Document
    graph: Graph
    signature: Signature
    indices: Mapping[str, Indices]  # by tensor name

    @property
    def is_built_in(self) -> bool:
        """Whether the graph follows from the text alone, with no operator of the user's own."""
        operators = _operators_of(self.source)
        return all(operators[step.name].is_built_in for step in self.document.steps)

    @property
    def enable_atomic_add(self) -> bool:
        """Whether the caller has promised to zero the destination of every sum."""
        steps = self.document.steps
        unmarked = [step.name for step in steps if not step.attributes.get("enable_atomic_add")]
        return len(unmarked) < len(steps) and "ReduceSum" not in unmarked


def with_operators(source: Source) -> Source:
    """The same description, meaning in any process and at any time what it means here and now."""
    registered = {name: row for name, row in _operators_of(source).items() if not row.is_built_in}
    if not registered:
        return source
    named = registered.keys() & {step.name for step in read_document(source).steps}
    return replace(source, operators={name: registered[name] for name in sorted(named)})


def _operators_of(source: Source) -> dict[str, Operator]:
    return {**OPERATORS, **source.operators}


def read_description(description: DescriptionLike, target: str = "cpu") -> Description:
    """`target` chooses among the implementations of registered operators."""
    source = load_description(description)
    document = read_document(source)
    reader = _Reader(document, target, _operators_of(source))
    command = f"fusewright explain --target {target}"
    try:
        with reproduced_by(command, ".json", lambda _: source.content):
            return Description(source, document, *reader.read(), reader.indices)
    except FusewrightError as error:
        raise type(error)(f"{source.name}: {reader.sizes.place}: {error}") from None


class _Reader:
    def __init__(self, document: Document, target: str, operators: Mapping[str, Operator]) -> None:
        self.document, self.target, self.operators = document, target, operators
        self.sizes = Sizes(document.symbol_calc_expr or {})
        self.values: dict[str, Node] = {}  # by tensor name, as of the operator being read
        self.types: dict[str, str] = {}
        self.echoes: dict[str, str] = {}  # from a fake output to the tensor that it stands for
        self.origins: dict[Node, str] = {}
        self.checks: dict[Node, Failure] = {}
        self.indices: dict[str, Indices] = {}

    def read(self) -> tuple[Graph, Signature]:
        document, sizes = self.document, self.sizes
        sizes.place = "input_desc"
        inputs = tuple(self._input(tensor) for tensor in document.inputs)
        ports = tuple(map(_port, document.inputs, inputs))
        sizes.check_input_formulas()
        for number, step in enumerate(document.steps):
            self._operate(number, step)
        sizes.place = "output_desc"
        outputs, results = self._outputs({port.name: k for k, port in enumerate(ports)})
        final = [self.values[port.name] for port in ports]
        written = tuple(k for k, value in enumerate(final) if value is not inputs[k])
        if not results and not written:
            raise GraphError("the kernel has no output")
        updates = tuple((inputs[k], final[k]) for k in written)
        graph = Graph(inputs, outputs, updates, tuple(self.checks), self.origins)
        requirements = tuple(sizes.requirements.values())
        failures = tuple(self.checks.values())
        signature = Signature(document.op, ports, results, written, requirements, failures)
        if document.dynamic_input_index:
            sizes.place = "dynamic_input_index"
            return with_batch(graph, signature, document.dynamic_input_index, sizes)
        return graph, signature

    def _input(self, tensor: Tensor) -> Input:
        node = parameter((*self.sizes.input_shape(tensor), *tensor.parts), tensor.dtype)
        self._define(tensor, node, tensor.tensor_name)
        return node

    def _outputs(self, inputs: dict[str, int]) -> tuple[tuple[Node, ...], tuple[Port | Echo, ...]]:
        outputs: list[Node] = []
        results: list[Port | Echo] = []
        for tensor in self.document.output_desc:
            target = self.echoes.get(tensor.tensor_name)
            if target in inputs:
                results.append(Echo(tensor.tensor_name, inputs[target]))
            else:
                outputs.append(self._tensor(tensor))
                results.append(_port(tensor, outputs[-1]))
        return tuple(outputs), tuple(results)

    def _operate(self, number: int, step: Step) -> None:
        row = self.operators.get(step.name)
        made = ", ".join(quoted(tensor.tensor_name) for tensor in step.output_desc[:3])
        self.sizes.place = f"operator {number} ({step.name if row else '?'}, making {made})"
        if row is None:
            similar = get_close_matches(step.name[:100], self.operators, 1, 0.75)
            hint = f"; did you mean {similar[0]}?" if similar else ""
            raise UnsupportedError(f"unknown operator {quoted(step.name)}{hint}")
        if not step.output_desc:
            raise GraphError("has no output")
        tensors, constants = row.sort_operands(step.inputs)
        for tensor in (*tensors, *step.output_desc):
            if tensor.parts and not row.takes_complex:
                raise UnsupportedError(f"cannot work on the complex {tensor.label}")
        op = Operation(self.document, step, number, self.sizes, tensors, constants, self.target)
        built = row.build(op, *map(self._operand, tensors))
        results = [built] if isinstance(built, Node) else built
        if len(results) != len(step.output_desc):
            raise GraphError(f"has {len(results)} outputs, not {len(step.output_desc)}")
        self.checks |= op.checks
        self.indices |= {tensors[k].tensor_name: meaning for k, meaning in op.indices.items()}
        for position, value in op.stores.items():
            self.values[self._target(tensors[position])] = value
            self._note(value, f"{step.name} {op.result.tensor_name}")
        for position, (tensor, node) in enumerate(zip(step.output_desc, results, strict=True)):
            if position in op.echoes:  # its declared shape is a dummy
                self.echoes[tensor.tensor_name] = self._target(tensors[op.echoes[position]])
            else:
                node = self.sizes.as_declared(node, tensor)
            self._define(tensor, cast(node, tensor.dtype), f"{step.name} {tensor.tensor_name}")

    def _target(self, tensor: Tensor) -> str:
        """The name under which an assignment to this tensor is kept."""
        if tensor.value is not None:
            raise GraphError(f"cannot assign to the constant {tensor.label}")
        return self.echoes.get(tensor.tensor_name, tensor.tensor_name)

    def _define(self, tensor: Tensor, node: Node, origin: str) -> None:
        if tensor.tensor_name in self.values:
            raise GraphError(f"{tensor.label} is defined twice")
        self.values[tensor.tensor_name], self.types[tensor.tensor_name] = node, tensor.data_type
        check_volume(node.shape)
        self._note(node, origin)

    def _note(self, result: Node, origin: str) -> None:
        """Records where the new nodes come from, and keeps those that need memory in bounds."""
        stack = [result]
        while stack:
            if (node := stack.pop()) not in self.origins:
                self.origins[node] = origin
                stack.extend(node.operands)
                if node.shape != result.shape and not isinstance(node, View):
                    check_volume(node.shape)

    def _operand(self, tensor: Tensor) -> Node:
        return self._tensor(tensor) if tensor.value is None else self._literal(tensor)

    def _tensor(self, tensor: Tensor) -> Node:
        name = tensor.tensor_name
        if name not in self.values:
            raise GraphError(f"{tensor.label} is not defined")
        if tensor.data_type != self.types[name]:
            raise GraphError(
                f"{tensor.label} is {self.types[name]}, not {quoted(tensor.data_type)}"
            )
        node = self.values[name]
        return node if name in self.echoes else self.sizes.as_declared(node, tensor)

    def _literal(self, tensor: Tensor) -> Node:
        value, dtype = tensor.value, tensor.dtype
        assert value is not None
        if isinstance(value, tuple):
            parts = [constant(number, dtype, (1,)) for number in value]
            joined = concatenate([constant(0, dtype, (0,)), *parts], 0)
            return self.sizes.as_declared(joined, tensor)
        shape = [1 if size is None else size for size in self.sizes.declared(tensor)]
        value = number_of(dtype, value, tensor.label)
        node = constant(value, dtype, (*shape, 1) if tensor.parts else shape)
        return concatenate([node, constant(0, dtype, node.shape)], -1) if tensor.parts else node


def _port(tensor: Tensor, node: Node) -> Port:
    return Port(tensor.tensor_name, tensor.array_dtype, node.shape[: node.rank - len(tensor.parts)])
