"""A whole function as one graph, for callers that have neither Python nor NumPy to fall back on."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fusewright.errors import ArgumentError, UnsupportedError
from fusewright.frontends.numpy.history import History
from fusewright.frontends.numpy.launch import Feed, Launch
from fusewright.frontends.numpy.lazy import is_lazy
from fusewright.frontends.numpy.run import Run
from fusewright.frontends.numpy.storage import Storage
from fusewright.frontends.numpy.trees import leaves, map_leaves
from fusewright.frontends.numpy.world import Wrapper
from fusewright.graph.index import Atom, evaluate
from fusewright.graph.nodes import Graph, Input, Node, constant
from fusewright.graph.primitives import Array
from fusewright.graph.signature import Failure, Requirement, Signature
from fusewright.graph.views import concatenate, reshape

# A constant array becomes code, a piece for each element.
_LARGEST_CONSTANT = 64
_BAD_VALUE = Failure(IndexError, "NumPy would raise an error, as for an index out of range")


def trace_whole(
    function: Callable[..., Any], examples: Sequence[Sequence[Any]], name: str
) -> tuple[Graph, Signature]:
    """The inputs are the arrays among the arguments, and the outputs are those returned.

    Each example is a call's arguments. Dimensions that differ between them become symbols.
    """
    if not examples or not all(isinstance(example, tuple | list) for example in examples):
        raise ArgumentError("give at least one example, each a tuple of arguments")
    if not all(x.size for example in examples for x in _arrays(example)):
        raise ArgumentError("an example holds an empty array")
    plain = function.__wrapped__ if isinstance(function, Wrapper) else function
    history = History()
    # The last trace is kept, and one with a dimension of 1 would serve no other length.
    for example in sorted(examples, key=lambda example: sum(x.size for x in _arrays(example))):
        arguments = map_leaves(_dense_copy, tuple(example))
        run = Run(plain, arguments, {}, history, strict=True, freeze=False)
        launch = run.result(finish=functools.partial(_pending, run))
        if not isinstance(launch, Launch):
            raise UnsupportedError(run.not_replayable or "it is too long, or a part needs NumPy")
    graph = _closed(launch, _arrays(arguments))
    conditions = run.trace.segment.sizes.conditions
    signature = replace(
        replace(launch, graph=graph).signature,
        name=name,
        requirements=tuple(
            Requirement(size, f"{size} must not be negative") for size in conditions
        ),
        failures=(_BAD_VALUE,) * len(graph.checks),
    )
    if not all(_fits(signature, _arrays(example)) for example in examples):
        raise UnsupportedError("one kernel cannot serve all of its examples")
    return graph, signature


def _pending(run: Run, value: Any) -> Launch | None:
    """All of the run's work, if that is one kernel."""
    trace, returned = run.trace, [x for x in leaves(value) if x is not None]
    if run.world.numbers:
        raise UnsupportedError("a number differs between its examples; make it an array")
    if not all(map(is_lazy, returned)):
        raise UnsupportedError("it returns something other than computed arrays")
    outputs = [Storage(trace.read(x)) for x in returned]
    is_whole = trace.is_repeatable and not run.not_replayable and not trace.segment.pauses
    return trace.segment.launch(outputs, keeps_arguments=True) if is_whole else None


def _dense_copy(value: Any) -> Any:
    return value.copy("C") if isinstance(value, np.ndarray) else value


def _arrays(arguments: Sequence[Any]) -> list[Array]:
    return [x for x in leaves(tuple(arguments)) if isinstance(x, np.ndarray)]


def _closed(launch: Launch, arguments: Sequence[Array]) -> Graph:
    """The launch's graph, with no other inputs than the arguments."""
    graph = launch.graph
    inputs: dict[int, Input] = {}
    given = {id(array) for array in arguments}
    new: dict[Node, Node] = {}
    for node, feed in zip(graph.inputs, launch.feeds, strict=True):
        if feed.storage is not None and id(feed.storage.array) in given:
            inputs[id(feed.storage.array)] = node
        elif feed.storage is not None and feed.storage.is_written:
            raise UnsupportedError("it writes to an array that is not an argument")
        else:
            new[node] = _constant(node, feed)
    if not graph.outputs and not graph.updates:
        raise UnsupportedError("it neither returns an array nor writes to one")
    for user in graph.nodes():
        if any(operand in new for operand in user.operands):
            new[user] = replace(user, operands=tuple(new.get(x, x) for x in user.operands))
    return Graph(
        tuple(inputs[id(array)] for array in arguments),
        tuple(new.get(x, x) for x in graph.outputs),
        tuple((target, new.get(x, x)) for target, x in graph.updates),
        tuple(new.get(x, x) for x in graph.checks),
    )


def _constant(node: Input, feed: Feed) -> Node:
    values = np.asarray(feed.value)
    if node.shape != values.shape:
        raise UnsupportedError("one kernel cannot serve all of its examples")
    if values.size > _LARGEST_CONSTANT:
        raise UnsupportedError(
            f"it uses a fixed array of shape {values.shape}; make it an argument"
        )
    pieces = [constant(number, node.dtype, (1,)) for number in values.ravel().tolist()]
    return reshape(concatenate(pieces, 0), values.shape)


def _fits(signature: Signature, arrays: Sequence[Array]) -> bool:
    ports = signature.inputs
    if [(port.dtype, len(port.shape)) for port in ports] != [(x.dtype, x.ndim) for x in arrays]:
        return False
    sizes: dict[Atom, int] = {
        symbol: arrays[k].shape[axis] for symbol, (k, axis) in signature.sources.items()
    }
    shapes = [tuple(evaluate(size, sizes) for size in port.shape) for port in ports]
    return (
        shapes == [x.shape for x in arrays]
        and all(sizes[symbol] >= symbol.least for symbol in signature.sources)
        and all(evaluate(requirement.size, sizes) >= 0 for requirement in signature.requirements)
    )
