"""Runs far more random cases than the suite does, and outlives those that crash or hang.

python -m tests.campaign graphs 100000 --first 1000000
"""

import argparse
import collections
import faulthandler
import multiprocessing
import os
import pkgutil
import sys
import tempfile
import traceback

CHECKS = {
    "graphs": "compiler.test_random_graphs:check_graph",
    "nests": "compiler.test_random_nests:check_nest",
    "rounds": "compiler.test_random_nests:check_independent_nest",
    "numbers": "compiler.test_exact_numbers:check_numbers",
    "slices": "fuse.test_moves:check_slice_updates",
    "gathers": "fuse.test_moves:check_sparse_gather",
    "narrow": "compiler.test_random_graphs:check_narrow_types",
    "short": "compiler.test_random_graphs:check_short_axes",
    "descriptions": "frontends.description.test_random_descriptions:check_description",
    "numpy": "frontends.numpy.test_random_programs:check_program",
    "python": "frontends.numpy.test_random_python:check_program",
    "python-loops": "frontends.numpy.test_random_nests:check_program",
    "pytorch": "frontends.torch.test_random_programs:check_program",
    "onnx": "stress.test_models:check_operator",
    "neon": "targets.cpu.export.test_aarch64:check_graph",
    "cuda-sim": "targets.cuda.test_random_graphs:check_graph",
    "ptx": "targets.cuda.test_translation:check_graph",
}
SECONDS_A_CASE = 120


def work(kind, seeds, verdicts):
    check = pkgutil.resolve_name(f"tests.{CHECKS[kind]}")
    faulthandler.enable()
    for seed in seeds:
        faulthandler.dump_traceback_later(SECONDS_A_CASE, exit=True)
        try:
            check(seed)
        except Exception:
            traceback.print_exc(limit=-3)
            verdicts.send("failed")
        else:
            verdicts.send("right")


def verdicts_of(kind, seeds):
    """One for each seed. A new process takes over from one that dies."""
    while seeds:
        receiver, sender = multiprocessing.Pipe(duplex=False)
        multiprocessing.Process(target=work, args=(kind, seeds, sender), daemon=True).start()
        sender.close()
        while seeds:
            seed, seeds = seeds[0], seeds[1:]
            try:
                yield seed, receiver.recv()
            except EOFError:
                yield seed, "crashed or hung"
                break


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=CHECKS)
    parser.add_argument("count", type=int)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    options = parser.parse_args()
    tally = collections.Counter()
    with tempfile.TemporaryDirectory() as os.environ["FUSEWRIGHT_CACHE_DIR"]:
        seeds = range(options.first, options.first + options.count)
        for seed, verdict in verdicts_of(options.kind, seeds):
            tally[verdict] += 1
            if verdict != "right":
                print(f"{options.kind} {seed}: {verdict}", flush=True)
    print(options.kind, ", ".join(f"{count} {verdict}" for verdict, count in tally.items()))
    return tally["right"] != options.count


if __name__ == "__main__":
    sys.exit(main())
