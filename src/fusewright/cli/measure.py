"""`fusewright check` and `fusewright bench`."""

from __future__ import annotations

import math
import time
from pathlib import Path

import click

from fusewright.cli import options
from fusewright.cli.gpu import OnGpu, host_kernel
from fusewright.cli.terminal import for_each, say
from fusewright.errors import FusewrightError
from fusewright.frontends.description import read_description
from fusewright.graph.signature import Port
from fusewright.system.timing import format_seconds, time_calls
from fusewright.targets.options import Options
from fusewright.verify import Reference, description_inputs


@click.command()
@options.files
@options.seed
@options.size
@options.compiling
def check(files: list[Path], seed: int, size: int, target: str, attrs: Options) -> None:
    """Compare compiled code with the NumPy interpreter."""

    def check_one(path: Path) -> None:
        description = read_description(path)
        kernel = host_kernel(description.source, attrs, target)
        inputs = description_inputs(description, seed, size)
        if fault := Reference(description.graph, description.signature, inputs).mismatch(kernel):
            raise FusewrightError(f"differs from the interpreter: {fault}")
        say(f"{path}: ok")

    for_each(files, check_one)


@click.command()
@options.files
@click.option(
    "--seconds", type=click.FloatRange(0, 3600), default=0.2, help="To time each kernel for."
)
@options.seed
@options.size
@options.compiling
def bench(
    files: list[Path], seconds: float, seed: int, size: int, target: str, attrs: Options
) -> None:
    """Time the build and the call of descriptions."""
    if math.isnan(seconds):  # which no range refuses
        raise FusewrightError("--seconds must be a number")

    def bench_one(path: Path) -> None:
        description = read_description(path)
        start = time.perf_counter()
        kernel = host_kernel(description.source, attrs, target)
        built = time.perf_counter() - start
        inputs = description_inputs(description, seed, size)
        out = kernel(*inputs)
        if isinstance(kernel, OnGpu):
            timing = time_calls(kernel.resident_call(inputs), seconds)
        else:
            timing = time_calls(lambda: kernel(*inputs, out=out), seconds)
        slots = zip(description.signature.results, out, strict=True)
        arrays = [*inputs, *(array for slot, array in slots if isinstance(slot, Port))]
        rate = sum(array.nbytes for array in arrays) / timing.median / 1e9
        median, best, build = map(format_seconds, (*timing, built))
        say(f"{path}: {median} a call (best {best}), {rate:.1f} GB/s, built in {build}")

    for_each(files, bench_one)
