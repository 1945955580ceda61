"""Lays out a region's graph: kernels from top to bottom as they run, each a box of operations.

A value that skips some kernels runs down a lane on the left, so no line crosses a box and the
picture grows in one direction only. The box of a loop or a branch holds a drawing of each body.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fusewright.explaining.model import Boundary, Kernel

ROW, HEAD, WIDTH = 18, 30, 550
_GAP, _PADDING, _MARGIN = 22, 6, 14
_LANE, _LANES_WIDTH, _INNER_LANES_WIDTH = 9, 90, 18
_MOST_ROWS = 20
_DOTS, _WIDEST_ARC = 34, 30
_NARROWEST = 380  # deep bodies stop shrinking here


@dataclass(frozen=True)
class Box:
    """`rows` operations are shown. `arcs` are the SVG paths between them, from the box's corner.

    Each of `bodies` is a heading, the top of a drawing within the box, and that drawing.
    """

    kernel: Kernel
    top: int
    height: int
    rows: int
    arcs: list[str]
    bodies: list[tuple[str, int, Drawing]]


@dataclass(frozen=True)
class Drawing:
    """The boxes start at `left`, and are `width` wide."""

    left: int
    width: int
    height: int
    boxes: list[Box]
    edges: list[tuple[Boundary, str]]


def row_centre(row: int) -> tuple[int, int]:
    return _DOTS, HEAD + row * ROW + ROW // 2


def draw(kernels: Sequence[Kernel], room: int | None = None) -> Drawing:
    """`room` is the width of the box that it goes into."""
    boundaries = [x for k in kernels for x in k.not_fused if x.reader == k.name]
    places = {kernel.name: k for k, kernel in enumerate(kernels)}
    # All that leaves one kernel shares a lane, as far as its last reader.
    spans = ((x.writer, places[x.writer], places[x.reader]) for x in boundaries)
    lanes = _lanes({name: (start, end) for name, start, end in spans if end - start > 1})
    count = max(lanes.values(), default=-1) + 1
    left = _MARGIN + min(count * _LANE, _LANES_WIDTH if room is None else _INNER_LANES_WIDTH)
    width = WIDTH if room is None else room - left - _PADDING
    if width < _NARROWEST:
        left, width = 0, room or WIDTH
    boxes, top = [], _PADDING
    for kernel in kernels:
        boxes.append(_box(kernel, top, width))
        top += boxes[-1].height + _GAP

    def path(boundary: Boundary) -> str:
        writer, reader = boxes[places[boundary.writer]], boxes[places[boundary.reader]]
        start, end = writer.top + writer.height, reader.top
        if end - start == _GAP:
            return f"M{left + _DOTS} {start}V{end}"
        x = max(0, left - _MARGIN) * (1 - lanes[boundary.writer] / count)
        return f"M{left} {start - _PADDING}H{x:.1f}V{end + HEAD // 2}H{left}"

    edges = [(boundary, path(boundary)) for boundary in boundaries]
    return Drawing(left, width, max(0, top - _GAP + _PADDING), boxes, edges)


def _box(kernel: Kernel, top: int, width: int) -> Box:
    count = len(kernel.operations)
    rows = count if count <= _MOST_ROWS else _MOST_ROWS - 1  # the last row counts the rest
    arcs = []
    for row, operation in enumerate(kernel.operations[:rows]):
        for operand in (k for k in operation.operands if k < rows):
            (x, start), (_, end) = row_centre(operand), row_centre(row)
            bend = x - min(_WIDEST_ARC, 8 * (abs(row - operand) - 1))
            arcs.append(f"M{x} {start}C{bend} {start} {bend} {end} {x} {end}")
    height, bodies = HEAD + min(count, _MOST_ROWS) * ROW, []
    for body in kernel.bodies:
        bodies.append((body.heading, height + ROW, inner := draw(body.kernels, width)))
        height += ROW + inner.height
    return Box(kernel, top, height + _PADDING, rows, arcs, bodies)


def _lanes(spans: dict[str, tuple[int, int]]) -> dict[str, int]:
    """Gives each span the first lane that is free."""
    ends: list[int] = []
    lanes = {}
    for name, (start, end) in sorted(spans.items(), key=lambda item: item[1]):
        lanes[name] = lane = next((k for k, taken in enumerate(ends) if taken <= start), len(ends))
        ends[lane : lane + 1] = [end]
    return lanes
