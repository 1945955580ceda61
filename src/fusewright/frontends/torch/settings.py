"""The `options` of `torch.compile`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from fusewright.errors import FusewrightError
from fusewright.targets.options import Options


@dataclass(frozen=True)
class Settings:
    """With `freeze`, work on the weights alone is done once. With `strict`, nothing falls back."""

    freeze: bool = False
    strict: bool = False
    options: Options = field(default_factory=Options)

    @staticmethod
    def read(given: Mapping[str, Any] | None) -> Settings:
        """The compiler's own options stand beside the two above."""
        rest = dict(given or {})
        own = {name: rest.pop(name) for name in ("freeze", "strict") if name in rest}
        if unknown := rest.keys() - vars(Options()):
            raise FusewrightError(f"unknown option {min(map(str, unknown))!r}")
        try:
            return msgspec.convert(own | {"options": rest}, Settings)
        except msgspec.ValidationError as error:
            raise FusewrightError(f"options: {error}") from None
