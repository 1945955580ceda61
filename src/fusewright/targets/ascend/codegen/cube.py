"""Emits a matrix product for the cube unit.

Tiles are written here as plain matrices. The vendor's passes give them the unit's blocked layout,
and double-buffer them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from fusewright.graph.dtypes import DType
from fusewright.graph.index import Index, ceil_div, minimum
from fusewright.kernel.ir import Buffer
from fusewright.schedule.matrices import Matrices
from fusewright.targets.ascend.codegen.mlir import Memref, Named, Writer
from fusewright.targets.ascend.schedule.cube import CubeProduct, is_transposed, transposed

MULTIPLY, WRITE_OUT = "mmadL1", "fixpipe {dma_mode = #hivm.dma_mode<nz2nd>}"
# Without this mark the vendor's passes try to add a fixpipe, and crash.
_MARK = "fixpipe_for_result_already_inserted = true"


def emit_product(
    writer: Writer, product: CubeProduct, arguments: Mapping[Buffer, Named], first: Index, step: int
) -> None:
    """The tiles from `first` on, `step` apart."""

    def window(matrices: Matrices, corner: Sequence[Index], tile: Memref) -> tuple[Named, Named]:
        """What a tile covers of the matrices in memory, and the same part of the tile."""
        ends = zip(tile.shape, matrices.shape[1:], corner[1:], strict=True)
        sizes = [minimum(most, size - at) for most, size, at in ends]
        start = matrices.start + sum(at * n for at, n in zip(corner, matrices.strides, strict=True))
        array, dtype = arguments[matrices.buffer], matrices.buffer.dtype
        memory = writer.in_memory(array, dtype, start, sizes, matrices.strides[1:])
        return memory, writer.part(tile, sizes)

    def fetched(factor: Matrices, corner: list[Index], shape: list[int]) -> Named:
        if is_transposed(factor):
            factor, corner, shape = transposed(factor), [corner[0], *corner[:0:-1]], shape[::-1]
        tile = writer.allocate(factor.buffer.dtype, shape, "cbuf")
        memory, local = window(factor, corner, tile)
        writer.operation("load", [memory], local)
        return tile.whole

    rows, columns, depth = product.rows, product.columns, product.depth
    length = product.left.shape[2]
    with writer.tiles(product.counts, first, step) as (batch, down, across):
        top, left = down * rows, across * columns
        sums = writer.allocate(DType.float32, [rows, columns], "cc")
        with writer.loop(writer.axis(ceil_div(length, depth))) as level:
            a = fetched(product.left, [batch, top, level * depth], [rows, depth])
            b = fetched(product.right, [batch, level * depth, left], [depth, columns])
            test = f"arith.cmpi eq, {writer.index(level)}, {writer.index(0)} : index"
            sizes = (
                minimum(rows, product.result.shape[1] - top),
                minimum(depth, length - level * depth),
                minimum(columns, product.result.shape[2] - left),
            )
            inputs = [a, b, Named(writer.value(test), "i1")]
            inputs += [Named(writer.index(size), "index") for size in sizes]
            factors = {"a_transpose": product.left, "b_transpose": product.right}
            marks = [*(name for name, x in factors.items() if is_transposed(x)), _MARK]
            writer.operation(f"{MULTIPLY} {{{', '.join(marks)}}}", inputs, sums.whole)
        memory, local = window(product.result, [batch, top, left], sums)
        writer.operation(WRITE_OUT, [local], memory)
