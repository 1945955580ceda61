"""What benchmarks share: a process for each engine, and tables of results."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import click

from fusewright import get_num_threads
from fusewright.runtime.system import host_processor

_CACHES = ("FUSEWRIGHT_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "MS_COMPILER_CACHE_PATH")
# The heap keeps its pages, so that engines which allocate their results pay no page faults.
_HEAP = {"MALLOC_MMAP_MAX_": "0", "MALLOC_ARENA_MAX": "1", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
_RESULTS = "results.jsonl"

keep_option = click.option(
    "--keep", type=click.Path(path_type=Path), help="A file of times to read and add to."
)
worker_option = click.option("--worker", is_flag=True, hidden=True)


def in_own_process(script, *arguments, python=sys.executable):
    """Runs a script with empty caches, where no other engine's threads spin beside it.

    Gives what the script passed to `hand_back`, even if it then crashed.
    """
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | _HEAP | dict.fromkeys(_CACHES, folder)
        command = [python, Path(script).resolve(), *arguments]
        if status := subprocess.call(command, cwd=folder, env=environment):
            print(f"{' '.join(arguments)}: ended with status {status}", file=sys.stderr)
        results = Path(folder, _RESULTS)
        return [*map(json.loads, results.read_text().splitlines())] if results.exists() else []


def hand_back(result):
    with open(_RESULTS, "a") as file:
        print(json.dumps(result), file=file)


class Times(dict):
    """For each engine, its results by case. They outlast the run if there is a file to keep."""

    def __init__(self, keep):
        super().__init__(json.loads(keep.read_text()) if keep and keep.exists() else {})
        self.keep = keep

    def add(self, engine, script, *arguments, python=sys.executable):
        """The script's worker hands back pairs of a case and its result. Gives those cases."""
        found = in_own_process(script, "--worker", f"--engine={engine}", *arguments, python=python)
        self[engine] = self.get(engine, {}) | dict(found)
        if self.keep:
            self.keep.write_text(json.dumps(self))
        return [case for case, _ in found]


def machine():
    processor = host_processor()
    caches = f"{processor.l2 >> 10} KiB of L2 a core and {processor.l3 >> 20} MiB of L3"
    vectors = f"{8 * processor.vector_bytes}-bit vectors"
    return f"{get_num_threads()} threads of `{processor.cpu}`, with {vectors}, {caches}"


def markdown_table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in lines)
