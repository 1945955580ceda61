"""Lists the descriptions whose schedules would use a large machine worst. Nothing is run: the
figures come from a model (see docs/performance.md)."""

from pathlib import Path
from statistics import geometric_mean

import click
import harness

from fusewright.errors import FusewrightError
from fusewright.frontends.description import read_description
from fusewright.fuse.memory import phases
from fusewright.graph.index import estimate
from fusewright.targets.cpu.compilation import CpuCompilation
from fusewright.targets.cpu.schedule import scaling
from fusewright.targets.options import Options

CORES = (16, 64)


class Prediction:
    def __init__(self, path):
        description = read_description(path, "cpu")
        compilation = CpuCompilation(description.graph, description.signature, Options())
        self.name, self.processor = path.stem, compilation.processor
        self.schedules = compilation.scheduled.schedules
        self.phases = phases(compilation.scheduled.program)
        self.work = sum(estimate(schedule.work) for schedule in self.schedules)

    def nanoseconds(self, cores):
        launches = ([self.schedules[k] for k in phase] for phase in self.phases)
        return sum(scaling.phase_ns(steps, cores, self.processor) for steps in launches)

    def over_ideal(self, cores):
        return self.nanoseconds(cores) / scaling.ideal_ns(self.work, cores, self.processor)

    def row(self):
        heaviest = max(self.schedules, key=lambda schedule: estimate(schedule.work))
        return [
            self.name[-48:],
            f"{self.work / 1000:.0f}",
            str(estimate(heaviest.blocks)),
            *(f"{scaling.speedup(heaviest, cores, self.processor):.1f}" for cores in CORES),
            *(f"{self.over_ideal(cores):.2f}" for cores in CORES),
        ]


def predictions(paths):
    for path in paths:
        for file in sorted([*path.rglob("*.json"), *path.rglob("*.info")]) or [path]:
            try:
                yield Prediction(file)
            except FusewrightError as refusal:
                click.echo(f"left out: {refusal}", err=True)


@click.command(help=__doc__)
@click.argument("paths", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--worst", default=15, help="How many descriptions to list.")
@click.option("--least-us", default=25, help="Leave out those with less work for one core.")
def main(paths, worst, least_us):
    found = [x for x in predictions(paths) if x.work >= 1000 * least_us]
    found.sort(key=lambda x: -x.over_ideal(CORES[-1]))
    heading = ["Description", "Work (us)", "Blocks of its largest step"]
    heading += [f"That step's speed-up on {cores}" for cores in CORES]
    heading += [f"Time over ideal on {cores}" for cores in CORES]
    click.echo(harness.markdown_table(heading, [x.row() for x in found[:worst]]))
    for cores in CORES if found else ():
        ratios = [x.over_ideal(cores) for x in found]
        click.echo(
            f"Modelled time over ideal on {cores} cores, for {len(found)} descriptions: "
            f"geometric mean {geometric_mean(ratios):.2f}, worst {max(ratios):.1f}, "
            f"{sum(ratio > 2 for ratio in ratios)} over 2."
        )


if __name__ == "__main__":
    main()
