"""Turns whatever stands for a description into bytes, and those into a document."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

import msgspec

from fusewright.errors import FusewrightError
from fusewright.frontends.description import limits
from fusewright.frontends.description.schema import Document
from fusewright.graph.printing import printable

if TYPE_CHECKING:
    from fusewright.frontends.description.registry import Operator

DescriptionLike: TypeAlias = "Source | Mapping[str, Any] | str | bytes | os.PathLike[str]"

_UNNAMED = "description"


@dataclass(frozen=True)
class Source:
    """`name` is for messages. `content` is not parsed yet, so that a cache hit need not.

    `operators` are registered ones that go with it, and come before those of the process.
    """

    name: str = field(compare=False)
    content: bytes
    operators: Mapping[str, Operator] = field(default_factory=dict, compare=False, repr=False)

    def __post_init__(self) -> None:
        _check_size(self.content, self.name)


def read_document(source: Source) -> Document:
    try:  # msgspec's own decoder reads neither NaN nor UTF-16
        return msgspec.convert(json.loads(source.content), Document, strict=False)
    except msgspec.ValidationError as error:
        raise FusewrightError(f"{source.name}: not a kernel description: {error}") from None
    except ValueError as error:
        raise FusewrightError(f"{source.name}: not valid JSON: {error}") from None
    except RecursionError:
        raise FusewrightError(f"{source.name}: the JSON is nested too deeply") from None


def parse_json(text: str | bytes, name: str, **options: Any) -> Any:
    content = text.encode(errors="surrogatepass") if isinstance(text, str) else text
    _check_size(content, name)
    return json.loads(content, **options)


def _check_size(content: bytes, name: str) -> None:
    """Refuses at once what would be too large once parsed. Brackets in strings count too."""
    if len(content) > limits.FILE_BYTES:
        raise FusewrightError(f"{name}: larger than {limits.FILE_BYTES >> 20} MiB")
    if content.count(b"[") + content.count(b"{") > limits.CONTAINERS:
        raise FusewrightError(f"{name}: more than {limits.CONTAINERS:,} arrays and objects")


def load_description(description: DescriptionLike) -> Source:
    """Takes a dict, JSON as text or bytes, or a path. A string that opens with `{` is JSON."""
    if isinstance(description, Source):
        return description
    if isinstance(description, bytes):
        return Source(_UNNAMED, description)
    if isinstance(description, Mapping):
        try:
            return Source(_UNNAMED, json.dumps(dict(description)).encode())
        except (TypeError, ValueError, RecursionError) as error:
            raise FusewrightError(f"{_UNNAMED}: cannot be written as JSON: {error}") from None
    if isinstance(description, str) and description.lstrip("\ufeff \t\r\n").startswith("{"):
        return Source(_UNNAMED, description.encode(errors="surrogatepass"))
    if not isinstance(description, str | os.PathLike):
        kind = type(description).__name__
        raise FusewrightError(f"a description is a dict, JSON text or a path, not {kind}")
    name = printable(os.fsdecode(description)[:1000])
    try:
        with open(description, "rb") as file:
            return Source(name, file.read(limits.FILE_BYTES + 1))
    except (OSError, ValueError) as error:
        raise FusewrightError(f"{name}: {getattr(error, 'strerror', error)}") from None
