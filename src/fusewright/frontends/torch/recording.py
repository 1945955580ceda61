"""Traces a piece in a single pass, if it needs no gradients and writes no argument.

AOTAutograd runs a piece two or three times, under several wrappers, to learn of its writes, views
and gradients. Most pieces of a model in inference have none, and are recorded here instead.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._decomp import _should_decompose_because_unsafe_op
from torch._dispatch.python import enable_python_dispatcher
from torch._functorch._aot_autograd import descriptors
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor, autograd_would_have_decomposed
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass

from fusewright.frontends.torch.cutting import allows_cuts
from fusewright.frontends.torch.decompositions import decompositions
from fusewright.frontends.torch.kinds import base_of, size_by_formula
from fusewright.frontends.torch.pieces import example_of
from fusewright.frontends.torch.sizes import Sizes, expression
from fusewright.frontends.torch.tensors import holds_its_values, is_plain, tensors_in

aten = torch.ops.aten
_NAMESPACES = "aten", "prims", "quantized_decomposed", "fusewright"
_NEEDS_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_QUERIES = {*FunctionalTensor.metadata_fns, torch.ops.prim.device.default}


class NotRecordable(Exception):
    """The piece is left to AOTAutograd."""


def record(module: fx.GraphModule, examples: Sequence[Any]) -> fx.GraphModule:
    """A functional graph of ATen operators, described as AOTAutograd would describe it.

    Call it with the examples' fake mode active.
    """
    for node in module.graph.nodes:
        is_call = node.op not in ("placeholder", "output")
        has_history = any(not x.is_leaf for x in tensors_in(example_of(node)))
        if node.op == "get_attr" or (is_call and (has_history or not allows_cuts(node))):
            raise NotRecordable
    recorder = _Recorder()
    for k, example in enumerate(examples):
        recorder.add_input(example, descriptors.PlainAOTInput(k))
    runner = _Runner(module, recorder)
    try:
        with enable_python_dispatcher(), recorder:
            results = runner.run(*examples)
    finally:
        for context in reversed(runner.autocasts):
            _exit_autocast(context)
    return recorder.finish(results)


class _Runner(fx.Interpreter):  # type: ignore[misc]
    def __init__(self, module: fx.GraphModule, recorder: _Recorder) -> None:
        super().__init__(module, garbage_collect_values=False)
        self.extra_traceback, self.recorder = False, recorder
        self.autocasts: list[Any] = []  # those that are open

    def run_node(self, node: fx.Node) -> Any:
        self.recorder.stack_trace = node.meta.get("stack_trace")
        result = super().run_node(node)
        if node.target is _enter_autocast:
            self.autocasts.append(result)
        elif node.target is _exit_autocast:
            self.autocasts.pop()
        return result


class _Recorder(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.graph, self.root = fx.Graph(), torch.nn.Module()
        self.stack_trace: str | None = None
        self._tensors: dict[int, tuple[torch.Tensor, fx.Node]] = {}  # by identity
        self._sizes: dict[Any, fx.Node] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Dynamo is already switched off while it waits for us.

    def add_input(self, example: Any, what: Any) -> None:
        if is_traceable_wrapper_subclass(example):
            for name in example.__tensor_flatten__()[0]:
                part = descriptors.SubclassGetAttrAOTInput(what, name)
                self.add_input(getattr(example, name), part)
            return
        is_tensor = type(example) is FakeTensor and is_plain(example) and holds_its_values(example)
        if not (is_tensor or isinstance(example, torch.SymInt)):
            raise NotRecordable
        node = self.graph.placeholder(f"input_{len(self.graph.nodes)}")
        node.meta["desc"] = what
        self._bind(example, node)

    def finish(self, results: Sequence[Any]) -> fx.GraphModule:
        outputs = self._nodes(tuple(results))
        for result, node in zip(results, outputs, strict=True):
            is_tensor = isinstance(result, torch.Tensor)
            if is_tensor and (result.requires_grad or base_of(node).op != "call_function"):
                raise NotRecordable
        end = self.graph.output(outputs)
        end.meta["desc"] = [*map(descriptors.PlainAOTOutput, range(len(outputs)))]
        self.graph.eliminate_dead_code()
        sizes = Sizes()
        for node in self.graph.find_nodes(op="placeholder"):
            sizes.bind(node)
        if not all(sizes.is_bound(x.meta["val"]) for x in self._sizes.values()):
            raise NotRecordable
        return fx.GraphModule(self.root, self.graph)

    def __torch_dispatch__(
        self, target: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not all(kind is FakeTensor for kind in types):
            return NotImplemented  # The subclass calls operators on its parts, which come here.
        if target in _QUERIES:
            return target(*args, **kwargs)
        with self:
            result = self._in_other_operators(target, args, kwargs)
        if result is not NotImplemented:
            return result
        if target.namespace not in _NAMESPACES or target._schema.is_mutable:
            raise NotRecordable
        if _needs_data(target, args):
            raise NotRecordable
        result = target(*args, **kwargs)
        if target is aten.lift_fresh.default:
            target, args = aten.lift_fresh_copy.default, (self._constant(args[0], result),)
        node = self.graph.call_function(target, *self._nodes((tuple(args), kwargs)))
        self._bind(result, node)
        return result

    def _in_other_operators(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target._schema.is_mutable and torch.Tag.pointwise in target.tags:
            return self._in_place(target, args, kwargs)
        # In inference mode, operators that are made of others arrive whole.
        if target._can_decompose() and (
            _should_decompose_because_unsafe_op(target)
            or any(x.alias_info for x in target._schema.arguments)
            or autograd_would_have_decomposed(target, tensors_in((args, kwargs)))
        ):
            return target.decompose(*args, **kwargs)
        decomposition = decompositions().get(target)
        return decomposition(*args, **kwargs) if decomposition else NotImplemented

    def _in_place(self, target: Any, args: Any, kwargs: Any) -> torch.Tensor:
        """The tensor stands for a new node from here on, and its other views for none."""
        x, name = args[0], target.overloadpacket.__name__
        plain = getattr(getattr(aten, name.removesuffix("_"), None), target._overloadname, None)
        is_own = base_of(self._node(x)).op == "call_function"
        if not (name.endswith("_") and plain and is_own):
            raise NotRecordable
        result = plain(*args, **kwargs)
        if _layout(result) != _layout(x):
            raise NotRecordable
        node, memory = self._node(result), x.untyped_storage()._cdata
        for key, (other, _) in list(self._tensors.items()):
            if other.untyped_storage()._cdata == memory:
                del self._tensors[key]
        self._tensors[id(x)] = x, node
        return x

    def _constant(self, real: torch.Tensor, fake: FakeTensor) -> fx.Node:
        name = f"constant_{len(self.graph.nodes)}"
        self.root.register_buffer(name, real)
        node = self.graph.create_node("get_attr", name)
        node.meta["val"] = fake
        return node

    def _bind(self, value: Any, node: fx.Node) -> None:
        node.meta.update(val=value, stack_trace=self.stack_trace)
        if isinstance(value, torch.Tensor) and id(value) not in self._tensors:
            self._tensors[id(value)] = value, node
        elif isinstance(value, tuple | list):
            for k, item in enumerate(value):
                self._bind(item, self.graph.call_function(operator.getitem, (node, k)))
        elif value is not None and (node.op != "placeholder" or torch.is_tensor(value)):
            raise NotRecordable

    def _nodes(self, values: Any) -> Any:
        return fx.node.map_aggregate(values, self._node)

    def _node(self, value: Any) -> Any:
        if isinstance(value, torch.SymInt):
            if (formula := expression(value)).is_number:
                return int(formula)
            if formula not in self._sizes:
                self._sizes[formula] = self.graph.call_function(size_by_formula)
                self._sizes[formula].meta["val"] = value
            return self._sizes[formula]
        if isinstance(value, torch.SymFloat | torch.SymBool):
            raise NotRecordable
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in self._tensors:
            raise NotRecordable
        return self._tensors[id(value)][1]


def _needs_data(target: Any, args: Sequence[Any]) -> bool:
    """Whether it gives a Python number, or sizes that depend on the elements."""
    if target is aten.index.Tensor:
        return any(x.dtype in (torch.bool, torch.uint8) for x in tensors_in(args[1]))
    return not _NEEDS_DATA.isdisjoint(target.tags)


def _layout(x: torch.Tensor) -> object:
    numbers = *x.shape, *x.stride(), x.storage_offset()
    return x.dtype, x.device, [*map(expression, numbers)]
