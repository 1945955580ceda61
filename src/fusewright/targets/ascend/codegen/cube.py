"""Emits a matrix product for the cube unit.

Tiles are written here as plain tensors, which is the only form of `mmadL1` that the vendor's
compiler takes. Its passes place them in L1 and L0C, give them the unit's blocked layout, and
double-buffer them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from fusewright.graph.dtypes import DType
from fusewright.graph.index import Index, ceil_div, minimum
from fusewright.kernel.ir import Buffer
from fusewright.schedule.matrices import Matrices
from fusewright.targets.ascend.codegen.mlir import Named, Writer, listed, tensor_type
from fusewright.targets.ascend.schedule.cube import CubeProduct, is_transposed, transposed

MULTIPLY = "hivm.hir.mmadL1"


class ProductEmitter:
    def __init__(
        self, writer: Writer, product: CubeProduct, arguments: Mapping[Buffer, Named]
    ) -> None:
        self.writer, self.product, self.arguments = writer, product, arguments

    def emit(self, first: Index, step: int) -> None:
        """The tiles from `first` on, `step` apart."""
        writer, product = self.writer, self.product
        shape = [product.rows, product.columns]
        with writer.tiles(product.counts, first, step) as (batch, down, across):
            corner = [batch, down * product.rows, across * product.columns]
            memory, sizes = self._window(product.result, corner, shape)
            sums, kind = self._sums(corner, sizes), tensor_type(DType.float32, sizes)
            window = f"[0, 0] {writer.mixed(sizes)} [1, 1]"
            part = writer.value(f"tensor.extract_slice {sums.name}{window} : {sums.type} to {kind}")
            writer.operation("store", [Named(part, kind)], memory)

    def _sums(self, corner: Sequence[Index], sizes: Sequence[Index]) -> Named:
        """The tile of the result at this corner, of which `sizes` lies inside the matrices."""
        writer, product, (batch, top, left) = self.writer, self.product, corner
        length, depth = product.left.shape[2], product.depth
        kind = tensor_type(DType.float32, [product.rows, product.columns])
        level = writer.axis(ceil_div(length, depth))
        empty = writer.value(f"tensor.empty() : {kind}")
        factors = {"a_transpose": product.left, "b_transpose": product.right}
        # The last mark keeps the vendor's passes from working out the sizes for themselves.
        marks = [*(name for name, x in factors.items() if is_transposed(x)), "already_set_real_mkn"]
        with writer.carrying(level, Named(empty, kind)) as (so_far, result):
            is_first = f"arith.cmpi eq, {writer.index(level)}, {writer.index(0)} : index"
            counts = sizes[0], minimum(depth, length - level * depth), sizes[1]
            inputs = [
                self._tile(product.left, [batch, top, level * depth], [product.rows, depth]),
                self._tile(product.right, [batch, level * depth, left], [depth, product.columns]),
                Named(writer.value(is_first), "i1"),
                *(Named(writer.index(count), "index") for count in counts),
            ]
            operands = f"ins({listed(inputs)}) outs({so_far}) -> {kind}"
            more = writer.value(f"{MULTIPLY} {{{', '.join(marks)}}} {operands}")
            writer.line(f"scf.yield {more} : {kind}")
        return result

    def _tile(self, factor: Matrices, corner: list[Index], shape: list[int]) -> Named:
        """Fetches a tile of a factor, which stays transposed if it lies so in memory."""
        if is_transposed(factor):
            factor, corner, shape = transposed(factor), [corner[0], *corner[:0:-1]], shape[::-1]
        writer, dtype = self.writer, factor.buffer.dtype
        tile = writer.allocate(dtype, shape, None)
        memory, sizes = self._window(factor, corner, shape)
        writer.operation("load", [memory], writer.part(tile, sizes))
        tensor = f"bufferization.to_tensor {tile.name} restrict writable : {tile.whole.type}"
        return Named(writer.value(tensor), tensor_type(dtype, shape))

    def _window(
        self, matrices: Matrices, corner: Sequence[Index], shape: Sequence[int]
    ) -> tuple[Named, list[Index]]:
        """What a tile of this shape covers of the matrices in memory, and the sizes of that."""
        ends = zip(shape, matrices.shape[1:], corner[1:], strict=True)
        sizes = [minimum(most, size - at) for most, size, at in ends]
        start = matrices.start + sum(at * n for at, n in zip(corner, matrices.strides, strict=True))
        array, dtype = self.arguments[matrices.buffer], matrices.buffer.dtype
        return self.writer.in_memory(array, dtype, start, sizes, matrices.strides[1:]), sizes
