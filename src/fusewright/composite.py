"""AKG's `composite` module, so that code written for it ports by changing the import."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from fusewright.api import descriptions as api
from fusewright.errors import ArgumentError
from fusewright.frontends.description import DescriptionLike
from fusewright.targets.options import Attributes, read_options


@dataclass(frozen=True)
class Module:
    """Call it with an array for each input, and then one for each output."""

    kernel: Any

    def __call__(self, *arrays: Any) -> None:
        signature = self.kernel.signature
        inputs, outputs = len(signature.inputs), len(signature.results)
        if len(arrays) != inputs + outputs:
            raise ArgumentError(
                f"kernel {signature.name!r} takes {inputs} inputs and then {outputs} outputs, "
                f"not {len(arrays)} arrays"
            )
        self.kernel(*arrays[:inputs], out=arrays[inputs:])


def build(
    kernel_desc: DescriptionLike, attrs: Attributes = None, poly: bool = True, use_repo: bool = True
) -> Module:
    """`poly` chooses between AKG's two schedulers, and has no effect here."""
    options = read_options(attrs)
    return Module(api.build(kernel_desc, options if use_repo else replace(options, use_repo=False)))


def get_tiling_space(
    kernel_desc: DescriptionLike, level: int = 1, attr: Attributes = None
) -> dict[str, list[list[int]]]:
    return api.get_tiling_space(kernel_desc, level, attr)
