"""Chains of views against NumPy, with fixed and with symbolic sizes."""

import random

import numpy as np
import pytest

from fusewright.graph import views
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Symbol, volume
from fusewright.graph.nodes import Graph, broadcast_to, parameter
from fusewright.operators.shapes import slice_axis, tile
from fusewright.reference.interpreter import interpret


def step(rng, node, array):
    """One random rearrangement, of both."""
    axis = rng.randrange(node.rank)
    match rng.choice(
        ["transpose", "merge", "regroup", "slice", "pad", "join", "tile", "overwrite"]
    ):
        case "transpose":
            order = rng.sample(range(node.rank), node.rank)
            return views.transpose(node, order), array.transpose(order)
        case "merge":
            shapes = [(*s[:axis], volume(s[axis:])) for s in (node.shape, array.shape)]
            return views.reshape(node, shapes[0]), array.reshape(shapes[1])
        case "regroup":
            return views.reshape(node, (1, *node.shape[::-1])), array.reshape(1, *array.shape[::-1])
        case "slice":
            ends = rng.choices([None, None, -4, -1, 0, 1, 2, 9], k=2)
            part = slice(*ends, rng.choice([1, 2, -1, -3]))
            return slice_axis(node, axis, part), array[(slice(None),) * axis + (part,)]
        case "pad":
            widths = [rng.choices([0, 0, 1, 2], k=2) for _ in node.shape]
            padded = views.pad(node, *zip(*widths, strict=True), fill=-1)
            return padded, np.pad(array, widths, constant_values=-1)
        case "join":
            joined = views.concatenate([node, views.flip(node, 0)], axis)
            return joined, np.concatenate([array, array[::-1]], axis)
        case "tile":
            return tile(broadcast_to(node, (2, *node.shape)), [2]), np.tile([array] * 2, 2)
    odd, before = slice_axis(node, axis, slice(1, None, 2)), (slice(None),) * axis
    starts = [int(k == axis) for k in range(node.rank)]
    changed = array.copy()
    changed[(*before, slice(1, None, 2))] *= -1
    return views.overwrite(node, -odd, starts, [k + 1 for k in starts]), changed


def check_chain(seed, is_symbolic):
    rng = random.Random(seed)
    shape = rng.choices([0, 1, 2, 2, 3, 3, 4, 4, 6], k=rng.randint(1, 3))
    sizes = [Symbol(k) if is_symbolic and rng.random() < 0.6 else n for k, n in enumerate(shape)]
    node = source = parameter(sizes, DType.int32)
    array = given = np.arange(volume(shape), dtype=np.int32).reshape(shape)
    for _ in range(4):
        node, array = step(rng, node, array)
    (found,) = interpret(Graph((source,), (node,)), [given]).outputs
    np.testing.assert_array_equal(found, array, f"seed {seed}", strict=True)


@pytest.mark.parametrize("is_symbolic", [False, True])
def test_random_chains(is_symbolic):
    for seed in range(250):
        check_chain(seed, is_symbolic)
