"""`fusewright run`."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import click
import numpy as np

from fusewright.cli import options
from fusewright.cli.files import inputs_for, write_arrays
from fusewright.cli.gpu import host_kernel
from fusewright.cli.programs import stem_of, unit_of
from fusewright.cli.terminal import failed_checks, for_each, say
from fusewright.compiler.unit import SampleSizes
from fusewright.errors import FusewrightError
from fusewright.graph.primitives import Array
from fusewright.graph.signature import Echo, Signature
from fusewright.targets.options import Options


@click.command()
@options.files
@options.inputs
@click.option(
    "--output",
    "-o",
    type=options.PATH,
    help="A .npy or .npz file, or a folder that gets a .npz for each FILE.",
)
@options.seed
@options.size
@options.compiling
def run(
    files: list[Path],
    inputs: tuple[Path, ...],
    output: Path | None,
    seed: int,
    sizes: SampleSizes,
    target: str,
    attrs: Options,
) -> None:
    """Run programs, and show or save their results."""
    destinations = _destinations(files, output) if output else {}

    def run_one(path: Path) -> None:
        unit = unit_of(path)
        arrays = inputs_for(unit, inputs, seed, sizes)
        kernel = host_kernel(unit, attrs, target)
        with failed_checks(path):
            results = _named(unit.interface, arrays, kernel(*arrays))
        if output:
            write_arrays(destinations[path], results)
        for name, array in results.items():
            shown = np.array2string(array.ravel(), 1000, 5, separator=", ", threshold=6)
            say(f"{path}: {name} {array.dtype}{list(array.shape)} {shown}")

    for_each(files, run_one)


def _destinations(files: Sequence[Path], output: Path) -> dict[Path, Path]:
    is_file = output.suffix in (".npy", ".npz")
    chosen = {path: output if is_file else output / f"{stem_of(path)}.npz" for path in files}
    ((shared, count),) = Counter(chosen.values()).most_common(1)
    if count > 1:
        raise FusewrightError(f"the results of {count} programs would all go to {shared}")
    return chosen


def _named(
    signature: Signature, inputs: Sequence[Array], results: Sequence[Array]
) -> dict[str, Array]:
    """The results, then the other inputs that were assigned to, under names fit for an archive."""
    if len(results) != len(signature.results):  # only the call tells what a function returns
        return {f"arr_{k}": array for k, array in enumerate(results)}
    echoed = {result.input for result in signature.results if isinstance(result, Echo)}
    pairs = [(slot.name, array) for slot, array in zip(signature.results, results, strict=True)]
    pairs += [(signature.inputs[k].name, inputs[k]) for k in signature.written if k not in echoed]
    names = [name for name, _ in pairs]
    if len({*names}) == len(names) and all(re.fullmatch(r"\w[\w.-]{0,200}", n) for n in names):
        return dict(pairs)
    return {f"arr_{k}": array for k, (_, array) in enumerate(pairs)}
