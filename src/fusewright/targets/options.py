"""What steers one compilation. All of it is part of the cache key."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeAlias

import msgspec

from fusewright.errors import FusewrightError

Attributes: TypeAlias = "Options | Mapping[str, Any] | str | None"


@dataclass(frozen=True)
class Options:
    """Switching off `simplify`, `fuse` or `schedule` narrows down a fault.

    `processor` is a key of `PROCESSORS`, or "host" for this machine's own. So is None, except
    that exported code then follows its description.
    """

    simplify: bool = True
    fuse: bool = True
    schedule: bool = True
    processor: Literal["host", "sse", "avx2", "avx512", "neon"] | None = None
    streams_weights: bool = False  # set by a front end for the pieces of a very large model
    # See docs/tuning.md. As in AKG, an attribute that is empty, false or 0 is not set.
    dim: str | int | bool | None = None
    online_tuning: Annotated[int, msgspec.Meta(ge=0, le=3)] | bool | None = None
    repository_path: str | None = None
    use_repo: bool = True
    soc_version: str | None = None  # the Ascend chip
    # For CUDA; see docs/cuda.md.
    compute_capability: str | None = None
    sm_count: int | None = None
    bind_block: str | int | None = None
    bind_thread: str | int | None = None
    enable_atomic_add: bool | None = None
    vendor_products: bool | None = None


def read_options(attrs: Attributes) -> Options:
    """From build attributes, as a dict or JSON. Those meant for AKG's own passes are ignored."""
    if isinstance(attrs, Options):
        return attrs
    try:
        if isinstance(attrs, str):
            return msgspec.json.decode(attrs or "{}", type=Options)
        if isinstance(attrs, Mapping) and isinstance(attrs.get("repository_path"), os.PathLike):
            attrs = {**attrs, "repository_path": os.fspath(attrs["repository_path"])}
        return msgspec.convert(attrs or {}, Options)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise FusewrightError(f"build attributes: {error}") from None
