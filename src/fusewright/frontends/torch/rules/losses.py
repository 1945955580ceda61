"""The losses that check their data. The others decompose into elementwise operators."""

from __future__ import annotations

from fusewright.frontends.torch.rules.indexing import checked
from fusewright.frontends.torch.rules.registry import BadValueError, Site, rule
from fusewright.graph.index import Size
from fusewright.graph.nodes import Node, constant, size_value
from fusewright.graph.reductions import reduce
from fusewright.operators.arithmetic import widen
from fusewright.operators.losses import Likelihood, binary_cross_entropy

_NONE, _MEAN = 0, 1  # ATen's reductions; the third is the sum


@rule("nll_loss_forward", "nll_loss2d_forward")
def likelihood_loss(
    site: Site, x: Node, target: Node, weight: Node | None, reduction: int, ignored: Size
) -> tuple[Node, Node]:
    targets = Likelihood(x, target, weight, ignored)
    checked(site, targets.classes, x.shape[targets.axis])
    losses = targets.losses()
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
    share = widen(gradient) / widen(whole) if reduction == _MEAN else widen(gradient)
    return Likelihood(x, target, weight, ignored).gradient(share)


@rule("binary_cross_entropy")
def binary_loss(
    site: Site, x: Node, target: Node, weight: Node | None = None, reduction: int = _MEAN
) -> Node:
    x, target = site.operand(x), site.operand(site.aligned(target, x.shape))
    for name, chances in (("input", x), ("target", target)):
        message = f"all elements of {name} should be between 0 and 1"
        site.refuse(~((chances >= 0) & (chances <= 1)), BadValueError, message)
    losses = binary_cross_entropy(x, target)
    losses = losses * site.operand(site.aligned(weight, x.shape)) if weight else losses
    if reduction == _NONE:
        return losses
    loss = reduce("add", losses, range(losses.rank))
    return loss / size_value(losses.size, loss.dtype) if reduction == _MEAN else loss
