"""A report as one HTML page that needs no network."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import jinja2

from fusewright.explaining import drawing
from fusewright.explaining.model import Explanation, Kernel, Region
from fusewright.explaining.text import counted, format_bytes
from fusewright.system.timing import format_seconds


def as_page(explanation: Explanation) -> str:
    # A model's layers repeat, and so does their code, which the page holds once.
    texts = dict.fromkeys(kernel.code.listing["text"] for kernel in explanation.kernels)
    listings = {text: number for number, text in enumerate(texts)}
    page = _templates().get_template("page.html")
    return page.render(report=explanation, listings=listings, placed=list(_placed(explanation)))


def as_frame(explanation: Explanation) -> str:
    """For a notebook, whose styles and scripts must not meet the page's."""
    return _templates().get_template("frame.html").render(page=as_page(explanation))


def _placed(explanation: Explanation) -> Iterator[tuple[Kernel, int, int, str]]:
    """Each kernel, the numbers of its graph and its step, and what tells it from its namesakes."""
    for flow_number, flow in enumerate(explanation.graphs):
        for number, step in enumerate(flow.steps):
            words = [flow.name] if len(explanation.graphs) > 1 else []
            words += [f"step {number}"] if len(flow.steps) > 1 else []
            for kernel in step.kernels if isinstance(step, Region) else ():
                yield kernel, flow_number, number, ", ".join(words)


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
    return environment
