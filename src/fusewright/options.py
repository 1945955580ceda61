"""What steers one compilation. All of it is part of the cache key."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    """Switching off `simplify`, `fuse` or `schedule` narrows down a fault.

    `processor` is a key of `PROCESSORS`, or None for this machine's own.
    """

    simplify: bool = True
    fuse: bool = True
    schedule: bool = True
    processor: str | None = None
