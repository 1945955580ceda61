"""What has changed from one call of a function to the next. It steers speed, never results."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from fusewright.frontends.numpy.script import is_same_value


@dataclass
class Record:
    """Of a number at one site: an argument, a dimension, or an operand on some line."""

    first: Any
    has_changed: bool = False
    has_been_one: bool = False
    is_free: bool = False  # it has been seen to follow no other size


class History:
    """Sizes go through three stages, so that three compilations serve all shapes.

    They start as constants; those that change become symbols; and if that proves too narrow, the
    history turns `is_loose`, and all but the shortest dimensions are symbols that may be 1.
    """

    def __init__(self) -> None:
        self.is_loose = False
        self._records: dict[Hashable, Record] = {}
        self._is_dynamic = False

    def note(self, site: Hashable, value: Any) -> Record:
        record = self._records.setdefault(site, Record(value))
        record.has_changed = record.has_changed or not is_same_value(record.first, value)
        return record

    def note_arguments(self, dimensions: Iterable[tuple[Hashable, int]]) -> None:
        is_news = False
        for site, size in dimensions:
            record = self._records.setdefault(site, Record(size))
            before = record.has_changed, record.has_been_one
            self.note(site, size).has_been_one |= size == 1
            is_news |= record.has_changed and before != (True, record.has_been_one)
        self.is_loose |= is_news and self._is_dynamic
        self._is_dynamic |= is_news
