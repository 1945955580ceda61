"""`fusewright tune`."""

from __future__ import annotations

import functools
import socket
from collections.abc import Callable
from pathlib import Path

import click

from fusewright.api.explaining import outline
from fusewright.api.tuning import require_cpu, tune_outlines
from fusewright.cli import options
from fusewright.cli.programs import example_of, is_description, names_example, refuse_whole_program
from fusewright.cli.spread import Workers, on_cluster, spread
from fusewright.cli.terminal import say
from fusewright.compiler.unit import SampleSizes
from fusewright.errors import FusewrightError
from fusewright.runtime import cache
from fusewright.runtime.threads import get_num_threads, num_threads
from fusewright.system.host import locked
from fusewright.system.timing import format_seconds
from fusewright.system.workers import processes
from fusewright.targets.options import Options, read_options
from fusewright.tuning.advice import described
from fusewright.tuning.tuner import (
    DEFAULT_SECONDS,
    TUNED_TARGETS,
    Measured,
    Tuned,
    Tuning,
    check_settings,
)


@click.command()
@options.files
@click.option(
    "--seconds",
    type=click.FloatRange(0),
    default=DEFAULT_SECONDS,
    help="To search for, on each kernel.",
)
@click.option(
    "--repository",
    type=options.PATH,
    help="The folder of repo_op_tiling.json; by default the one that builds read.",
)
@click.option("--force", is_flag=True, help="Tune again what is already tuned.")
@click.option(
    "--size",
    "sizes",
    multiple=True,
    metavar="[NAME=]N",
    callback=options.read_sizes,
    help="To tune dynamic dimensions at, or the one that an ONNX model names.",
)
@click.option(
    "--jobs",
    "-j",
    type=click.IntRange(1),
    default=1,
    help="Kernels to tune at once. They divide the cores.",
)
@click.option("--target", type=click.Choice(TUNED_TARGETS), default="cpu", help="What to tune for.")
@options.scheduler
@click.pass_obj
def tune(
    operator_files: tuple[Path, ...],
    /,
    files: list[Path],
    seconds: float,
    repository: Path | None,
    force: bool,
    sizes: SampleSizes,
    jobs: int,
    target: str,
    scheduler: str | None,
) -> None:
    """Time tilings, and keep the fastest for later builds."""
    settings = read_options({"repository_path": repository})
    local = Workers(functools.partial(processes, jobs), window=jobs, operator_files=operator_files)
    tuners = on_cluster(scheduler, len(files)) if scheduler else local
    tunings: dict[Path, Tuning] = {}

    def prepare(path: Path) -> Callable[[], Measured | None]:
        if not is_description(path):
            require_cpu(target)
            return functools.partial(_tune_kernels, path, settings, seconds, force, sizes)
        if sizes.named:
            raise FusewrightError("a description is tuned with one size for all its dimensions")
        tuning = tunings[path] = Tuning.of(
            tuners.load(path), settings, seconds, force, sizes.others, target
        )
        if scheduler or target == "cuda":
            return functools.partial(_measure_alone, tuning)
        return functools.partial(_measure_on, max(1, get_num_threads() // jobs), tuning)

    def keep(path: Path, measured: Measured | None) -> None:
        if measured:
            _report(str(path), tunings.pop(path).keep(measured))

    spread(files, prepare, keep, tuners)


def _tune_kernels(
    path: Path, settings: Options, seconds: float, force: bool, sizes: SampleSizes
) -> None:
    check_settings(settings, seconds)
    refuse_whole_program(path)
    if names_example(path):
        example = example_of(path)
        _, outlines = outline(example.subject, *example.calls[0])
    else:
        _, outlines = outline(path, settings, size=sizes)
    count = 0
    for name, tuned in tune_outlines(outlines, settings, seconds, force, lambda _: None):
        _report(f"{path}: {name}", tuned)
        count += 1
    if not count:
        say(f"{path}: it has no kernel to tune")


def _report(subject: str, tuned: Tuned) -> None:
    gain = tuned.default_seconds / tuned.seconds
    tiling = f"{described(tuned.attrs)}, {gain:.2f} times as fast" if tuned.attrs else "the default"
    how = "already tuned" if tuned.candidates is None else f"{tuned.candidates} candidates"
    say(f"{subject}: {how}: {format_seconds(tuned.seconds)} with {tiling}, in {tuned.repository}")


def _measure_on(threads: int, tuning: Tuning) -> Measured:
    with num_threads(threads):
        return tuning.measure(lambda line: say(f"{tuning.source.name}: {line}"))


def _measure_alone(tuning: Tuning) -> Measured:
    """Workers that share a machine take turns, or each would spoil the others' timings."""
    cache.folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    with locked(cache.folder() / f"timing-{socket.gethostname()}.lock"):
        return tuning.measure()
