"""Resizing along one axis at a time. Positions are in elements of the source, centred on 0."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

from fusewright.graph.dtypes import DType
from fusewright.graph.index import Size, coordinates, estimate
from fusewright.graph.nodes import Node, apply, cast, iota, size_value, view, where
from fusewright.graph.reductions import reduce
from fusewright.graph.views import narrow, reshape, take
from fusewright.operators.arithmetic import clip, equal
from fusewright.operators.indexing import in_range
from fusewright.operators.shapes import expand_dims, move_axis, select
from fusewright.operators.windows import Slide, sliding_windows

Taps = list[tuple[Node, Node]]  # an int64 index and a weight for each element that is mixed
_GUESSES = 4


@dataclass(frozen=True)
class Filter:
    """Linear with a `radius` of 1, and cubic with 2, where `slope` is the kernel's slope at 1.

    A `stretch` above 1 widens it, which prevents aliasing when an axis shrinks.
    """

    radius: int
    slope: float = -0.75
    stretch: float = 1

    def taps(self, positions: Node) -> Taps:
        """The indices may lie outside the source."""
        below = apply("floor", positions)
        fraction, base = positions - below, cast(below, DType.int64)
        reach = math.ceil(self.radius * self.stretch)
        offsets = range(1 - reach, reach + 1)
        return [(base + k, self._weight(k - fraction if k > 0 else fraction - k)) for k in offsets]

    def _weight(self, distance: Node) -> Node:
        if self.stretch != 1:
            distance = apply("min", distance / self.stretch, self.radius)
        if self.radius == 1:
            return 1 - distance
        a = self.slope
        near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
        far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
        return where(distance <= 1, near, far)


def normalised(taps: Taps) -> Taps:
    total = functools.reduce(operator.add, (weight for _, weight in taps))
    return [(index, weight / total) for index, weight in taps]


def along(values: Node, x: Node, axis: int) -> Node:
    """Values that go with x's axes from `axis` on, in a shape that broadcasts."""
    return reshape(values, [*values.shape, *[1] * (x.rank - axis - values.rank)])


def resample(x: Node, axis: int, taps: Taps) -> Node:
    """A tap outside x reads the element at that end."""
    terms = (take(x, index, axis) * along(cast(weight, x.dtype), x, axis) for index, weight in taps)
    return functools.reduce(operator.add, terms)


def repeat(x: Node, axis: int, times: int) -> Node:
    """`numpy.repeat`: resizing to the nearest element by a whole factor, which is a view."""
    shape = [size * times if k == axis else size for k, size in enumerate(x.shape)]
    return view(
        x, shape, [i // times if k == axis else i for k, i in enumerate(coordinates(shape))]
    )


def resample_gradient(
    gradient: Node, axis: int, last: Node, depth: Size, taps_of: Callable[[Node], Taps]
) -> Node:
    """Each element of the source gathers from the `depth` results that may have read it. So no two
    threads add to one element, as they would in a scatter.

    `last` is a guess at each element's last reader, which may be a little too late.
    """
    count = gradient.shape[axis]
    guesses = expand_dims(apply("min", last, size_value(count - 1)), 1) - iota([1, _GUESSES], 1)
    is_read, _ = _weights(guesses, count, taps_of)
    latest = reduce("max", where(is_read, guesses, guesses - _GUESSES), [1], keepdims=True)
    readers = latest - size_value(depth - 1) + iota([1, depth], 1)
    values = take(gradient, readers, axis)
    return reduce("add", _shares(values, axis, readers, count, taps_of), [axis + 1])


def periodic_gradient(gradient: Node, slide: Slide, taps_of: Callable[[Node], Taps]) -> Node:
    """The same for a whole factor, where the readers are a window that slides."""
    axis, count = slide.axis, gradient.shape[slide.axis]
    shape = slide.count(count), slide.size
    readers = iota(shape, 0) * slide.stride + iota(shape, 1) - size_value(slide.before)
    taps = range(estimate(slide.size))
    if axis < gradient.rank - 1:  # whole rows are best gathered, since padding would copy them
        columns = [narrow(readers, 1, k, 1) for k in taps]
        shares = [_shares(take(gradient, x, axis), axis, x, count, taps_of) for x in columns]
        return functools.reduce(operator.add, (select(x, axis + 1, 0) for x in shares))
    values = move_axis(sliding_windows(gradient, [slide]), -1, axis + 1)
    windows = _shares(values, axis, readers, count, taps_of)
    return functools.reduce(operator.add, (select(windows, axis + 1, k) for k in taps))


def _shares(
    values: Node, axis: int, readers: Node, count: Size, taps_of: Callable[[Node], Taps]
) -> Node:
    """What each of `readers[source element, depth]` passes back of its gradient in `values`."""
    is_read, weights = _weights(readers, count, taps_of)
    shares = values * along(cast(weights, values.dtype), values, axis)
    return where(along(is_read, values, axis), shares, 0)


def _weights(readers: Node, count: Size, taps_of: Callable[[Node], Taps]) -> tuple[Node, Node]:
    """Whether each of `readers[source element, depth]` has read that element, and its weight."""
    length = readers.shape[0]
    own, last = iota([length, 1], 0), size_value(length - 1)
    hits = [(equal(clip(index, 0, last), own), weight) for index, weight in taps_of(readers)]
    weights = functools.reduce(operator.add, (where(hit, weight, 0) for hit, weight in hits))
    is_read = functools.reduce(operator.or_, (hit for hit, _ in hits)) & in_range(readers, count)
    return is_read, weights
