"""The tilings that a contraction accepts: inner tiles pick one of the solver's register tiles."""

from __future__ import annotations

from dataclasses import replace

from fusewright.graph.index import Axis
from fusewright.schedule.dim import AxisSpace, Band, Span, Tile, Tiles, extent, fixed_axis
from fusewright.targets.cpu.schedule.contraction.choice import Chooser
from fusewright.targets.cpu.schedule.contraction.product import Choice

_NAMED_SHAPES = 12


def band(chooser: Chooser) -> Band:
    kernel = chooser.kernel
    choices = sorted(chooser.candidates(), key=lambda choice: choice.cycles)
    shapes = list(dict.fromkeys(tuple(_count(x, a) for a in kernel.outer) for x in choices))
    likely = shapes[:_NAMED_SHAPES]

    def space(axis: Axis) -> AxisSpace:
        fixed = fixed_axis(kernel, axis, "a contraction is blocked to suit its packed operands")
        if axis in kernel.inner:
            return fixed
        inner = Span(1, max(_count(x, axis) for x in choices), reason="it is held in registers")
        return replace(fixed, inner=inner, chosen=Tile(extent(axis), _count(choices[0], axis)))

    def overflow(tiles: Tiles) -> str | None:
        if any(_suits(choice, tiles) for choice in choices):
            return None
        named = ", ".join(" x ".join(map(str, shape)) for shape in likely)
        return f"the contraction has no such register tile; the likeliest are {named}"

    suggestions = tuple(
        tuple(Tile(extent(axis), n) for axis, n in zip(kernel.outer, shape, strict=True))
        for shape in likely
    )
    return Band(tuple(map(space, kernel.axes)), overflow, suggestions)


def choice_for(chooser: Chooser, tiles: Tiles) -> Choice:
    """The cheapest that has these inner tiles."""
    suited = (choice for choice in chooser.candidates() if _suits(choice, tiles))
    return chooser.cheapest(suited)


def _count(choice: Choice, axis: Axis) -> int:
    return (choice.packed | choice.unrolled).get(axis, 1)


def _suits(choice: Choice, tiles: Tiles) -> bool:
    return all(x.inner in (1, x.outer, _count(choice, axis)) for axis, x in tiles.items())
