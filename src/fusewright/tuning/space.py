"""A compilation's tilings: listed as AKG lists them, and as the steps of a search."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from typing import TypeVar

from fusewright.errors import ArgumentError
from fusewright.graph.index import estimate
from fusewright.schedule.dim import AxisSpace, Band, Dim, Tile
from fusewright.schedule.tiling import Role

_T = TypeVar("_T")

MOST_CANDIDATES = 2048
_OUTER_FACTORS, _INNER_FACTORS = (2, 4, 16), (2, 4)
# A band with fewer of the program's points than this is not worth the search's time.
_LEAST_SHARE = 1 / 64


def listed_space(bands: Sequence[Band], level: int) -> dict[str, list[list[int]]]:
    if level not in (1, 2):
        raise ArgumentError(f"a tiling space has the levels 1 and 2, not {level!r:.40}")
    axes = [space for band in bands for space in band.axes]
    listed = {
        "index": [[number, k] for number, band in enumerate(bands) for k in range(len(band.axes))],
        "c1_range": [[space.outer.least, space.outer.most] for space in axes],
        "c0_range": [[space.inner.least, space.inner.most] for space in axes],
        "c1_mod": [[space.outer.multiple] for space in axes],
        "c0_mod": [[space.inner.multiple] for space in axes],
    }
    if level == 2:
        rows = _combinations([_outer_candidates(band) for band in bands])
        listed["tuning_space"] = [list(itertools.chain(*row)) for row in rows]
    return listed


def _outer_candidates(band: Band) -> list[tuple[int, ...]]:
    """The solver's own come first."""

    def fits(sizes: tuple[int, ...]) -> bool:
        tiles = {space.axis: Tile(n, 1) for space, n in zip(band.axes, sizes, strict=True)}
        return not band.overflow(tiles)

    return list(filter(fits, _combinations([_outer_sizes(space) for space in band.axes])))


def _outer_sizes(space: AxisSpace) -> list[int]:
    """Powers of two of the solver's inner tile, since others would narrow the vectors."""
    unit = math.lcm(space.chosen.inner, space.outer.multiple)
    doubled = [unit << k for k in range(estimate(space.axis.extent).bit_length())]
    sizes = dict.fromkeys([space.chosen.outer, *doubled, space.outer.most])
    return [size for size in sizes if size in space.outer]


def _combinations(choices: Sequence[Sequence[_T]]) -> list[tuple[_T, ...]]:
    """All of them, or a seeded sample that starts as they do."""
    if math.prod(map(len, choices)) <= MOST_CANDIDATES:
        return list(itertools.product(*choices))
    pick = random.Random(0).choice
    drawn = [tuple(map(pick, choices)) for _ in range(MOST_CANDIDATES - 1)]
    return list(dict.fromkeys([tuple(choice[0] for choice in choices), *drawn]))


def neighbours(bands: Sequence[Band], dim: Dim) -> Iterator[Dim]:
    """The tilings that differ from `dim` along one axis, or as a band suggests."""
    points = [math.prod(estimate(space.axis.extent) for space in band.axes) for band in bands]
    least = _LEAST_SHARE * sum(points)
    for number, band in enumerate(bands):
        if points[number] < least:
            continue
        for tiles in band.suggestions:
            yield {**dim, **{(number, k): tile for k, tile in enumerate(tiles)}}
        for k, space in enumerate(() if band.suggestions else band.axes):
            now = dim.get((number, k), space.chosen)
            for tile in dict.fromkeys(_steps(space, now)):
                if tile != now and not space.refusal(tile):
                    yield {**dim, (number, k): tile}


def _steps(space: AxisSpace, now: Tile) -> Iterator[Tile]:
    whole, is_parallel = space.outer.most, space.role is Role.PARALLEL

    def tile(outer: int, inner: int) -> Tile:
        rounded = -(-outer // inner) * inner
        return Tile(max(space.outer.least, min(whole, rounded)), inner)

    # An outer tile along a sum keeps its number of steps, on which the rounding error depends.
    steps = -(-space.chosen.outer // space.chosen.inner)
    for inner in (1, *_scaled(now.inner, _INNER_FACTORS)):
        yield tile(max(now.outer, 2 * inner) if is_parallel else steps * inner, inner)
    for outer in (whole, *_scaled(now.outer, _OUTER_FACTORS)) if is_parallel else ():
        yield tile(outer, now.inner)


def _scaled(size: int, factors: Sequence[int]) -> list[int]:
    return [n for factor in factors for n in (size * factor, max(1, size // factor))]
