"""Runs two rounds at a time where a round would end by copying an array back into its memory.

The first round then writes into other memory, and the second writes back.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import replace

from fusewright.graph.control import counter, substituted, versions
from fusewright.graph.index import at_most, estimate, maximum
from fusewright.graph.nodes import Compound, Mosaic, Node, View, constant, parameter, topological
from fusewright.graph.views import Write, as_write, framed, overwrite, without_reshape
from fusewright.loops.open_loop import OpenLoop

_SMALLEST_COPY = 1024  # elements
_LARGEST_BODY = 64  # nodes; in a longer round the copy matters less than the time to compile
_FEWEST_ROUNDS = 8
_WIDEST_FRAME = 4  # elements in each dimension


def swaps_arrays(loop: OpenLoop) -> bool:
    """As `u, v = v, u` does."""
    sources = [versions(last)[-1] for last in loop.following]
    pairs = {pair for pair in zip(loop.carried, sources, strict=True) if pair[0] is not pair[1]}
    return any(own.size != 1 and (source, own) in pairs for own, source in pairs)


def double_buffered(loop: OpenLoop) -> OpenLoop | None:
    """If a stencil replaces most of an array that it reads, a loop that need not copy it back.

    It may carry one more array, after the others.
    """
    is_plain = not loop.checks and not any(isinstance(x, Compound) for x in loop.nodes)
    is_long = loop.count is not None and estimate(loop.count) >= _FEWEST_ROUNDS
    if not is_plain or not is_long or len(loop.nodes) > _LARGEST_BODY:
        return None
    for own, last in zip(loop.carried, loop.following, strict=True):
        *changes, first = versions(last)
        if estimate(own.size) < _SMALLEST_COPY:
            continue
        if first not in loop.carried:
            if _reads_moved(loop, first, own, own):
                return loop
        elif changes and (write := as_write(changes[-1])) and write.base is own:
            # The frame is copied too, so it must be no part that another thread could be writing.
            frames = [n - m for n, m in zip(own.shape, write.value.shape, strict=True)]
            is_most = all(at_most(frame, _WIDEST_FRAME) for frame in frames)
            if (
                is_most
                and write.is_contiguous
                and _reads_moved(loop, write.value, own, write.window)
            ):
                return _with_spare(loop, changes[-1], write)
    return None


def _with_spare(loop: OpenLoop, change: Node, write: Write) -> OpenLoop:
    """The write goes into one more carried array, and the two then change places."""
    own = write.base
    spare = parameter(own.shape, own.dtype)
    pieces = framed(own, write.value, write.starts)
    assert isinstance(pieces, Mosaic)
    filled: Node = spare
    for piece, placement in zip(pieces.operands, pieces.placements, strict=True):
        filled = overwrite(filled, piece, placement.starts, placement.steps)
    following = substituted(loop.following, {x: x for x in loop.outside} | {change: filled})
    initial = [*loop.initial, constant(0, own.dtype, own.shape)]
    return replace(
        loop, carried=[*loop.carried, spare], initial=initial, following=[*following, own]
    )


def _reads_moved(loop: OpenLoop, value: Node, array: Node, replaced: Node) -> bool:
    """Whether the value itself reads the array anywhere but at the elements that it replaces."""
    same = replaced.position if isinstance(replaced, View) else None
    stored = {x for last in loop.following for x in versions(last) if x is not value}
    views = [x for x in topological([value], loop.outside | stored) if isinstance(x, View)]
    return any(
        x.operands[0] is array and x.position != same and without_reshape(x) is x for x in views
    )


def in_pairs(loop: OpenLoop, close: Callable[[OpenLoop], list[Node]]) -> list[Node]:
    """The loop's results. `close` gives those of a loop over its pairs of rounds."""
    assert loop.count is not None
    pair = counter(loop.counter.number, maximum(loop.count, 0) // 2)
    first = loop.at_round(2 * pair, loop.carried)
    second = loop.at_round(2 * pair + 1, first.following)
    checks = list(map(operator.or_, first.checks, second.checks))
    return loop.finish(close(replace(second, counter=pair, checks=checks)), 2)
