"""Hashes the code that each target generates, to show that a refactoring changes none of it.

Run it before and after the change, and compare the two listings:

    python tools/hash_code.py examples > before.txt
"""

import hashlib
import sys
from functools import partial
from pathlib import Path

import click

from fusewright.compiler import compilation_of
from fusewright.errors import FusewrightError
from fusewright.frontends.description import read_description
from fusewright.targets.options import Options

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.random_graphs import random_case

TARGETS = [("cpu", name) for name in ("sse", "avx2", "avx512", "neon")]
TARGETS += [("cuda", None), ("ascend", None)]


def digest(read, target, processor):
    """The hash of the first stage after scheduling, which is the last that we write ourselves."""
    try:
        case = read(target)
        options = Options(processor=processor)
        _, text = next(compilation_of(target)(case.graph, case.signature, options).generated())
    except FusewrightError as refusal:
        text = f"refused: {refusal}"
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def random_reader(seed):
    case = random_case(seed, [20_000, 3000, 300_000][seed % 3], symbolic=seed % 4 == 3)
    return lambda target: case


@click.command(help=__doc__)
@click.argument("paths", nargs=-1, type=click.Path(exists=True, path_type=Path))
@click.option("--random", "count", default=60, help="How many seeded random graphs to add.")
def main(paths, count):
    files = [
        file for path in paths for file in (sorted(path.iterdir()) if path.is_dir() else [path])
    ]
    readers = {file.name: partial(read_description, file) for file in files}
    readers |= {f"seed {seed}": random_reader(seed) for seed in range(count)}
    click.echo(" ".join(f"{processor or target:12}" for target, processor in TARGETS))
    whole = hashlib.sha256()
    for name, read in readers.items():
        line = " ".join([*(digest(read, *target) for target in TARGETS), name])
        whole.update(line.encode())
        click.echo(line)
    click.echo(f"all: {whole.hexdigest()}")


if __name__ == "__main__":
    main()
