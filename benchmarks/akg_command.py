"""The AKG in MindSpore's wheel, as a command like `fusewright build` and `fusewright run`.

It imports nothing of fusewright's, so that it pays only for its own start.
"""

import argparse
import importlib.util
import json
import multiprocessing
import os
import sys
from pathlib import Path

import numpy as np


def import_akg():
    home = Path(importlib.util.find_spec("mindspore").origin).parent
    os.environ["TVM_LIBRARY_PATH"] = str(home / "lib/plugin/cpu")
    sys.path.insert(0, str(home / "_akg"))
    importlib.import_module("akg.composite")
    return importlib.import_module("akg")


def results_among(arguments, description):
    """Of a kernel's inputs and outputs, those that hold its results. An Assign's is its input."""
    inputs = [x["tensor_name"] for (x,) in description["input_desc"]]
    outputs = [x["tensor_name"] for x in description["output_desc"]]
    assigned = {
        op["output_desc"][0]["tensor_name"]: op["input_desc"][0][0]["tensor_name"]
        for op in description["op_desc"]
        if op["name"] == "Assign"
    }
    by_name = dict(zip(inputs + outputs, arguments, strict=True))
    return [by_name[assigned.get(name, name)] for name in outputs]


def prepare(description, inputs):
    akg = import_akg()
    outputs = [akg.tvm.nd.empty(x["shape"], x["data_type"]) for x in description["output_desc"]]
    arguments = [*map(akg.tvm.nd.array, inputs), *outputs]
    results = results_among(arguments, description)

    def build():
        entry = akg.composite.build(json.dumps(description), {}).entry_func
        return lambda: entry(*arguments) or results

    return build


def export(description, folder):
    """As MindSpore's build server does, which leaves `akg_kernel_meta/<op>.so` in the folder."""
    os.environ["MS_COMPILER_CACHE_PATH"] = str(folder)
    import_akg().composite.build(json.dumps(description), {})


def _run(description, given, output):
    if given:
        inputs = np.load(given).values()
    else:
        rng = np.random.default_rng(0)
        inputs = [
            rng.random(x["shape"], "f").astype(x["data_type"]) for (x,) in description["input_desc"]
        ]
    results = [x.asnumpy() for x in prepare(description, inputs)()()]
    if output:
        np.savez(output, *results)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["build", "run"])
    parser.add_argument("path", type=Path, help="a description, or a folder of them")
    parser.add_argument("-i", "--input", type=Path)
    parser.add_argument("-o", "--output", type=Path)
    options = parser.parse_args()
    files = sorted(options.path.iterdir()) if options.path.is_dir() else [options.path]
    descriptions = [json.loads(path.read_text()) for path in files]
    if options.command == "run":
        for description in descriptions:
            _run(description, options.input, options.output)
    elif len(files) == 1:
        export(*descriptions, options.output)
    else:
        import_akg()
        with multiprocessing.get_context("fork").Pool() as pool:
            pool.starmap(export, [(description, options.output) for description in descriptions])


if __name__ == "__main__":
    main()
