"""`fusewright tune`."""

from __future__ import annotations

import functools
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from typer import Option

from fusewright.cli import options
from fusewright.cli.spread import Workers, on_cluster, spread
from fusewright.cli.terminal import say
from fusewright.export.workers import processes
from fusewright.options import read_options
from fusewright.runtime import cache
from fusewright.runtime.system import locked
from fusewright.runtime.threads import get_num_threads, num_threads
from fusewright.timing import format_seconds
from fusewright.tuning.tuner import DEFAULT_SECONDS, Measured, Tuning

Seconds = Annotated[float, Option(min=0, help="To search for, on each kernel.")]
Repository = Annotated[
    Path | None,
    Option(help="The folder of repo_op_tiling.json.  [default: the one that builds read]"),
]
Force = Annotated[bool, Option("--force", help="Tune again what is already tuned.")]
Size = Annotated[int | None, Option(min=1, max=2**31, help="To tune dynamic dimensions at.")]
Jobs = Annotated[
    int, Option("--jobs", "-j", min=1, help="Kernels to tune at once. They divide the cores.")
]


def tune(
    paths: options.Paths,
    seconds: Seconds = DEFAULT_SECONDS,
    repository: Repository = None,
    force: Force = False,
    size: Size = None,
    jobs: Jobs = 1,
    scheduler: options.Scheduler = None,
) -> None:
    """Time tilings, and keep the fastest for later builds."""
    files = options.description_files(paths)
    settings = read_options({"repository_path": repository})
    local = Workers(functools.partial(processes, jobs), window=jobs)
    tuners = on_cluster(scheduler, len(files)) if scheduler else local
    tunings: dict[Path, Tuning] = {}

    def prepare(path: Path) -> Callable[[], Measured]:
        tuning = tunings[path] = Tuning.of(tuners.load(path), settings, seconds, force, size)
        if scheduler:
            return functools.partial(_measure_alone, tuning)
        return functools.partial(_measure_on, max(1, get_num_threads() // jobs), tuning)

    def keep(path: Path, measured: Measured) -> None:
        tuned = tunings.pop(path).keep(measured)
        gain = tuned.default_seconds / tuned.seconds
        tiling = f"dim {tuned.dim!r}, {gain:.2f} times as fast" if tuned.dim else "the default"
        how = "already tuned" if tuned.candidates is None else f"{tuned.candidates} candidates"
        say(f"{path}: {how}: {format_seconds(tuned.seconds)} with {tiling}, in {tuned.repository}")

    spread(files, prepare, keep, tuners)


def _measure_on(threads: int, tuning: Tuning) -> Measured:
    with num_threads(threads):
        return tuning.measure(lambda line: say(f"{tuning.source.name}: {line}"))


def _measure_alone(tuning: Tuning) -> Measured:
    """Workers that share a machine take turns, or each would spoil the others' timings."""
    cache.folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    with locked(cache.folder() / f"timing-{socket.gethostname()}.lock"):
        return tuning.measure()
