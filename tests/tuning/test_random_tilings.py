"""Whatever tiling is accepted must give the interpreter's results."""

import random

import pytest

from fusewright.errors import ScheduleError
from fusewright.schedule.dim import Tile, fit, format_dim
from fusewright.targets.cpu.compilation import CpuCompilation
from fusewright.targets.options import Options
from tests.support.processors import RUNNABLE, SmallCaches
from tests.support.random_graphs import random_case

SIZES = [1, 1, 2, 2, 3, 4, 5, 6, 8, 12, 16, 16, 24, 32, 48, 64, 128]


def random_dim(bands, choose):
    """Adds random tiles one by one, and keeps those that are accepted."""
    places = [(n, k) for n, band in enumerate(bands) for k in range(len(band.axes))]
    suggested = [(n, choose.choice(x.suggestions)) for n, x in enumerate(bands) if x.suggestions]
    dim = {(n, k): tile for n, tiles in suggested for k, tile in enumerate(tiles)}
    for number, k in choose.choices(places, k=2 * len(places)):
        inner = choose.choice(SIZES)
        outer = choose.choice([inner * choose.choice(SIZES), bands[number].axes[k].outer.most])
        trial = dim | {(number, k): Tile(outer, inner)}
        try:
            fit(trial, bands)
        except ScheduleError:
            continue
        dim = trial
    return format_dim(dim)


@pytest.mark.parametrize("seed", [*range(100), 268, 1108])
def test_an_accepted_tiling_changes_no_result(seed):
    choose = random.Random(seed)
    case = random_case(seed, choose.choice([5_000, 100_000]), symbolic=seed % 4 == 0)
    kind = choose.choice([CpuCompilation, SmallCaches])
    plain = kind(case.graph, case.signature, Options(processor=choose.choice(RUNNABLE)))
    tiled = plain.with_options(dim=random_dim(plain.bands(), choose))
    case.check(tiled.load(tiled.artefact()))
