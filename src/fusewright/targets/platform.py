"""Where exported code will run."""

from __future__ import annotations

from dataclasses import dataclass

from fusewright.llvm.processor import Processor


@dataclass(frozen=True)
class TargetInfo:
    """A description's `target_info`. Each target reads the fields that are its own."""

    system: str | None = None
    arch: str | None = None
    feature: str | None = None
    cpu: str | None = None
    compute_capability: str | None = None
    sm_count: int | None = None


@dataclass(frozen=True)
class Platform(TargetInfo):
    """All that is known of the caller. A processor named in the options comes first."""

    process: str | None = None
    enable_atomic_add: bool = False  # the caller zeroes the destination of a sum
    host: Processor | None = None  # of the machine that asked, if another may do the compiling
