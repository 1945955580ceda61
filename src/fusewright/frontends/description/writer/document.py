"""The top level of a description: its arguments, its target, its hints and its name."""

from __future__ import annotations

import hashlib
import itertools
import json
from collections.abc import Sequence
from typing import Any

from fusewright.errors import UnsupportedError
from fusewright.frontends.description.writer.builder import Builder, Json, Step, Tensor
from fusewright.frontends.description.writer.nodes import NodeWriter
from fusewright.graph.control import Bind, If, Loop, nested_in
from fusewright.graph.index import at_most, estimate, leaves_of, terms_of, volume
from fusewright.graph.nodes import Constant, Graph, Reduce, size_value
from fusewright.graph.signature import Failure, Requirement, Signature
from fusewright.graph.simplify import simplify

_LONGEST_NAME = 80
_EFFECTS, _FORGIVING = ("Assign", "Assert"), ("Gather", "TensorScatterAdd")
_CONSTRUCTS = {Loop: "a loop", If: "a branch", Bind: "a size that comes from data"}
_THREADS_A_BLOCK, _MOST_BLOCKS = 1024, 256
_ATTRIBUTE_TYPES = {bool: "bool", int: "int", float: "float", str: "str", list: "listInt"}


def write_description(graph: Graph, signature: Signature, process: str, target: Json) -> Json:
    for requirement in signature.requirements:
        if any(factor < 0 for product, factor in terms_of(requirement.size).items() if product):
            raise UnsupportedError(
                "it depends on the value of a size that differs between examples"
            )
    if any(port.dtype.kind == "c" for port in signature.ports):
        raise UnsupportedError("it takes or gives a complex array")
    graph = simplify(graph)
    if held := sorted({_CONSTRUCTS[type(node)] for node in nested_in(graph)}):
        raise UnsupportedError(f"descriptions cannot hold {' or '.join(held)}; export it instead")
    builder = Builder()
    inputs = [Tensor(f"input_{k}", x.shape, x.dtype) for k, x in enumerate(graph.inputs)]
    outputs = _write_graph(builder, graph, signature, inputs)
    steps = _needed(builder.steps, outputs)
    is_dynamic = not all(isinstance(size, int) for x in inputs for size in x.shape)
    spell = _Speller(builder, is_dynamic)
    body = {
        "composite": True,
        "version": 2,
        "process": process,
        "target_info": target,
        "input_desc": [[spell.tensor(x)] for x in inputs] or None,
        "output_desc": list(map(spell.tensor, outputs)),
        "op_desc": list(map(spell.step, steps)),
        **spell.sizes(),
        **({} if is_dynamic or process == "cpu" else _hints(steps, outputs)),
    }
    return {
        "op": _name(steps, body),
        "composite_graph": "fusewright",
        "id": 0,
        "platform": "AKG_V2" if is_dynamic else "AKG",
        **body,
    }


def _write_graph(
    builder: Builder, graph: Graph, signature: Signature, inputs: Sequence[Tensor]
) -> list[Tensor]:
    writer = NodeWriter(builder)
    for given, tensor in zip(graph.inputs, inputs, strict=True):
        writer.tensors[given] = builder.reshape(tensor, tensor.shape)
    updated = [node for _, node in graph.updates]
    made: dict[int, Tensor] = {}
    for k, node in enumerate(graph.outputs):
        if node not in updated:
            x = writer.whole(node)
            is_own = x.shape == node.shape and x not in (*inputs, *made.values())
            made[k] = x if is_own else builder.copy(x, node.shape)
    # An operator sees the assignments before it, so all values are worked out first.
    values = [builder.copy(x, x.shape) if x in inputs else x for x in map(writer.whole, updated)]
    _write_checks(writer, graph, signature)
    targets = [inputs[graph.inputs.index(target)] for target, _ in graph.updates]
    stores = [
        builder.op("Assign", pair, pair[0].shape) for pair in zip(targets, values, strict=True)
    ]
    return [made.get(k) or stores[updated.index(x)] for k, x in enumerate(graph.outputs)] or stores


def _write_checks(writer: NodeWriter, graph: Graph, signature: Signature) -> None:
    """A description takes any size that its operators do, so the graph's limits are asserted."""
    checks = list(zip(graph.checks, signature.failures, strict=True))
    is_forgiving = any(step.name in _FORGIVING for step in writer.builder.steps)
    extremes = [x for x in graph.nodes() if isinstance(x, Reduce) and x.reducer in ("max", "min")]
    filled = {s for x in extremes for k in x.axes for s in leaves_of(x.operands[0].shape[k])}
    needs = [x for x in signature.requirements if not at_most(0, x.size)]
    for symbol in signature.sources:
        # An empty axis does harm only where an element of it is picked.
        if symbol.least > 1 or (symbol.least and (is_forgiving or symbol in filled)):
            needs.append(Requirement(symbol - symbol.least, f"a size is below {symbol.least}"))
    checks += [(size_value(x.size) < 0, Failure(ValueError, x.message)) for x in needs]
    for is_failed, failure in checks:
        if not isinstance(is_failed, Constant) or is_failed.value:
            settings = {"error": failure.error.__name__, "message": failure.message}
            writer.builder.op("Assert", [writer.whole(~is_failed)], (1,), None, **settings)


def _needed(steps: list[Step], outputs: Sequence[Tensor]) -> list[Step]:
    live, kept = {x.name for x in outputs}, []
    for step in reversed(steps):
        if step.result.name in live or step.name in _EFFECTS:
            live.update(x.name for x in step.operands)
            kept.append(step)
    return kept[::-1]


class _Speller:
    def __init__(self, builder: Builder, is_dynamic: bool) -> None:
        self._builder, self._is_dynamic = builder, is_dynamic
        self._literals = itertools.count()

    def tensor(self, x: Tensor) -> Json:
        spelled: Json = {
            "tensor_name": x.name or f"literal_{next(self._literals)}",
            "shape": [size if isinstance(size, int) else -1 for size in x.shape],
            "data_type": x.dtype.name,
            "format": "DefaultFormat",
        }
        if not x.name:
            spelled["value"] = x.value
        if self._is_dynamic:
            spelled["symbolic_shape"] = list(map(self._builder.size_name, x.shape))
        return spelled

    def step(self, step: Step) -> Json:
        slots = itertools.count()
        attributes = [
            {"name": name, "value": value, "data_type": _ATTRIBUTE_TYPES[type(value)]}
            for name, value in step.attributes.items()
        ]
        return {
            "name": step.name,
            "attr": attributes or None,
            "impl_path": "",
            "input_desc": [
                [{"name": f"input_{next(slots)}", **self.tensor(x)} for x in group]
                for group in step.groups
            ],
            "output_desc": [{"name": "output_0", **self.tensor(step.result)}],
        }

    def sizes(self) -> Json:
        builder = self._builder
        formulas = {name: builder.formula(size) for size, name in list(builder.formulas.items())}
        return {"symbol_calc_expr": formulas} if formulas else {}


def _hints(steps: list[Step], outputs: Sequence[Tensor]) -> Json:
    """Parts that share no result may run side by side. Within one, stages meet at reductions."""
    parts: list[set[str]] = []
    for step in steps:
        read = {x.name for x in step.operands}
        joined = {step.result.name}.union(*(part for part in parts if part & read))
        parts = [*(part for part in parts if not part & read), joined]
    groups = [[x for x in outputs if x.name in part] for part in parts]
    if len(groups) > 1 and all(groups):
        elements = [max(estimate(volume(x.shape)) for x in group) for group in groups]
        hint = {
            "fusion_type": "block_fusion",
            "sub_graph": [[x.name for x in group] for group in groups],
            "core_num": [min(-(-count // _THREADS_A_BLOCK), _MOST_BLOCKS) for count in elements],
            "type_info": [],
        }
        return {"parallel_fusion": hint}
    read = {x.name for step in steps if step.name != "Reshape" for x in step.operands}
    cuts = [[s.result.name] for s in steps if s.name.startswith("Reduce") and s.result.name in read]
    return {"buffer_stitch": {"stitch_op": cuts}} if cuts else {}


def _name(steps: list[Step], body: Any) -> str:
    listed = "_".join(step.name for step in steps)
    if len(listed) > _LONGEST_NAME:
        listed = listed[:_LONGEST_NAME].rpartition("_")[0] + "_more"
    digest = hashlib.sha256(json.dumps(body, sort_keys=True).encode()).digest()
    return f"Fused_{listed}_{int.from_bytes(digest[:8])}"
