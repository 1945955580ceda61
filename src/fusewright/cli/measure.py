"""`fusewright check` and `fusewright bench`."""

from __future__ import annotations

import math
import time
from functools import partial
from pathlib import Path

import click

from fusewright.cli import options
from fusewright.cli.files import inputs_for
from fusewright.cli.gpu import host_kernel
from fusewright.cli.programs import unit_of
from fusewright.cli.terminal import failed_checks, for_each, say
from fusewright.compiler.unit import SampleSizes
from fusewright.errors import FusewrightError
from fusewright.system.timing import format_seconds, time_calls
from fusewright.targets.cuda.runtime.host_arrays import OnGpu
from fusewright.targets.options import Options
from fusewright.verify import Reference


@click.command()
@options.files
@options.inputs
@options.seed
@options.size
@options.compiling
def check(
    files: list[Path],
    inputs: tuple[Path, ...],
    seed: int,
    sizes: SampleSizes,
    target: str,
    attrs: Options,
) -> None:
    """Compare compiled code with the uncompiled program."""

    def check_one(path: Path) -> None:
        unit = unit_of(path)
        kernel, arrays = host_kernel(unit, attrs, target), inputs_for(unit, inputs, seed, sizes)
        if not unit.originals:
            reference = Reference(unit.graph, unit.signature, arrays)
            with failed_checks(path):
                fault = reference.mismatch(kernel)
            if fault:
                raise FusewrightError(f"differs from the interpreter: {fault}")
            say(f"{path}: ok")
            return
        verdict = unit.compare(kernel, arrays)
        if not verdict.is_close:
            raise FusewrightError(str(verdict))
        say(f"{path}: ok: {verdict}")

    for_each(files, check_one)


@click.command()
@options.files
@click.option(
    "--seconds", type=click.FloatRange(0, 3600), default=0.2, help="To time each kernel for."
)
@options.inputs
@options.seed
@options.size
@options.compiling
def bench(
    files: list[Path],
    seconds: float,
    inputs: tuple[Path, ...],
    seed: int,
    sizes: SampleSizes,
    target: str,
    attrs: Options,
) -> None:
    """Time the build and the call of programs."""
    if math.isnan(seconds):  # which no range refuses
        raise FusewrightError("--seconds must be a number")

    def bench_one(path: Path) -> None:
        unit = unit_of(path)
        start = time.perf_counter()
        loaded = host_kernel(unit, attrs, target)
        kernel, weights = loaded.kernel, loaded.weights
        built = time.perf_counter() - start
        arrays = inputs_for(unit, inputs, seed, sizes)
        with failed_checks(path):
            out = loaded(*arrays)
        if isinstance(kernel, OnGpu):
            timing = time_calls(kernel.resident_call([*arrays, *weights]), seconds)
        else:
            timing = time_calls(partial(kernel, *arrays, *weights, out=out), seconds)
        written = (x for x in out if not any(x is given for given in arrays))
        moved = [*arrays, *unit.weights, *written]
        rate = sum(array.nbytes for array in moved) / timing.median / 1e9
        median, best, build = map(format_seconds, (*timing, built))
        say(f"{path}: {median} a call (best {best}), {rate:.1f} GB/s, built in {build}")

    for_each(files, bench_one)
