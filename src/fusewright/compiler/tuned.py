"""Gives a compilation the tilings that the tuner has found for its kernels.

These entries go by the kernel, and not by the program around it. So one serves each layer of a
model that has that kernel, in whichever front end's graph.
"""

from __future__ import annotations

import hashlib
import re
from collections import Counter
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeVar, cast

from fusewright.compiler.repository import KERNELS, Keys, tilings
from fusewright.errors import ScheduleError
from fusewright.kernel.ir import Buffer, Kernel
from fusewright.kernel.printing import format_kernel
from fusewright.schedule.dim import Band, Dim, Tile, fit, format_dim, read_dim
from fusewright.targets.pipeline import Compilation
from fusewright.targets.reproducer import reproducible

if TYPE_CHECKING:  # a target is imported only when it is used
    from fusewright.targets.cpu.compilation import CpuCompilation

_Any = TypeVar("_Any", bound=Compilation)
_Cpu = TypeVar("_Cpu", bound="CpuCompilation")

_NUMBERED_NAME = re.compile(r"\b([a-z])\d+\b")


@dataclass(frozen=True)
class TunableKernel:
    """The kernel of a band. `constants` are the buffers that it reads and that never change."""

    band: int
    kernel: Kernel
    constants: frozenset[Buffer]

    @property
    def keys(self) -> Keys:
        """The same for kernels that differ only in the names of their buffers, axes and sizes."""
        buffers = dict.fromkeys((*self.kernel.reads, *self.kernel.writes))
        names = {x: f"b{k}:{x.dtype}{'!' * (x in self.constants)}" for k, x in enumerate(buffers)}
        text = renumbered(format_kernel(self.kernel, names.__getitem__))
        digest = hashlib.sha256(text.encode()).hexdigest()[:32]
        return Keys(KERNELS, digest, "any", digest)


def renumbered(text: str) -> str:
    """With names such as i7 and s2 numbered from 0, in the order in which they first appear."""
    renamed: dict[str, str] = {}
    counts = Counter[str]()

    def rename(name: re.Match[str]) -> str:
        if name[0] not in renamed:
            renamed[name[0]] = f"{name[1]}{counts[name[1]]}"
            counts[name[1]] += 1
        return renamed[name[0]]

    return _NUMBERED_NAME.sub(rename, text)


def tunable_kernels(compilation: CpuCompilation) -> list[TunableKernel]:
    """Those that take tiles and run on each call."""
    constants = frozenset(compilation.constants)
    return [
        TunableKernel(number, kernel, constants.intersection(kernel.reads))
        for number, (kernel, _) in enumerate(compilation.scheduled.bands)
        if kernel and not constants.issuperset(kernel.writes)
    ]


def with_tilings(compilation: _Any) -> _Any:
    """The same compilation, with each of its kernels tiled as the repository says."""
    entries = tilings(compilation.options)
    known = {key: dim for machine, key, dim in entries if machine == compilation.hardware}
    if not known:
        return compilation
    cpu = cast("CpuCompilation", compilation)  # only CPUs are tuned
    dim: dict[tuple[int, int], Tile] = {}
    with reproducible(compilation):
        for tunable in tunable_kernels(cpu):
            if stored := known.get(tunable.keys.structure):
                dim |= _fitting(cpu, tunable, stored)
        return cast(_Any, tiled(cpu, dim)) if dim else compilation


def for_band(dim: str, band: int) -> Dim:
    """A lone kernel's tiles, as those of a band of its program."""
    return {(band, axis): tile for (_, axis), tile in read_dim(dim).items()}


def tiled(compilation: _Cpu, dim: Dim) -> _Cpu:
    """It shares the stages up to the plan, and only the bands that `dim` names are worked out."""
    options = replace(compilation.options, dim=format_dim(dim))
    named = {band for band, _ in dim}
    makers = enumerate(compilation.scheduled.bands)
    bands = [make() if number in named else Band(()) for number, (_, make) in makers]
    return compilation.assuming(options=options, tiles=fit(dim, bands))


def _fitting(compilation: CpuCompilation, tunable: TunableKernel, stored: str) -> Dim:
    """Nothing, if this release's solver no longer offers those tiles."""
    _, make = compilation.scheduled.bands[tunable.band]
    try:
        fit(read_dim(stored), [make()])
    except ScheduleError:
        return {}
    return for_band(stored, tunable.band)
