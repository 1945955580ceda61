"""Exports descriptions and jitted functions as files."""

from __future__ import annotations

import os
from pathlib import Path

import msgspec

from fusewright.compiler.targets import compilation_of
from fusewright.export.files import Exported
from fusewright.export.platform import Platform
from fusewright.frontends.description import Description, DescriptionLike, read_description
from fusewright.options import Attributes, read_options


def export_description(
    description: DescriptionLike,
    folder: str | os.PathLike[str],
    attrs: Attributes = None,
    *,
    target: str | None = None,
) -> list[Path]:
    """Writes a kernel's code and JSON, and for a CPU its C header. Returns their paths."""
    return exported(read_description(description), attrs, target or "cpu").write(folder)


def exported(description: Description, attrs: Attributes, target: str) -> Exported:
    graph, signature = description.graph, description.signature
    compilation = compilation_of(target)(
        graph, signature, read_options(attrs), _platform(description)
    )
    return Exported(signature.name, compilation.export())


def _platform(description: Description) -> Platform:
    document = description.document
    stated = msgspec.structs.asdict(document.target_info) if document.target_info else {}
    stated["compute_capability"] = stated.get("compute_capability") or document.compute_capability
    return Platform(document.process, **stated, enable_atomic_add=description.enable_atomic_add)
