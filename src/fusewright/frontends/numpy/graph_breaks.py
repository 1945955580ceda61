"""The reasons for which a region ends. None of them is an error unless the user is strict."""

from __future__ import annotations

from typing import Any

from fusewright.errors import UnsupportedError


class GraphBreak(UnsupportedError):
    """Python runs the operation at `origin`. The interpreter fills in where that is."""

    origin = ""
    attempt: Any = None  # the NumPy function and the arguments that had no rule
    is_array_work = False  # NumPy will do work that a kernel might have done
    checkpoint: int | None = None  # the last at which the region can end, if not the latest

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.origins: list[str] = []  # that line, and those of the calls and loops around it

    def detached(self) -> GraphBreak:
        """A traceback would keep the user's frames alive until the collector next runs."""
        error: BaseException | None = self
        while error is not None:
            error.__traceback__, error = None, error.__cause__ or error.__context__
        return self


class NotUniform(GraphBreak):
    """It needs a value or a type that changes from round to round, so unrolling may help."""


class NothingToCompile(GraphBreak):
    """As for empty or overlapping arrays, which NumPy handles even for a strict function."""


class StrictError(UnsupportedError):
    """What `strict=True` raises."""


class ReadAgain(BaseException):
    """More sizes have become symbols, so the region is read again from its start."""
