"""Reads MindSpore's fused-kernel descriptions into graphs."""

from fusewright.frontends.description.reader import Description, read_description, with_operators
from fusewright.frontends.description.source import (
    DescriptionLike,
    Source,
    load_description,
    read_document,
)

__all__ = [
    "Description",
    "DescriptionLike",
    "Source",
    "load_description",
    "read_description",
    "read_document",
    "with_operators",
]
