"""`fusewright check` and `fusewright bench`."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Annotated

from typer import Option

import fusewright as fw
from fusewright.cli import options
from fusewright.cli.terminal import for_each, say
from fusewright.errors import FusewrightError
from fusewright.frontends.description import read_description
from fusewright.graph.signature import Port
from fusewright.timing import format_seconds, time_calls
from fusewright.verify import DEFAULT_SIZE, Reference, description_inputs


def check(
    paths: options.Paths,
    seed: options.Seed = 0,
    size: options.Size = DEFAULT_SIZE,
    target: options.Target = None,
    no_simplify: options.NoSimplify = False,
    no_fuse: options.NoFuse = False,
    no_schedule: options.NoSchedule = False,
) -> None:
    """Compare compiled code with the NumPy interpreter."""
    attrs = options.switches(no_simplify, no_fuse, no_schedule)

    def check_one(path: Path) -> None:
        description = read_description(path)
        kernel = fw.build(description.source, attrs, target=target)
        inputs = description_inputs(description, seed, size)
        if fault := Reference(description.graph, description.signature, inputs).mismatch(kernel):
            raise FusewrightError(f"differs from the interpreter: {fault}")
        say(f"{path}: ok")

    for_each(options.description_files(paths), check_one)


def bench(
    paths: options.Paths,
    seconds: Annotated[float, Option(min=0, max=3600, help="To time each kernel for.")] = 0.2,
    seed: options.Seed = 0,
    size: options.Size = DEFAULT_SIZE,
    target: options.Target = None,
    no_simplify: options.NoSimplify = False,
    no_fuse: options.NoFuse = False,
    no_schedule: options.NoSchedule = False,
) -> None:
    """Time the build and the call of descriptions."""
    attrs = options.switches(no_simplify, no_fuse, no_schedule)

    def bench_one(path: Path) -> None:
        description = read_description(path)
        start = time.perf_counter()
        kernel = fw.build(description.source, attrs, target=target)
        built = time.perf_counter() - start
        inputs = description_inputs(description, seed, size)
        out = kernel(*inputs)
        timing = time_calls(lambda: kernel(*inputs, out=out), seconds)
        slots = zip(description.signature.results, out, strict=True)
        arrays = [*inputs, *(array for slot, array in slots if isinstance(slot, Port))]
        rate = sum(array.nbytes for array in arrays) / timing.median / 1e9
        median, best, build = map(format_seconds, (*timing, built))
        say(f"{path}: {median} a call (best {best}), {rate:.1f} GB/s, built in {build}")

    for_each(options.description_files(paths), bench_one)
