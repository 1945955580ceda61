"""MindSpore's blocked layouts: FRACTAL_NZ, and those spelled like NCHW8c."""

from __future__ import annotations

import re
from dataclasses import dataclass

from fusewright.errors import GraphError
from fusewright.frontends.description.schema import quoted
from fusewright.graph.nodes import Node
from fusewright.graph.views import reshape, transpose
from fusewright.operators.shapes import merge_axes, move_axis, to_blocks, with_rank


def to_fractal(x: Node, rows: int = 16, columns: int = 16) -> Node:
    """[..., M, N] as [..., N / columns, M / rows, rows, columns]."""
    blocks = to_blocks(to_blocks(with_rank(x, 2), -2, rows), -1, columns)
    return move_axis(blocks, -2, -4)


def from_fractal(x: Node) -> Node:
    """The matrices, with the padding of their last blocks."""
    return merge_axes(merge_axes(move_axis(x, -4, -2), -2), -3)


def like_fractal(x: Node, fractal: Node) -> Node:
    """A plain row or column, shaped so that it broadcasts against a FRACTAL_NZ tensor."""
    x = with_rank(x, 2)
    *batch, rows, columns = x.shape
    block = fractal.shape[-2:]
    if rows == 1 and columns == 1:
        return reshape(x, (*batch, 1, 1, 1, 1))
    if 1 not in (rows, columns) or not isinstance(block[0], int) or not isinstance(block[1], int):
        raise GraphError(f"only a row or a column broadcasts against FRACTAL_NZ, not {x}")
    return to_fractal(x, 1, block[1]) if rows == 1 else to_fractal(x, block[0], 1)


@dataclass(frozen=True)
class Layout:
    """A letter for each dimension. A small letter is the inner block of its capital's axis."""

    letters: str
    blocks: dict[str, int]  # by capital

    @staticmethod
    def parse(text: str) -> Layout:
        letters = re.sub("[0-9]", "", text)
        blocks = {c.upper(): int(n) for n, c in re.findall("([0-9]{1,9})([a-z])", text)}
        is_spelled_right = re.fullmatch("(?:[A-Z]|[1-9][0-9]{0,8}[a-z]){1,16}", text)
        if not is_spelled_right or len({*letters}) < len(letters) or not {*blocks} <= {*letters}:
            raise GraphError(f"{quoted(text)} is not a layout")
        return Layout(letters, blocks)

    @property
    def axes(self) -> list[str]:
        return sorted(filter(str.isupper, self.letters))

    def check(self, x: Node) -> None:
        fits = x.rank == len(self.letters) and all(
            x.shape[self.letters.index(axis.lower())] == size for axis, size in self.blocks.items()
        )
        if not fits:
            raise GraphError(f"shape {list(x.shape)} does not fit the layout {self.letters}")

    def _paired(self) -> list[str]:
        """The letters in the alphabet's order, each block right after its axis."""
        return sorted(self.letters, key=lambda letter: (letter.upper(), letter))

    def unpack(self, x: Node) -> Node:
        """x with one dimension for each of `axes`."""
        self.check(x)
        x = transpose(x, [self.letters.index(letter) for letter in self._paired()])
        for k, axis in enumerate(self.axes):
            x = merge_axes(x, k) if axis in self.blocks else x
        return x

    def pack(self, x: Node) -> Node:
        for k, axis in reversed(list(enumerate(self.axes))):
            x = to_blocks(x, k, self.blocks[axis]) if axis in self.blocks else x
        return transpose(x, [self._paired().index(letter) for letter in self.letters])
