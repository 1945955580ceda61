"""Times `fw.jit` beside NumPy, JAX, Numba and numexpr, and checks each against NumPy's results."""

import itertools
import math
from statistics import geometric_mean

import click
import harness
import numpy as np
import numpy_cases
import numpy_peers

import fusewright as fw
from fusewright.system.timing import format_seconds, time_calls

SIZES = (1000, 100_000, 10_000_000)
PEERS = {
    "jax": numpy_peers.for_jax,
    "numba": numpy_peers.for_numba,
    "numexpr": numpy_peers.for_numexpr,
}


def for_fusewright(program, arguments):
    compiled = fw.jit(program, strict=True)
    return lambda: compiled(*arguments)


def for_numpy(program, arguments):
    return lambda: program(*arguments)


ENGINES = {"fusewright": for_fusewright, "numpy": for_numpy, **PEERS}


def check(results, program, arguments):
    expected = program(*arguments)
    pairs = (
        zip(results, expected, strict=True) if type(expected) is tuple else [(results, expected)]
    )
    for got, wanted in pairs:
        np.testing.assert_allclose(got, wanted, atol=1e-3 * np.abs(wanted).max())


def measure(engine, size):
    for dtype in (np.float32, np.float64):
        for program, make in numpy_cases.arguments(size, dtype).items():
            arguments = make()
            if call := ENGINES[engine](program, arguments):
                if size < max(SIZES):
                    copies = [x.copy() if isinstance(x, np.ndarray) else x for x in arguments]
                    check(call(), program, copies)
                case = f"{program.__name__} {dtype.__name__} {size}"
                harness.hand_back([case, time_calls(call, 0.03).median])


def report(times):
    ours = times["fusewright"]
    gains = {
        case: min(times[peer].get(case, math.inf) for peer in PEERS) / seconds
        for case, seconds in ours.items()
    }
    columns = [f"{dtype} {size}" for dtype in ("float32", "float64") for size in SIZES]
    programs = dict.fromkeys(case.split()[0] for case in ours)

    def cell(case):
        return f"{format_seconds(ours[case])}, {gains[case]:.1f}x"

    rows = [[name, *(cell(f"{name} {column}") for column in columns)] for name in programs]
    means = (geometric_mean(gains[f"{name} {column}"] for name in programs) for column in columns)
    rows.append(["Geometric mean", *(f"{mean:.1f}x" for mean in means)])
    over_numpy = [times["numpy"][case] / seconds for case, seconds in ours.items()]
    return (
        f"{harness.markdown_table(['Program', *columns], rows)}\n\n"
        f"Over all {len(ours)} cases: {geometric_mean(gains.values()):.1f}x the best peer, and "
        f"{geometric_mean(over_numpy):.0f}x NumPy (at least {min(over_numpy):.1f}x).\n"
        f"Measured on {harness.machine()}."
    )


@click.command()
@click.option("--engine", multiple=True, default=tuple(ENGINES), help="The engines to time.")
@click.option("--size", multiple=True, default=SIZES, help="The element counts to time.")
@harness.keep_option
@harness.worker_option
def main(engine, size, keep, worker):
    if worker:
        measure(engine[0], size[0])
        return
    times = harness.Times(keep)
    for count, name in itertools.product(size, engine):
        times.add(name, __file__, f"--size={count}")
    timed = {(name, int(case.split()[2])) for name, cases in times.items() for case in cases}
    if timed >= set(itertools.product(ENGINES, SIZES)):
        print(report(times))


if __name__ == "__main__":
    main()
