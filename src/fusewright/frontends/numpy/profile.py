"""What has changed from one call of a region to the next. It steers speed, never results."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from fusewright.frontends.numpy.graph_breaks import ReadAgain
from fusewright.frontends.numpy.wrapper import is_same_value


@dataclass
class Record:
    """Of one number that enters a region, or of one dimension of an array."""

    first: Any
    has_changed: bool = False
    has_been_one: bool = False
    is_free: bool = False  # it has been seen to follow no other size


class Profile:
    """Sizes go through three stages, so that three compilations serve all shapes.

    They start as constants; those that change become symbols; and if that proves too narrow, the
    profile turns `is_loose`, and all but the shortest dimensions are symbols that may be 1.
    """

    def __init__(self) -> None:
        self.is_loose = False
        self._records: dict[Hashable, Record] = {}
        self._is_dynamic = self._was_dynamic = False

    def begin_call(self) -> None:
        self._was_dynamic = self._is_dynamic

    def note(self, site: Hashable, value: Any) -> Record:
        record = self._records.setdefault(site, Record(value))
        record.has_changed = record.has_changed or not is_same_value(record.first, value)
        return record

    def note_dimension(self, site: Hashable, length: int) -> Record:
        record = self._records.setdefault(site, Record(length))
        before = record.has_changed, record.has_been_one
        self.note(site, length).has_been_one |= length == 1
        if record.has_changed and before != (True, record.has_been_one):
            self._is_dynamic = True
            if self._was_dynamic and not self.is_loose:
                self.is_loose = True
                raise ReadAgain
        return record
