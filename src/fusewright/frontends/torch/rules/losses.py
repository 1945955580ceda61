"""The losses that check their data. The others decompose into elementwise operators."""

from __future__ import annotations

from fusewright.frontends.torch.rules.indexing import checked
from fusewright.frontends.torch.rules.registry import BadValueError, Site, rule
from fusewright.graph.index import Size
from fusewright.graph.nodes import Node, apply, constant, size_value, where
from fusewright.graph.reductions import reduce
from fusewright.graph.views import take
from fusewright.operators.arithmetic import not_equal, widen
from fusewright.operators.indexing import as_positions, one_hot, take_along
from fusewright.operators.shapes import expand_dims, split_axis

_NONE, _MEAN = 0, 1  # ATen's reductions; the third is the sum
_LEAST_LOGARITHM = -100  # where PyTorch cuts it off


class _Targets:
    def __init__(self, x: Node, target: Node, weight: Node | None, ignored: Size) -> None:
        self.axis = min(x.rank - 1, 1)  # of the classes
        target = as_positions(target if x.rank > 1 else split_axis(expand_dims(target, 0), 0, []))
        self.is_counted = not_equal(target, size_value(ignored))
        self.classes = where(self.is_counted, target, 0)
        weights = take(widen(weight), self.classes, 0) if weight else constant(1, x.dtype.widened)
        self.weights = where(self.is_counted, weights, 0)


@rule("nll_loss_forward", "nll_loss2d_forward")
def likelihood_loss(
    site: Site, x: Node, target: Node, weight: Node | None, reduction: int, ignored: Size
) -> tuple[Node, Node]:
    targets = _Targets(x, target, weight, ignored)
    classes = expand_dims(checked(site, targets.classes, x.shape[targets.axis]), targets.axis)
    picked = split_axis(take_along(x, classes, targets.axis), targets.axis, [])
    losses = where(targets.is_counted, -widen(picked) * targets.weights, 0)
    if reduction == _NONE and x.rank > 1:
        return losses, constant(0, x.dtype)
    loss, whole = (reduce("add", y, range(y.rank)) for y in (losses, targets.weights))
    return loss / whole if reduction == _MEAN else loss, whole


@rule("nll_loss_backward", "nll_loss2d_backward")
def likelihood_gradient(
    site: Site,
    gradient: Node,
    x: Node,
    target: Node,
    weight: Node | None,
    reduction: int,
    ignored: Size,
    whole: Node,
) -> Node:
    targets = _Targets(x, target, weight, ignored)
    share = widen(gradient) / widen(whole) if reduction == _MEAN else widen(gradient)
    slopes = expand_dims(where(targets.is_counted, -targets.weights * share, 0), targets.axis)
    return one_hot(targets.classes, x.shape[targets.axis], targets.axis, slopes, 0)


@rule("binary_cross_entropy")
def binary_cross_entropy(
    site: Site, x: Node, target: Node, weight: Node | None = None, reduction: int = _MEAN
) -> Node:
    x, target = site.operand(x), site.operand(site.aligned(target, x.shape))
    for name, chances in (("input", x), ("target", target)):
        message = f"all elements of {name} should be between 0 and 1"
        site.refuse(~((chances >= 0) & (chances <= 1)), BadValueError, message)
    hit, miss = (apply("max", y, _LEAST_LOGARITHM) for y in (apply("log", x), apply("log1p", -x)))
    losses = (target - 1) * miss - target * hit
    losses = losses * site.operand(site.aligned(weight, x.shape)) if weight else losses
    if reduction == _NONE:
        return losses
    loss = reduce("add", losses, range(losses.rank))
    return loss / size_value(losses.size, loss.dtype) if reduction == _MEAN else loss
