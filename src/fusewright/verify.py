"""What it takes to check a description's kernel: inputs, and the reference to compare with."""

from __future__ import annotations

import numpy as np

from fusewright.frontends.description import Description
from fusewright.frontends.description.batch import listed_inputs
from fusewright.frontends.description.sizes import check_volume
from fusewright.graph.primitives import Array
from fusewright.reference.comparison import Reference, sizes_of
from fusewright.reference.samples import DEFAULT_SIZE, choose_sizes, random_inputs

__all__ = ["DEFAULT_SIZE", "Reference", "description_inputs"]


def description_inputs(
    description: Description, seed: int = 0, size: int = DEFAULT_SIZE
) -> list[Array]:
    """Random inputs that keep the promises which a description's caller makes."""
    graph, signature = description.graph, description.signature
    rng, sizes = np.random.default_rng(seed), choose_sizes(signature, size)
    for node in graph.inputs:
        check_volume(sizes_of(node.shape, sizes))
    arrays = random_inputs(graph, signature, seed, size)
    for port, array in zip(signature.inputs, arrays, strict=True):
        if (indices := description.indices.get(port.name)) and array.size:
            last = max(0, sizes_of((indices.limit,), sizes)[0] - 1)
            values = rng.integers(0, last, array.size, endpoint=True)
            if indices.pointers:
                values = np.sort(values)
                values[[0, -1]] = 0, last
            array[...] = values.reshape(array.shape)
    if description.enable_atomic_add:
        read = set(graph.nodes())
        for position in signature.written:
            if graph.inputs[position] not in read:
                arrays[position][...] = 0
    if listed := description.document.dynamic_input_index:
        first = listed_inputs(listed)[0]
        arrays[-1][...] = len(arrays[first]) // description.document.inputs[first].shape[0]
    return arrays
