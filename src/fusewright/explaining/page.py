"""A report as one HTML page that needs no network."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from pathlib import PurePath

import jinja2

from fusewright.explaining import drawing
from fusewright.explaining.model import Explanation, Region
from fusewright.explaining.text import counted, format_bytes, operations_of
from fusewright.system.timing import format_seconds


def as_page(explanation: Explanation) -> str:
    # A model's layers repeat, and so does their code, which the page holds once.
    texts = dict.fromkeys(kernel.code.listing["text"] for kernel in explanation.kernels)
    listings = {text: number for number, text in enumerate(texts)}
    page = _templates().get_template("page.html")
    regions = list(_regions(explanation))
    kinds = [(kind, *place) for region, place in regions for kind in region.kinds]
    placed = [
        (x, *place) for region, place in regions for k in region.kernels for x in (k, *k.inner)
    ]
    return page.render(report=explanation, listings=listings, kinds=kinds, placed=placed)


def as_frame(explanation: Explanation) -> str:
    """For a notebook, whose styles and scripts must not meet the page's."""
    return _templates().get_template("frame.html").render(page=as_page(explanation))


def _regions(explanation: Explanation) -> Iterator[tuple[Region, tuple[int, int, str]]]:
    """Each region, the numbers of its graph and its step, and words that tell it from others."""
    for flow_number, flow in enumerate(explanation.graphs):
        for number, step in enumerate(flow.steps):
            words = [flow.name] if len(explanation.graphs) > 1 else []
            words += [f"step {number}"] if len(flow.steps) > 1 else []
            if isinstance(step, Region):
                yield step, (flow_number, number, ", ".join(words))


def _without_folders(origin: str) -> str:
    """A place in a program is FILE:LINE. Other origins, as ONNX's, have slashes of their own."""
    return PurePath(origin).name if re.fullmatch(r"\S.*\.py:\d+", origin) else origin


def _shortened(text: str, length: int) -> str:
    """Keeps both ends: an origin starts with its operator, and ends with its line."""
    head = length // 2
    return text if len(text) <= length else f"{text[:head]}…{text[head + 1 - length :]}"


@functools.cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fusewright.explaining"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["drawing"] = drawing
    environment.filters.update(
        bytes=format_bytes, seconds=format_seconds, counted=counted, shortened=_shortened
    )
    environment.filters.update(operations=operations_of, without_folders=_without_folders)
    return environment
