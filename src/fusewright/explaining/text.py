"""A report as text: a paragraph for each graph, then the stages."""

from __future__ import annotations

from collections.abc import Iterator

from fusewright.explaining.model import Explanation, Fallback, Flow, Kernel, Region, Source
from fusewright.system.timing import format_seconds

_LONG_LIST, _LARGEST = 20, 10  # kernels
_BYTE_UNITS = ((1e9, "GB"), (1e6, "MB"), (1e3, "kB"))


def format_bytes(count: int) -> str:
    larger = (f"{count / scale:.1f} {unit}" for scale, unit in _BYTE_UNITS if count >= scale)
    return next(larger, f"{count} B")


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def as_text(explanation: Explanation) -> str:
    paragraphs = ["\n".join(_summary(flow)) for flow in explanation.graphs]
    for flow in explanation.graphs:
        for number, step in enumerate(flow.steps):
            if not isinstance(step, Fallback):
                prefix = f"{number}. " if len(flow.steps) > 1 else ""
                paragraphs += [
                    f"== {prefix}{name} ==\n{text}" for name, text in step.stages.items()
                ]
    return "\n\n".join(paragraphs)


def _summary(flow: Flow) -> Iterator[str]:
    yield f"== {flow.name} =="
    if flow.note:
        yield flow.note
    for line in flow.listing:
        yield f"{line.number:5} {line.how:8} | {line.text}".rstrip()
        if line.reason:
            yield f"{'':14} | ^ {line.reason}"
    for number, step in enumerate(flow.steps):
        if isinstance(step, Fallback):
            yield f"{number}. in {step.library}: {step.operator}: {step.reason}"
            if step.source.line:
                yield f"     {step.source.line}"
        else:
            yield f"{number}. {counted(len(step.kernels), 'kernel')}"
            if len(step.kernels) > _LONG_LIST:
                yield from _largest(step)
            for kernel in step.kernels:
                yield from _kernel(kernel)


def _largest(region: Region) -> Iterator[str]:
    kinds = sorted(region.kinds, key=lambda kind: (-kind.seconds, -kind.bytes_moved))
    yield f"   {len(kinds)} of them are distinct. The largest, with all of their copies:"
    for kind in kinds[:_LARGEST]:
        first, time = kind.kernels[0], f"{format_seconds(kind.seconds)}, " * bool(kind.seconds)
        totals = f"{time}{format_bytes(kind.bytes_moved)} moved"
        yield f"     {len(kind.kernels)} x {first.name}: {totals}: {operations_of(first)}"
        if first.origin:
            yield f"       {first.origin}"
    yield "   All of them:"


def operations_of(kernel: Kernel) -> str:
    """Each name once, those in its bodies too."""
    names = {x.name: None for own in (kernel, *kernel.inner) for x in own.operations}
    return ", ".join(names) or "copy or fill"


def _kernel(kernel: Kernel) -> Iterator[str]:
    moved, saved = format_bytes(kernel.bytes_moved), format_bytes(kernel.bytes_saved)
    saving = "" if kernel.bodies else f", fusion saves {saved}"
    kind = "" if kernel.bodies or kernel.operations else " (copy or fill)"
    yield f"   {kernel.name}{kind}: moves {moved}{saving}"
    if measured := kernel.measured:
        seconds, floor = format_seconds(measured.seconds), format_seconds(measured.floor)
        ratio, count = measured.seconds / measured.floor, format_bytes(measured.bytes)
        yield f"     takes {seconds}, {ratio:.1f} times the floor of {floor} for {count}"
    inside = {source for inner in kernel.inner for source in inner.sources}
    yield from (_source(source) for source in kernel.sources if source not in inside)
    for boundary in kernel.not_fused:
        if boundary.reader == kernel.name:
            value = f"{boundary.value}, {format_bytes(boundary.bytes)}"
            yield f"     not fused with {boundary.writer} ({value}): {boundary.reason}"
    for body in kernel.bodies:
        yield f"     {body.heading}:"
        yield from (f"    {line}" for inner in body.kernels for line in _kernel(inner))


def _source(source: Source) -> str:
    return f"     {source.origin}: {source.line}" if source.line else f"     {source.origin}"
