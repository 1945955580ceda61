"""Times `fw.jit` beside NumPy, JAX, Numba and numexpr, and checks each against NumPy's results.

Each engine has a process of its own, so that no other's threads spin beside it.
"""

import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import numpy as np
import numpy_cases
import numpy_peers
import typer

import fusewright as fw
from fusewright.timing import format_seconds, time_calls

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


def measure(engine, only, sizes):
    """Seconds a call, by case."""
    times = {}
    for dtype in (np.float32, np.float64):
        for size in sizes:
            for program, make in numpy_cases.arguments(size, dtype).items():
                if only and program.__name__ not in only:
                    continue
                arguments = make()
                if call := ENGINES[engine](program, arguments):
                    if size < max(SIZES):
                        copies = [x.copy() if isinstance(x, np.ndarray) else x for x in arguments]
                        check(call(), program, copies)
                    case = f"{program.__name__} {dtype.__name__} {size}"
                    times[case] = time_calls(call, 0.03).median
    return times


def report(times):
    ours, gains = times["fusewright"], {}
    print(f"{'':38}" + "".join(f"{name:>12}" for name in times) + "   best peer / ours")
    for case, seconds in ours.items():
        cells = (format_seconds(row[case]) if case in row else "-" for row in times.values())
        peers = [times[peer][case] for peer in PEERS if case in times.get(peer, ())]
        gains[case] = min(peers, default=seconds) / seconds
        print(f"{case:38}" + "".join(f"{cell:>12}" for cell in cells) + f"{gains[case]:10.2f}")
    for group in ("", *map(str, SIZES), "float32", "float64"):
        if chosen := [gain for case, gain in gains.items() if not group or group in case.split()]:
            mean = statistics.geometric_mean(chosen)
            print(f"{group or 'all'}: {mean:.2f} times as fast as the best peer")
    if "numpy" in times:
        ratios = [times["numpy"][case] / seconds for case, seconds in ours.items()]
        mean = statistics.geometric_mean(ratios)
        print(f"{mean:.1f} times as fast as NumPy, and at least {min(ratios):.2f} times")


def main(
    engine: Annotated[list[str], typer.Option(help="The engines to time.")] = tuple(ENGINES),
    only: Annotated[list[str], typer.Option(help="The programs to time.")] = (),
    size: Annotated[list[int], typer.Option(help="Elements.")] = SIZES,
    keep: Annotated[Path | None, typer.Option(help="A file of times to read and add to.")] = None,
    worker: Annotated[bool, typer.Option(hidden=True)] = False,
):
    if worker:
        print(json.dumps(measure(engine[0], only, size)))
        return
    times = json.loads(keep.read_text()) if keep and keep.exists() else {}
    for name in engine:
        options = [
            f"--engine={name}",
            *(f"--only={p}" for p in only),
            *(f"--size={n}" for n in size),
        ]
        output = subprocess.check_output([sys.executable, __file__, "--worker", *options])
        times[name] = times.get(name, {}) | json.loads(output)
        if keep:
            keep.write_text(json.dumps(times))
    if "fusewright" in times:
        report(times)


if __name__ == "__main__":
    typer.run(main)
