"""`dynamic_input_index`: the description is of one example, and a call brings any number."""

from __future__ import annotations

import re
from dataclasses import replace

import numpy as np

from fusewright.errors import FusewrightError, GraphError, UnsupportedError
from fusewright.frontends.description.schema import quoted
from fusewright.frontends.description.sizes import Sizes
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Size, Symbol
from fusewright.graph.nodes import Graph, Node, cast, parameter, size_value
from fusewright.graph.signature import Failure, Port, Signature
from fusewright.graph.views import reshape
from fusewright.operators.arithmetic import not_equal
from fusewright.operators.batching import batched
from fusewright.operators.shapes import split_axis


def listed_inputs(text: str) -> list[int]:
    if not re.fullmatch(r"\s*[0-9]{1,9}\s*(,\s*[0-9]{1,9}\s*)*,?\s*", text):
        raise GraphError(f"{quoted(text)} is not a list of input positions")
    return sorted({int(number) for number in re.findall("[0-9]+", text)})


def with_batch(
    graph: Graph, signature: Signature, text: str, sizes: Sizes
) -> tuple[Graph, Signature]:
    """Stretches dimension 0 of the listed inputs and of the outputs, and adds the count."""
    rows = {k: _rows(signature, k) for k in listed_inputs(text)}
    if not set(signature.written) <= set(rows):
        raise UnsupportedError("an input that is assigned to must be listed")
    if graph.checks:
        raise UnsupportedError("an external function cannot be run over a batch")
    totals: dict[int, Symbol] = {height: sizes.new_symbol() for height in sorted({*rows.values()})}
    count = totals[min(totals)] // min(totals)
    inputs, ports = list(graph.inputs), list(signature.inputs)
    stacks: dict[Node, Node] = {}
    for k, height in rows.items():
        example = graph.inputs[k]
        inputs[k] = parameter((totals[height], *example.shape[1:]), example.dtype)
        ports[k] = replace(ports[k], shape=(totals[height], *ports[k].shape[1:]))
        message = f"input {k} must have {height} rows for each example of the batch"
        whole = sizes.conform_axis(inputs[k], 0, count * height, message)
        stacks[example] = split_axis(whole, 0, (count, height))

    def joined(shape: tuple[Size, ...]) -> tuple[Size, ...]:
        return (count * shape[0], *shape[1:]) if shape else (count,)

    made = zip(batched(graph.roots, stacks, count), graph.roots, strict=True)
    roots = [reshape(stack, joined(example.shape)) for stack, example in made]
    outputs, values = roots[: len(graph.outputs)], roots[len(graph.outputs) :]
    updates = tuple(
        (inputs[k], sizes.conform(value, inputs[k].shape, f"input {k} is not a whole batch"))
        for k, value in zip(signature.written, values, strict=True)
    )
    given = parameter((1,), DType.int32)
    differs = not_equal(cast(reshape(given, ()), DType.int64), size_value(count))
    return Graph((*inputs, given), tuple(outputs), updates, (differs,)), replace(
        signature,
        inputs=(*ports, Port("batch", np.dtype(np.int32), (1,))),
        results=tuple(
            replace(result, shape=joined(result.shape)) if isinstance(result, Port) else result
            for result in signature.results
        ),
        requirements=tuple(sizes.requirements.values()),
        failures=(Failure(FusewrightError, "the batch count contradicts the inputs' shapes"),),
    )


def _rows(signature: Signature, position: int) -> int:
    shape = signature.inputs[position].shape if position < len(signature.inputs) else ()
    if not shape or not isinstance(shape[0], int) or shape[0] == 0:
        raise GraphError(f"there is no input {position} with a fixed first dimension")
    return shape[0]
