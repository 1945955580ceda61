"""Times each feature through each interface beside its peers."""

import sys
from itertools import chain

import click
import harness
import numpy as np
from interface_engines import INTERFACES, time_folder
from interface_workloads import FEATURES, SIZES
from kernel_engines import description_for_host

DTYPE, FOLDER = "float32", "folder"
# The first case bears what a process does only once, so every run starts with it.
FIRST, *CASES = (
    f"{name} {size}" for name, x in FEATURES.items() for size in SIZES[: len(x.shapes)]
)
COMMANDS = [interface for interface in INTERFACES if interface.endswith("command")]
ENGINES = {
    f"{interface}/{name}": engine
    for interface, engines in INTERFACES.items()
    for name, engine in engines.items()
    if engine.is_installed
}


def engines_of(interface):
    return [name for name in ENGINES if name.split("/")[0] == interface]


def work(engine, cases):
    for case in (FIRST, *cases):
        name, size = case.split()
        harness.hand_back([case, {}])  # which stands if the case fails
        ENGINES[engine].hand_back(case, FEATURES[name], size, DTYPE)


def work_on_folder(engine, cases):
    descriptions = [
        description_for_host(FEATURES[name], FEATURES[name].inputs(size, DTYPE))
        for name, size in map(str.split, cases)
    ]
    harness.hand_back([f"{FOLDER} of {len(cases)}", time_folder(engine, descriptions)])


def add_times(times, engine, cases, python):
    """A process that a peer brings down is followed by another, for the cases that are left."""
    interface, side = engine.split("/")
    if interface in COMMANDS:  # a second each, so they are spared what `build` has failed on
        cases = [case for case in cases if times.get(f"build/{side}", {}).get(case) != {}]
    while cases:
        tried = times.add(engine, __file__, *_only(cases), python=python)
        cases = [case for case in cases if case not in tried] if {*cases} & {*tried} else []


def _only(cases):
    return [f"--only={case}" for case in cases]


def cases_for_folder(engine, times):
    """Those that both sides got right."""
    sides = [times.get(name, {}) for name in engines_of(engine.split("/")[0])]
    return [case for case in CASES if all(side.get(case) for side in sides)]


def table(times, interfaces, key, unit):
    """`key` picks the warm call or the first result."""

    def has_figures(name):
        return ENGINES[name].seconds if key == "call" else ENGINES[name].compiles

    columns = {x: [*filter(has_figures, engines_of(x))] for x in interfaces}

    def figure(seconds):
        return np.format_float_positional(seconds / unit, 3, fractional=False, trim="-")

    def cell(case, engines):
        ours, *peers = seconds = [times.get(name, {}).get(case, {}).get(key) for name in engines]
        text = " / ".join(figure(x) if x else "-" for x in seconds)
        return f"**{text}**" if ours and any(peer and peer < ours for peer in peers) else text

    measured = [case for name in chain(*columns.values()) for case in times.get(name, ())]
    cases = [case for case in dict.fromkeys([FIRST, *CASES, *measured]) if case in measured]
    header = [
        " / ".join([f"`{interface}`", *(name.split("/")[1] for name in names[1:])])
        for interface, names in columns.items()
    ]
    rows = [[case, *(cell(case, names) for names in columns.values())] for case in cases]
    return harness.markdown_table(["Case", *header], rows)


def report(times):
    calls = [interface for interface in INTERFACES if interface not in COMMANDS]
    parts = [
        f"Measured on {harness.machine()}.",
        "### A warm call, in microseconds",
        table(times, calls, "call", 1e-6),
        "### The first result, in milliseconds",
        table(times, INTERFACES, "compile", 1e-3),
        "### The same command again, in milliseconds",
        table(times, COMMANDS, "call", 1e-3),
    ]
    return "\n\n".join(parts)


@click.command()
@click.option("--engine", multiple=True, help="An interface, a side or both: AKG, jit/XLA.")
@click.option("--only", multiple=True, help="A feature, a size, both, or 'folder'.")
@click.option("--mindspore", default=sys.executable, help="A Python for MindSpore.")
@harness.keep_option
@harness.worker_option
@click.option("--folder", is_flag=True, hidden=True)
def main(engine, only, mindspore, keep, worker, folder):
    names = [name for name in ENGINES if not engine or {name, *name.split("/")} & {*engine}]
    cases = [case for case in CASES if not only or {case, *case.split()} & {*only}]
    if not names or not (cases or FOLDER in only):
        raise click.BadParameter(f"choose among {[*ENGINES]} and {CASES}")
    if worker:
        (work_on_folder if folder else work)(*names, cases)
        return
    times = harness.Times(keep)
    for name in names:
        python = mindspore if name in engines_of("mindspore") else sys.executable
        add_times(times, name, cases, python)
    for name in names if not only or FOLDER in only else ():
        if name.split("/")[0] in COMMANDS and (shared := cases_for_folder(name, times)):
            times.add(name, __file__, "--folder", *_only(shared))
    print(report(times))


if __name__ == "__main__":
    main()
