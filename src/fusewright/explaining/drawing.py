"""Lays out a region's graph: kernels from top to bottom as they run, each a box of operations.

A value that skips some kernels runs down a lane on the left, so no line crosses a box and the
picture grows in one direction only.
"""

from __future__ import annotations

from dataclasses import dataclass

from fusewright.explaining.model import Boundary, Kernel, Region

ROW, HEAD, WIDTH = 18, 30, 550
_GAP, _PADDING, _MARGIN = 22, 6, 14
_LANE, _LANES_WIDTH = 9, 90
_MOST_ROWS = 20
_DOTS, _WIDEST_ARC = 34, 30


@dataclass(frozen=True)
class Box:
    """`rows` operations are shown. `arcs` are the SVG paths between them, from the box's corner."""

    kernel: Kernel
    top: int
    height: int
    rows: int
    arcs: list[str]


@dataclass(frozen=True)
class Drawing:
    left: int
    height: int
    boxes: list[Box]
    edges: list[tuple[Boundary, str]]


def row_centre(row: int) -> tuple[int, int]:
    return _DOTS, HEAD + row * ROW + ROW // 2


def draw(region: Region) -> Drawing:
    boxes: dict[str, Box] = {}
    top = _PADDING
    for kernel in region.kernels:
        boxes[kernel.name] = box = _box(kernel, top)
        top += box.height + _GAP
    boundaries = [x for k in region.kernels for x in k.not_fused if x.reader == k.name]

    def ends(boundary: Boundary) -> tuple[int, int]:
        writer = boxes[boundary.writer]
        return writer.top + writer.height, boxes[boundary.reader].top

    # All that leaves one kernel shares a lane, as far as its last reader.
    reach = {x.writer: ends(x) for x in boundaries if ends(x)[1] - ends(x)[0] > _GAP}
    lanes = _lanes(reach)
    count = max(lanes.values(), default=-1) + 1
    left = _MARGIN + min(count * _LANE, _LANES_WIDTH)

    def path(boundary: Boundary) -> str:
        start, end = ends(boundary)
        if end - start == _GAP:
            return f"M{left + _DOTS} {start}V{end}"
        x = left - _MARGIN - lanes[boundary.writer] * (left - _MARGIN) / count
        return f"M{left} {start - _PADDING}H{x:.1f}V{end + HEAD // 2}H{left}"

    edges = [(boundary, path(boundary)) for boundary in boundaries]
    return Drawing(left, max(0, top - _GAP + _PADDING), list(boxes.values()), edges)


def _box(kernel: Kernel, top: int) -> Box:
    count = len(kernel.operations)
    rows = count if count <= _MOST_ROWS else _MOST_ROWS - 1  # the last row counts the rest
    arcs = []
    for row, operation in enumerate(kernel.operations[:rows]):
        for operand in (k for k in operation.operands if k < rows):
            (x, start), (_, end) = row_centre(operand), row_centre(row)
            bend = x - min(_WIDEST_ARC, 8 * (abs(row - operand) - 1))
            arcs.append(f"M{x} {start}C{bend} {start} {bend} {end} {x} {end}")
    return Box(kernel, top, HEAD + min(count, _MOST_ROWS) * ROW + _PADDING, rows, arcs)


def _lanes(spans: dict[str, tuple[int, int]]) -> dict[str, int]:
    """Gives each span the first lane that is free."""
    ends: list[int] = []
    lanes = {}
    for name, (start, end) in sorted(spans.items(), key=lambda item: item[1]):
        lanes[name] = lane = next((k for k, taken in enumerate(ends) if taken < start), len(ends))
        ends[lane : lane + 1] = [end]
    return lanes
