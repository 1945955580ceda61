"""Steers a description's compilation by what the repository holds for it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from fusewright.compiler.repository import Entry, Record, path_to_read, read_record
from fusewright.errors import ScheduleError
from fusewright.frontends.description import Source, read_document
from fusewright.graph.printing import printable
from fusewright.runtime.cache import cached
from fusewright.schedule.dim import extent
from fusewright.targets.options import Options
from fusewright.targets.pipeline import Compilation
from fusewright.targets.reproducer import reproducible
from fusewright.tuning.keys import keys_of


class Steered(NamedTuple):
    """`entry` is the one of ours that was used. `notes` say what was used or skipped, and why."""

    compilation: Compilation
    entry: Entry | None
    notes: list[str]


@dataclass(frozen=True)
class Advice:
    """The `record` belongs in the cache key."""

    record: Record = field(default_factory=Record)
    notes: tuple[str, ...] = ()

    def steer(self, compilation: Compilation) -> Steered:
        """The caller's attributes come first, then our own entries, then AKG's."""
        notes = list(self.notes)
        for entry in self.record.entries:
            name = f"the entry tuned on {entry.machine}"
            try:
                _require_same_subject(entry, compilation)
                steered = compilation.with_options(**entry.settings)
            except ScheduleError as error:
                notes.append(f"skipped {name}: {error}")
                continue
            used = described(entry.settings) or "the default tiling is the fastest"
            return Steered(steered, entry, [*notes, f"used {name}: {used}"])
        settings = {}
        for key, value in self.record.settings.items():
            if key not in compilation.tuned_attributes:
                notes.append(f"skipped AKG's {key}: this target has none")
            elif getattr(compilation.options, key):
                notes.append(f"skipped AKG's {key}: the caller gives one")
            else:
                settings[key] = value
        if settings:
            try:
                compilation = compilation.with_options(**settings)
                notes.append(f"used AKG's entry: {settings}")
            except ScheduleError as error:
                notes.append(f"skipped AKG's entry, which does not fit our axes: {error}")
        return Steered(compilation, None, notes)

    def explain(self, compilation: Compilation) -> tuple[Compilation, str]:
        """The steered compilation, and a text on the repository and the tiling space."""
        compilation, _, notes = self.steer(compilation)
        if compilation.options.dim:
            notes.append(f"dim: {compilation.options.dim}")
        for number, band in enumerate(compilation.with_options(dim=None).bands()):
            notes += [
                f"band {number} axis {k} ({space.axis} < {space.axis.extent}, {space.role.value}): "
                f"outer tile {space.outer}; inner tile {space.inner}"
                for k, space in enumerate(band.axes)
            ]
        return compilation, "\n".join(map(printable, notes))


def look_up(source: Source, options: Options) -> Advice:
    if not options.use_repo or not options.schedule:
        return Advice(notes=("the repository is switched off",))
    path = path_to_read(options)
    if not os.path.exists(path):
        return Advice(notes=("there is no repository",))
    keys = cached(("keys", source), lambda: keys_of(read_document(source)))
    record, left_out = read_record(path, keys)
    notes = [f"repository {path}", f"keys {keys.compute} {keys.shape} {keys.dtype}"]
    notes += [f"skipped {entry}" for entry in left_out]
    return Advice(record, (*notes, "no entry") if record == Record() else tuple(notes))


def described(settings: Mapping[str, str]) -> str:
    return " and ".join(f"{name} {value!r}" for name, value in settings.items())


def band_extents(compilation: Compilation) -> tuple[tuple[int, ...], ...]:
    with reproducible(compilation):
        bands = compilation.bands()
    return tuple(tuple(extent(space.axis) for space in band.axes) for band in bands)


def _require_same_subject(entry: Entry, compilation: Compilation) -> None:
    for name in compilation.tuned_attributes:
        if getattr(compilation.options, name):
            raise ScheduleError(f"the caller gives a {name}")
    if entry.machine != compilation.hardware:
        raise ScheduleError(f"this code is for {compilation.hardware or 'another target'}")
    if entry.bands != band_extents(compilation):
        raise ScheduleError("the kernel had other loop nests then")
