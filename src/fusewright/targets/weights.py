"""The file of weights that goes with exported code. docs/export-format.md describes it."""

from __future__ import annotations

import hashlib
import itertools
import struct
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fusewright.graph.primitives import Array

SUFFIX = ".weights"
MAGIC, VERSION = b"FWWEIGHT", 1
# The magic, the version, the identity, the length of the file, and the two sums of its body.
HEADER = struct.Struct("<8sQ24sQQQ")
IDENTIFYING_BYTES = 40  # up to the end of the identity

_ALIGNMENT = 64
_WORDS_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class Weights:
    """A finished file. It holds a kernel's last inputs, each at its offset."""

    content: memoryview
    offsets: tuple[int, ...]

    @property
    def header(self) -> bytes:
        return bytes(self.content[: HEADER.size])

    @property
    def sums(self) -> tuple[int, int]:
        *_, plain, running = HEADER.unpack(self.header)
        return plain, running

    def about(self, name: str) -> dict[str, object]:
        """What the JSON beside the code says of it."""
        return {
            "file": name + SUFFIX,
            "version": VERSION,
            "bytes": len(self.content),
            "header": self.header.hex(),
        }


class WeightsWriter:
    """Fill `arrays`, which are bytes in the file's own memory, and then call `finish`."""

    def __init__(self, lengths: Sequence[int]) -> None:
        padded = (length + -length % _ALIGNMENT for length in lengths)
        *self._offsets, end = itertools.accumulate(padded, initial=HEADER.size)
        self._content = np.zeros(end, np.uint8)
        self.arrays = [self._content[at:][:n] for at, n in zip(self._offsets, lengths, strict=True)]

    def finish(self, code: bytes) -> Weights:
        """The identity covers the values too, so the weights of a retrained model are refused."""
        body = self._content[HEADER.size :]
        identity = hashlib.sha256(code)
        identity.update(body.data)
        fields = MAGIC, VERSION, identity.digest(), len(self._content), *_sums(body.view("<u8"))
        HEADER.pack_into(self._content.data, 0, *fields)
        return Weights(self._content.data, tuple(self._offsets))


def bytes_of(array: Array) -> Array:
    return np.ravel(array).view(np.uint8)


def _sums(words: Array) -> tuple[int, int]:
    """Fletcher's checksum modulo 2**64: the sum of the words, and that of their running sums."""
    plain = running = 0
    for start in range(0, len(words), _WORDS_AT_ONCE):
        prefixes = np.cumsum(words[start : start + _WORDS_AT_ONCE])
        running += plain * len(prefixes) + int(prefixes.sum())
        plain += int(prefixes[-1])
    return plain % 2**64, running % 2**64
