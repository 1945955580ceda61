"""A whole function as one graph, for callers that have neither Python nor NumPy to fall back on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fusewright.errors import ArgumentError, UnsupportedError
from fusewright.frontends.numpy.jitted import home_of
from fusewright.frontends.numpy.launch import Launch
from fusewright.frontends.numpy.lazy import is_lazy
from fusewright.frontends.numpy.profile import Profile
from fusewright.frontends.numpy.python.interpreter import Options
from fusewright.frontends.numpy.region import Region, read_call
from fusewright.frontends.numpy.sizes import moves
from fusewright.frontends.numpy.trees import leaves, map_leaves
from fusewright.graph.index import Atom, evaluate
from fusewright.graph.nodes import Graph, Input
from fusewright.graph.primitives import Array
from fusewright.graph.signature import Failure, Requirement, Signature

_BAD_VALUE = Failure(IndexError, "NumPy would raise an error, as for an index out of range")


def read_single_graph(
    function: Callable[..., Any],
    examples: Sequence[Sequence[Any]],
    name: str,
) -> tuple[Graph, Signature, list[Array]]:
    """The inputs are the arrays among the arguments, and then the fixed ones that are listed.

    The outputs are the arrays returned. Each example is a call's arguments, and dimensions that
    differ between them become symbols.
    """
    if not examples or not all(isinstance(example, tuple | list) for example in examples):
        raise ArgumentError("give at least one example, each a tuple of arguments")
    if not all(x.size for example in examples for x in _arrays(example)):
        raise ArgumentError("an example holds an empty array")
    options = Options(strict=True, home=home_of(function))
    try:  # more tools take a graph without loops
        region, launch, arguments = _read(function, examples, options._replace(unrolls=True))
    except UnsupportedError:
        region, launch, arguments = _read(function, examples, options)
    graph, weights = _ordered(launch, _arrays(arguments))
    launch.graph, conditions = graph, region.trace.sizes.conditions
    signature = replace(
        launch.signature,
        name=name,
        requirements=tuple(
            Requirement(size, f"{size} must not be negative") for size in conditions
        ),
        failures=(_BAD_VALUE,) * len(graph.checks),
    )
    if not all(_fits(signature, [*_arrays(example), *weights]) for example in examples):
        raise UnsupportedError("one kernel cannot serve all of its examples")
    return graph, signature, weights


def _read(
    function: Callable[..., Any], examples: Sequence[Sequence[Any]], options: Options
) -> tuple[Region, Launch, tuple[Any, ...]]:
    """The last reading is kept, and one with a dimension of 1 would serve no other length."""
    profile = Profile()
    for example in sorted(examples, key=lambda example: sum(x.size for x in _arrays(example))):
        arguments = map_leaves(_dense_copy, tuple(example))
        region = read_call(function, arguments, {}, profile, options, has_plan=False)
        if region.graph_break is not None:
            place = f"{region.graph_break.origin}: " if region.graph_break.origin else ""
            raise UnsupportedError(f"{place}cannot compile: {region.graph_break}")
        launch = _launch(region, arguments)
    return region, launch, arguments


def _launch(region: Region, arguments: tuple[Any, ...]) -> Launch:
    trace, heap = region.trace, region.reader.heap
    returned = [x for x in leaves(region.value) if x is not None]
    if not all(map(is_lazy, returned)):
        raise UnsupportedError("it returns something other than computed arrays")
    if heap.effects:
        raise UnsupportedError("it changes an object")
    for array in _arrays(arguments):
        if not is_lazy(x := heap.load(array, trace.wrapper.constant(array), id(array), False)):
            raise UnsupportedError(f"the data type {array.dtype} is not supported")
        trace.place(x)
    outputs = [trace.read(x) for x in returned]
    if any(moves(size) for x in outputs for size in x.shape):
        raise UnsupportedError("the size of a result depends on data, as under a boolean mask")
    launch = Launch(trace, outputs)
    if not launch.graph.outputs and not launch.graph.updates:
        raise UnsupportedError("it neither returns an array nor writes to one")
    if any(feed.source and not feed.storage for feed in launch.feeds):
        raise UnsupportedError("a number differs between its examples; make it an array")
    if trace.wrapper.has_decided:
        raise UnsupportedError("one kernel cannot serve all of its examples")
    return launch


def _dense_copy(value: Any) -> Any:
    return value.copy("C") if isinstance(value, np.ndarray) else value


def _arrays(arguments: Sequence[Any]) -> list[Array]:
    return [x for x in leaves(tuple(arguments)) if isinstance(x, np.ndarray)]


def _ordered(launch: Launch, arguments: Sequence[Array]) -> tuple[Graph, list[Array]]:
    given: dict[int, Input | None] = dict.fromkeys(map(id, arguments))
    fixed: dict[Input, Array] = {}
    for node, feed in zip(launch.graph.inputs, launch.feeds, strict=True):
        if feed.storage is not None and id(feed.storage.array) in given:
            given[id(feed.storage.array)] = node
        elif feed.storage is not None and feed.storage.is_written:
            raise UnsupportedError("it writes to an array that is not an argument")
        else:
            fixed[node] = np.array(feed.value, order="C")
    inputs = (*filter(None, given.values()), *fixed)
    return replace(launch.graph, inputs=inputs), list(fixed.values())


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
