"""Captures a module or a function whole, with `torch.export`, as a graph of ATen operators."""

from __future__ import annotations

import inspect
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch._dynamo.exc import UserErrorType
from torch.export import Dim, ExportedProgram
from torch.utils import _pytree as pytree

from fusewright.errors import ArgumentError, FusewrightError, UnsupportedError
from fusewright.frontends.torch.decompositions import decompositions
from fusewright.frontends.torch.pieces import RunsEagerly
from fusewright.frontends.torch.resizing import resizing_rules
from fusewright.frontends.torch.sizes import expression
from fusewright.frontends.torch.tensors import dtype_of
from fusewright.frontends.torch.workarounds import check_traced

# Messages name the user's lines, and never the wrapper's.
_OWN_FRAME = re.compile(f'File "{re.escape(__file__)}", line \\d+')

Call = list[torch.Tensor]
# Dimensions that have one run-time size, each as the number of a tensor and an axis.
Group = list[tuple[int, int]]


class FlatModule(torch.nn.Module):  # type: ignore[misc]
    """Takes and gives plain tuples of tensors. Other arguments keep the example's values."""

    def __init__(self, function: Callable[..., Any], example: Any) -> None:
        super().__init__()
        self.function = function
        paths, self.tree = pytree.tree_flatten_with_path(_arguments(example))
        self.leaves = [None if isinstance(x, torch.Tensor) else x for _, x in paths]
        self.places = [k for k, (_, x) in enumerate(paths) if isinstance(x, torch.Tensor)]
        self.input_names = [_input_name(function, paths[k][0]) for k in self.places]
        # The names are known once it has run. Export would undo a change to a plain attribute.
        self.outputs = SimpleNamespace(names=[])
        self.groups: list[Group] = []

    def tensors(self, example: Any) -> Call:
        leaves, tree = pytree.tree_flatten(_arguments(example))
        if any(isinstance(x, np.ndarray) for x in leaves):
            raise ArgumentError("an example for PyTorch holds a NumPy array; make it a tensor")
        others = [None if isinstance(x, torch.Tensor) else x for x in leaves]
        if (tree, others) != (self.tree, self.leaves):
            raise UnsupportedError("its examples differ in more than their tensors")
        for k in self.places:
            dtype_of(leaves[k].dtype)  # which refuses those that we lack
        return [
            leaves[k].detach().clone(memory_format=torch.contiguous_format) for k in self.places
        ]

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        for group in self.groups:
            first, *others = (tensors[k].size(axis) for k, axis in group)
            for size in others:
                torch._check(size == first)
        given = dict(zip(self.places, tensors, strict=True))
        leaves = [given.get(k, leaf) for k, leaf in enumerate(self.leaves)]
        args, kwargs = pytree.tree_unflatten(leaves, self.tree)
        paths, _ = pytree.tree_flatten_with_path(self.function(*args, **kwargs))
        returned = [(path, x) for path, x in paths if x is not None]
        for _, x in returned:
            if not isinstance(x, torch.Tensor):
                raise UnsupportedError(f"it returns a {type(x).__name__}, and not only tensors")
        self.outputs.names = [_output_name(path) for path, _ in returned]
        return tuple(x for _, x in returned)


def examples_of(
    subject: Any, examples: Sequence[Any]
) -> tuple[FlatModule, list[Call], list[Group]]:
    """The subject as a flat module, the tensors of each example, and the dynamic dimensions."""
    if isinstance(subject, ExportedProgram):
        return _examples_of_program(subject, examples)
    if not examples or not all(isinstance(x, tuple | list | Mapping) for x in examples):
        raise ArgumentError("give at least one example, each a tuple or a dict of arguments")
    module = FlatModule(getattr(subject, "_orig_mod", subject), examples[0])
    calls = list(map(module.tensors, examples))
    if len({tuple((x.ndim, x.dtype) for x in call) for call in calls}) > 1:
        raise UnsupportedError("its examples differ in the rank or the type of a tensor")
    if not all(call and all(x.numel() for x in call) for call in calls):
        raise ArgumentError("an example holds no tensor, or an empty one")
    groups: dict[tuple[int, ...], Group] = {}
    for k, tensors in enumerate(zip(*calls, strict=True)):
        for axis, sizes in enumerate(zip(*(x.shape for x in tensors), strict=True)):
            if len(set(sizes)) > 1:
                groups.setdefault(sizes, []).append((k, axis))
    return module, calls, list(groups.values())


def _examples_of_program(
    program: ExportedProgram, examples: Sequence[Any]
) -> tuple[FlatModule, list[Call], list[Group]]:
    """Its module checks the program's own limits on sizes, so capturing it again keeps them."""
    if not examples and program.example_inputs is None:
        raise ArgumentError("the ExportedProgram was saved without example inputs; give an example")
    examples = examples or [_Both(*program.example_inputs)]
    module = FlatModule(program.module(), examples[0])
    names = program.graph_signature.user_inputs
    values = [
        x.meta.get("val") for x in program.graph.find_nodes(op="placeholder") if x.name in names
    ]
    groups: dict[Any, Group] = {}
    for k, tensor in enumerate(x for x in values if isinstance(x, torch.Tensor)):
        for axis, size in enumerate(map(expression, tensor.shape)):
            if size.free_symbols:
                groups.setdefault(size, []).append((k, axis))
    return module, list(map(module.tensors, examples)), list(groups.values())


def capture(module: FlatModule, calls: Sequence[Call], dynamic: list[Group]) -> ExportedProgram:
    """A size of 1 is traced like any other, so code that treats it apart leaves a guard."""
    module.groups, varying = dynamic, {place for group in dynamic for place in group}
    call = max(calls, key=lambda call: min((call[k].size(axis) for k, axis in varying), default=0))
    shapes = [
        {axis: Dim.DYNAMIC for axis in range(x.ndim) if (k, axis) in varying}
        for k, x in enumerate(call)
    ]
    try:
        with (
            torch.no_grad(),
            torch.fx.experimental._config.patch(backed_size_oblivious=True),
            warnings.catch_warnings(action="ignore", category=FutureWarning),  # PyTorch's own
        ):
            program = torch.export.export(module, tuple(call), dynamic_shapes=(tuple(shapes),))
            # The guards stay in the shape environment. Run as code, they would add false ones.
            program._guards_code = []
            lowered = program.run_decompositions(_decompositions())
            for node in lowered.graph.nodes:
                node.meta["stack_trace"] = _OWN_FRAME.sub("", node.meta.get("stack_trace") or "")
            check_traced(program.graph, lowered.graph, ())
            return lowered
    except RunsEagerly as error:
        raise UnsupportedError(str(error)) from None
    except FusewrightError:
        raise
    except Exception as error:  # PyTorch's tracing raises many kinds, and so may the user's code
        if getattr(error, "error_type", None) is UserErrorType.CONSTRAINT_VIOLATION:
            raise UnsupportedError(
                "it fixes a dimension that differs between its examples, or uses it as a Python "
                "number; write x.shape[0] for len(x)"
            ) from error
        cause = " ".join(str(error).strip().splitlines()[:2])[:300]
        raise UnsupportedError(f"torch.export fails: {type(error).__name__}: {cause}") from error


def _decompositions() -> dict[Any, Callable[..., Any]]:
    """Under `torch.compile`, operators that are written in terms of others never reach us."""
    defaults = torch.export.default_decompositions().items()
    table = {op: rule for op, rule in defaults if op._can_decompose()}
    return table | decompositions() | resizing_rules()


class _Both:
    """Positional and keyword arguments, where an example is otherwise one or the other."""

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.args, self.kwargs = tuple(args), dict(kwargs)


def _arguments(example: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(example, _Both):
        return example.args, example.kwargs
    return ((), dict(example)) if isinstance(example, Mapping) else (tuple(example), {})


def _input_name(function: Callable[..., Any], path: Sequence[Any]) -> str:
    """The name of the parameter, and then the keys that lead to the tensor."""
    (kind, first), rest = path[:2], path[2:]
    if kind.idx == 1:
        return _spelled(rest, str(first.key))
    try:
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    except ValueError:  # as for an operator that is written in C++
        return _spelled(rest, f"input{first.idx}")
    names = [x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD]
    return _spelled(rest, names[first.idx] if first.idx < len(names) else f"input{first.idx}")


def _output_name(path: Sequence[Any]) -> str:
    """A key of a dict or a field of a named tuple is name enough."""
    is_named = path and not isinstance(path[0], pytree.SequenceKey)
    return _spelled(path, "output").removeprefix("output." if is_named else "")


def _spelled(path: Sequence[Any], stem: str) -> str:
    return ".".join([stem, *(str(key).strip(".[]'") for key in path)])
