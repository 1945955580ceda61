"""What `explain` returns."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import msgspec

from fusewright.errors import ArgumentError
from fusewright.explaining.measure import Stopwatch
from fusewright.explaining.model import Explanation, Fallback, Flow, Kernel
from fusewright.explaining.outline import Outline
from fusewright.explaining.regions import report_on
from fusewright.explaining.text import as_text
from fusewright.graph.printing import printable
from fusewright.system.files import replacing

_LONGEST_MEASUREMENT = 60


class Report(str):
    """The report's text, which can also give itself as JSON or as a page."""

    _explanation: Explanation
    _outlines: Sequence[Outline]

    @classmethod
    def of(
        cls, title: str, outlines: Sequence[Outline], stopwatch: Stopwatch | None = None
    ) -> Self:
        explanation = Explanation(printable(title), [report_on(x, stopwatch) for x in outlines])
        report = cls(as_text(explanation))
        report._explanation, report._outlines = explanation, outlines
        return report

    @property
    def graphs(self) -> list[Flow]:
        return self._explanation.graphs

    @property
    def kernels(self) -> list[Kernel]:
        return self._explanation.kernels

    @property
    def fallbacks(self) -> list[Fallback]:
        return [fallback for graph in self.graphs for fallback in graph.fallbacks]

    def measured(self, seconds: float = 0.02) -> Self:
        """The same report, with each kernel timed for about `seconds`."""
        if not 0 <= seconds <= _LONGEST_MEASUREMENT:
            raise ArgumentError(f"seconds must lie between 0 and {_LONGEST_MEASUREMENT}")
        return self.of(self._explanation.title, self._outlines, Stopwatch(seconds))

    def json(self) -> str:
        return json.dumps(
            msgspec.to_builtins(self._explanation, enc_hook=lambda code: code.listing)
        )

    def html(self) -> str:
        from fusewright.explaining.page import as_page

        return as_page(self._explanation)

    def save(self, path: str | os.PathLike[str]) -> None:
        """As a page if the name ends in .html, as JSON for .json, and otherwise as text."""
        forms = {".html": self.html, ".htm": self.html, ".json": self.json}
        content = forms.get(Path(path).suffix.lower(), self.__str__)()
        with replacing(Path(path)) as file:
            file.write(f"{content}\n".encode())

    def __repr__(self) -> str:
        return str(self)

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)

    def _repr_html_(self) -> str:
        from fusewright.explaining.page import as_frame

        return as_frame(self._explanation)
