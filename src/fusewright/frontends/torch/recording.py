"""Traces a piece in a single pass, if it writes no argument and returns no view of one.

AOTAutograd runs a piece two or three times, under several wrappers, to learn of its writes, views
and gradients. Most pieces of a model are plain functions, and are recorded here instead.
"""

from __future__ import annotations

import operator
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx
from torch._decomp import _should_decompose_because_unsafe_op
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.utils import _disable_saved_tensors_hooks_during_tracing
from torch._functorch._aot_autograd import descriptors
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor, autograd_would_have_decomposed
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.fx.experimental.proxy_tensor import disable_autocast_cache
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass

from fusewright.frontends.torch.cutting import allows_cuts
from fusewright.frontends.torch.decompositions import decompositions
from fusewright.frontends.torch.kinds import base_of, size_by_formula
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

    If a result needs gradients, this is the joint graph, which gives the inputs' gradients after
    the results. Call it with the examples' fake mode active.
    """
    for node in module.graph.nodes:
        is_call = node.op not in ("placeholder", "output")
        if node.op == "get_attr" or (is_call and not allows_cuts(node)):
            raise NotRecordable
    recorder = _Recorder()
    for k, example in enumerate(examples):
        recorder.add_input(example, descriptors.PlainAOTInput(k))
    runner = _Runner(module, recorder)
    with enable_python_dispatcher(), _autograd_isolated():
        try:
            with recorder:
                results = runner.run(*examples)
        finally:
            for context in reversed(runner.autocasts):
                _exit_autocast(context)
        outputs = {descriptors.PlainAOTOutput(k): x for k, x in enumerate(results)}
        if any(base_of(x).op != "call_function" for x in recorder.nodes(tensors_in(results))):
            raise NotRecordable
        if any(x.requires_grad for x in tensors_in(results)):
            outputs |= _gradients(recorder, examples, results)
    return recorder.finish(outputs)


@contextmanager
def _autograd_isolated() -> Iterator[None]:
    """No fake tensor may reach a hook, autocast's cache, a device's thread or a test for NaN."""
    with (
        _disable_saved_tensors_hooks_during_tracing(),
        disable_autocast_cache(),
        torch.autograd.set_multithreading_enabled(False),
        torch.autograd.set_detect_anomaly(False),
    ):
        yield


def _gradients(
    recorder: _Recorder, examples: Sequence[Any], results: Sequence[Any]
) -> dict[Any, torch.Tensor | None]:
    """Records the backward pass. Results that share memory would need a common history."""
    tensors = tensors_in(results)
    ends = {k: x for k, x in enumerate(results) if getattr(x, "requires_grad", False)}
    sources = {k: x for k, x in enumerate(examples) if getattr(x, "requires_grad", False)}
    if (
        len({*map(base_of, recorder.nodes(tensors))}) < len(tensors)
        or not all(is_plain(x) and x.grad_fn for x in ends.values())
        or any(map(is_traceable_wrapper_subclass, examples))
    ):
        raise NotRecordable
    tangents = [torch.empty_like(x) for x in ends.values()]
    recorder.start_backward(dict(zip(ends, tangents, strict=True)))
    with recorder, torch._C._DisableAutocast():
        found = torch.autograd.grad(
            [*ends.values()], [*sources.values()], tangents, allow_unused=True
        )
    if not all(map(is_plain, tensors_in(found))):
        raise NotRecordable
    described = (descriptors.GradAOTOutput(descriptors.PlainAOTInput(k)) for k in sources)
    return dict(zip(described, found, strict=True))


class _Runner(fx.Interpreter):  # type: ignore[misc]
    def __init__(self, module: fx.GraphModule, recorder: _Recorder) -> None:
        super().__init__(module, garbage_collect_values=False)
        self.extra_traceback, self.recorder = False, recorder
        self.autocasts: list[Any] = []  # those that are open

    def run_node(self, node: fx.Node) -> Any:
        self.recorder.move_to(node.meta.get("stack_trace"))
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
        self._stack_traces: list[tuple[int, str | None]] = [(0, None)]  # by autograd's count
        self._is_backward = False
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
        self._placeholder("input", example, what)

    def _placeholder(self, stem: str, example: Any, what: Any) -> fx.Node:
        node = self.graph.placeholder(f"{stem}_{len(self.graph.nodes)}")
        node.meta["desc"] = what
        self._bind(example, node)
        return node

    def move_to(self, stack_trace: str | None) -> None:
        self._stack_traces.append((torch.autograd._get_sequence_nr(), stack_trace))

    def start_backward(self, tangents: Mapping[int, torch.Tensor]) -> None:
        """PyTorch's partitioner knows the passes by a tag, and the tangents by their name."""
        for node in self.graph.nodes:
            node.meta["partitioner_tag"] = "is_forward"
        self._is_backward = True
        with self.graph.inserting_before(self._first_call()):
            for k, tangent in tangents.items():
                what = descriptors.TangentAOTInput(descriptors.PlainAOTOutput(k))
                self._placeholder("tangents", tangent, what)

    def _first_call(self) -> fx.Node:
        return self.graph.find_nodes(op="placeholder")[-1].next

    def finish(self, outputs: Mapping[Any, Any]) -> fx.GraphModule:
        """`outputs` are values by their descriptions."""
        self.graph.output(self.nodes((*outputs.values(),))).meta["desc"] = [*outputs]
        self.graph.eliminate_dead_code()
        sizes = Sizes()
        for node in self.graph.find_nodes(op="placeholder"):
            sizes.bind(node)
        for formula in self._sizes:
            sizes.size(formula)  # It refuses unknown symbols, and all but integer arithmetic.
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
        node = self.graph.call_function(target, *self.nodes((tuple(args), kwargs)))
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
        node.meta.update(val=value, stack_trace=self._stack_trace())
        if self._is_backward:
            node.meta["partitioner_tag"] = "is_backward"
        if isinstance(value, torch.Tensor) and id(value) not in self._tensors:
            self._tensors[id(value)] = value, node
        elif isinstance(value, tuple | list):
            for k, item in enumerate(value):
                self._bind(item, self.graph.call_function(operator.getitem, (node, k)))
        elif value is not None and (node.op != "placeholder" or torch.is_tensor(value)):
            raise NotRecordable

    def _stack_trace(self) -> str | None:
        """A gradient has that of its forward operator."""
        if self._is_backward and (function := torch._C._current_autograd_node()):
            count, key = function._sequence_nr(), operator.itemgetter(0)
            return self._stack_traces[bisect_right(self._stack_traces, count, key=key) - 1][1]
        return self._stack_traces[-1][1]

    def nodes(self, values: Any) -> Any:
        return fx.node.map_aggregate(values, self._node)

    def _node(self, value: Any) -> Any:
        if isinstance(value, torch.SymInt):
            if (formula := expression(value)).is_number:
                return int(formula)
            if formula not in self._sizes:
                with self.graph.inserting_before(self._first_call()):  # which both passes see
                    node = self._sizes[formula] = self.graph.call_function(size_by_formula)
                node.meta.update(val=value, partitioner_tag="is_forward")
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
