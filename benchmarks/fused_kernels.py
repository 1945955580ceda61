"""Times fused kernels beside the peers that are installed."""

import importlib.metadata
import itertools
import statistics

import click
import harness
from kernel_engines import ENGINES, INSTALLED
from kernel_workloads import DTYPES, SIZES, WORKLOADS

from fusewright.system.timing import format_seconds

OURS = "fusewright"
CASES = list(itertools.product(WORKLOADS, DTYPES, SIZES))


def gains(times):
    """For each case that has a peer, how many times as long as ours the fastest peer's call is."""
    peers = [cases for name, cases in times.items() if name != OURS]
    return {
        case: min(theirs) / ours["call"]
        for case, ours in times[OURS].items()
        if (theirs := [cases[case]["call"] for cases in peers if case in cases])
    }


def summary(times):
    ratios = gains(times)

    def row(group):
        chosen = [x for case, x in ratios.items() if group == "all" or group in case.split()]
        figures = (statistics.geometric_mean(chosen), min(chosen)) if chosen else ()
        return [
            group,
            *(f"{x:.2f}" for x in figures),
            f"{sum(x < 1 for x in chosen)} of {len(chosen)}",
        ]

    header = ["Cases", "Best peer's time over ours, geometric mean", "Least", "Lost"]
    present = [group for group in (*SIZES, *DTYPES) if any(group in case for case in ratios)]
    return harness.markdown_table(header, map(row, ["all", *present] if ratios else []))


def by_engine(times):
    def row(name):
        engine, cases = ENGINES[name], times[name]
        shared = [cases[c]["call"] / times[OURS][c]["call"] for c in cases if c in times[OURS]]
        compiling = format_seconds(statistics.median(x["compile"] for x in cases.values()))
        return [
            name,
            f"{engine.package} {importlib.metadata.version(engine.package)}",
            len(cases),
            f"{statistics.geometric_mean(shared):.2f}",
            compiling if engine.compiles else "",
        ]

    header = ["Engine", "From", "Cases", "Time over ours, geometric mean", "Median compile"]
    return harness.markdown_table(header, map(row, times))


def by_case(times):
    ratios = gains(times)

    def row(case):
        cells = [f"{x[case]['call'] * 1e6:,.1f}" if case in x else "-" for x in times.values()]
        ratio = f"{ratios[case]:.2f}" if case in ratios else "-"
        return [*case.split(), *cells, f"**{ratio}**" if ratios.get(case, 1) < 1 else ratio]

    measured = [case for case in map(" ".join, CASES) if any(case in x for x in times.values())]
    header = ["Workload", "Type", "Size", *times, "Best peer over ours"]
    return harness.markdown_table(header, map(row, measured))


def report(times):
    parts = [
        f"Measured on {harness.machine()}.",
        summary(times),
        by_engine(times),
        "Microseconds a call. A loss is in bold, and a dash is a failure or a wrong result.",
        by_case(times),
    ]
    return "\n\n".join(parts)


@click.command()
@click.option("--engine", multiple=True, default=tuple(INSTALLED), help="The engines to time.")
@click.option("--only", multiple=True, help="A workload, type or size to keep to.")
@harness.keep_option
@harness.worker_option
def main(engine, only, keep, worker):
    cases = [case for case in CASES if set(only) <= set(case)]
    if not cases or not set(engine) <= set(INSTALLED):
        raise click.BadParameter(f"choose among {INSTALLED} and {[*WORKLOADS, *DTYPES, *SIZES]}")
    if worker:
        for name, dtype, size in cases:
            ENGINES[engine[0]].hand_back(f"{name} {dtype} {size}", WORKLOADS[name], size, dtype)
        return
    times = harness.Times(keep)
    for name in engine:
        times.add(name, __file__, *(f"--only={word}" for word in only))
    times = {name: times[name] for name in ENGINES if times.get(name)}
    if OURS not in times:
        return
    print(report(times))


if __name__ == "__main__":
    main()
