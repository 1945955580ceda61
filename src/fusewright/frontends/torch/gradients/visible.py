"""Cuts a graph where a tensor that the caller gets is used to compute others.

The caller may hook such a tensor, retain its gradient, or differentiate with respect to it. So the
gradients of those others must pass through it, which they do only if it ends a piece.
"""

from __future__ import annotations

import inspect
import math
import operator
from collections.abc import Collection
from contextlib import suppress

import torch
from torch import fx
from torch._higher_order_ops.wrap import tag_activation_checkpoint

from fusewright.frontends.torch.cutting import Cutter, adds_hook
from fusewright.frontends.torch.pieces import RunsEagerly, example_of
from fusewright.frontends.torch.tensors import is_plain, tensors_in

_ASSIGNMENTS = operator.iadd, operator.isub, operator.imul, operator.itruediv, operator.ipow


def use_first_names(graph: fx.Graph) -> None:
    """A call that returns its argument, as those in place do, gives one tensor a second node."""
    for node in graph.nodes:
        if _has_history(node) and _returns_its_argument(node):
            node.replace_all_uses_with(node.args[0])


def visible_cuts(cutter: Cutter, known: Collection[int]) -> list[int]:
    """Those that are needed besides the `known` ones."""
    spans = sorted(_spans(cutter), key=operator.itemgetter(1))
    spans = [(low, high) for low, high in spans if not any(low <= cut <= high for cut in known)]
    costs, cuts = cutter.costs() if spans else [], []
    while spans:
        high = spans[0][1]
        choices = range(spans[0][0], high + 1)
        # The cut that serves the most spans, and then the cheapest.
        lows = [low for low, _ in spans if low <= high]
        cut = min(choices, key=lambda k: (math.isinf(costs[k]), sum(x > k for x in lows), costs[k]))
        if math.isinf(costs[cut]):
            raise RunsEagerly("gradients pass through one of its results, where it cannot be cut")
        cuts.append(cut)
        spans = [span for span in spans if span[0] > cut]
    return cuts


def _spans(cutter: Cutter) -> list[tuple[int, int]]:
    """For each such tensor, the cuts that fall after its last write and before its next use."""
    whole, places = cutter.whole, cutter.places
    writes = {
        example_of(node.args[0]).untyped_storage(): k
        for k, node in enumerate(cutter.nodes)
        if _may_write(node)
    }

    def last_write(node: fx.Node) -> int:
        value = example_of(node)
        return writes.get(value.untyped_storage(), -1) if is_plain(value) else -1

    visible = {x for x in whole.outputs if x and x in places and _has_history(x)}
    visible |= {x for x in whole.inputs if _has_history(x) and last_write(x) >= 0}
    if any(adds_hook(user) for x in visible for user in x.users):
        raise RunsEagerly("it adds a hook to one of its results")
    if any(_is_used_in_checkpoint(x, whole.root) for x in visible):
        raise RunsEagerly("gradients pass through one of its results, inside a checkpoint")
    leading = set(visible)  # The gradients of visible tensors reach these.
    for node in reversed(cutter.nodes):
        if _may_write(node) or (_carries_gradients(node) and not leading.isdisjoint(node.users)):
            leading.add(node)
    spans = []
    for node in visible:
        ready = max(places.get(node, -1), last_write(node))
        if uses := [places[x] for x in node.users if x in leading and places[x] > ready]:
            spans.append((ready + 1, min(uses)))
    return spans


def _is_used_in_checkpoint(node: fx.Node, root: fx.GraphModule) -> bool:
    """Whether it is a result of a checkpoint's body, which also computes with it."""
    call = node.args[0] if node.target is operator.getitem else None
    if not isinstance(call, fx.Node) or call.target is not tag_activation_checkpoint:
        return False
    inner = root.get_submodule(call.args[0].target).graph.output_node().args[0][node.args[1]]
    return any(map(_carries_gradients, inner.users))


def _carries_gradients(node: fx.Node) -> bool:
    return any(x.requires_grad for x in tensors_in(example_of(node)))


def _has_history(node: fx.Node) -> bool:
    value = example_of(node)
    return isinstance(value, torch.Tensor) and value.requires_grad and not value.is_leaf


def _returns_its_argument(node: fx.Node) -> bool:
    first = node.args[0] if node.args and node.op.startswith("call") else None
    return isinstance(first, fx.Node) and example_of(first) is example_of(node)


def _may_write(node: fx.Node) -> bool:
    """Whether it writes its first argument, which has a history. `float` or `to` only return it.

    A write that is missed here crosses a cut, and so leaves the graph to PyTorch.
    """
    if node.target is not operator.setitem and not (
        _returns_its_argument(node) and _is_in_place(node)
    ):
        return False
    return _has_history(node.args[0]) and is_plain(example_of(node.args[0]))


def _is_in_place(node: fx.Node) -> bool:
    if inspect.isfunction(node.target):
        with suppress(TypeError):
            if (
                inspect.signature(node.target)
                .bind(*node.args, **node.kwargs)
                .arguments.get("inplace")
            ):
                return True
    name = str(getattr(node.target, "__name__", node.target)).partition(".")[0]
    return node.target in _ASSIGNMENTS or (name.endswith("_") and not name.startswith("__"))
