"""Finds where to interrupt a backward pass, so that saved tensors go before all gradients exist.

A native call holds its inputs and outputs from start to end. Cuts fall where the least is passed
on, which is between layers.
"""

from __future__ import annotations

import bisect
import itertools

from torch import fx
from torch._functorch._aot_autograd.descriptors import PlainAOTInput

from fusewright.frontends.torch.kinds import base_of
from fusewright.frontends.torch.tensors import typical_bytes

# A region frees at least this much. Regions share no kernels, so each costs time to compile.
_LEAST_BYTES = 16 << 20
_MOST_REGIONS = 8


def find_cuts(graph: fx.Graph) -> set[fx.Node]:
    """The nodes that should start a new region."""
    nodes = list(graph.nodes)
    last_use = {base_of(x): k for k, node in enumerate(nodes) for x in node.all_input_nodes}
    changes, releases = [0] * (len(nodes) + 1), [0] * (len(nodes) + 1)
    for k, node in enumerate(nodes):
        end = last_use.get(node, len(nodes) - 1)
        if end == len(nodes) - 1 or isinstance(node.meta.get("desc"), PlainAOTInput):
            continue  # results and weights stay, wherever the cuts fall
        size = typical_bytes(node.meta.get("val"))
        if node.op == "placeholder":
            releases[end + 1] += size
        else:
            changes[k + 1] += size
            changes[end + 1] -= size
    # Both as they stand before each node.
    passed, freed = list(itertools.accumulate(changes)), list(itertools.accumulate(releases))
    share, cuts, cut = max(_LEAST_BYTES, freed[-1] // _MOST_REGIONS), set(), 0
    while (first := bisect.bisect_left(freed, freed[cut] + share)) < len(nodes):
        end = min(bisect.bisect_left(freed, freed[first] + share), len(nodes))
        cut = min(range(first, end), key=passed.__getitem__)
        cuts.add(nodes[cut])
    return cuts
