"""Times an ONNX model beside ONNX Runtime and OpenVINO: speed, time until ready, and peak memory.

    python benchmarks/onnx_models.py MODEL.onnx [batch_size=1,sequence_length=32 ...]

A pass runs one random request of each size. Each engine has two processes of its own: one with an
empty cache, and then a restart. It is ready once it has loaded the model and run one pass.
"""

import importlib.util
import itertools
import json
import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ENGINES = "fusewright", "onnxruntime", "openvino"
PASSES = 5


def load(engine, path):
    if engine == "openvino":
        core = importlib.import_module(engine).Core()
        core.set_property({"CACHE_DIR": "."})
        return core.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    module = importlib.import_module("fusewright.onnx" if engine == "fusewright" else engine)
    session = module.InferenceSession(path)
    return lambda feeds: session.run(None, feeds)


def measure(engine, path, requests_file):
    requests, ends = pickle.loads(Path(requests_file).read_bytes()), [time.perf_counter()]
    run = load(engine, path)
    for _ in range(1 + PASSES):
        for feeds in requests:
            run(feeds)
        ends.append(time.perf_counter())
    best = min(end - start for start, end in itertools.pairwise(ends[1:]))
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) >> 10
    print(json.dumps([best, ends[1] - ends[0], peak]))


def requests_for(path, cases):
    from fusewright.api.units import read_unit
    from fusewright.compiler.unit import SampleSizes

    unit, requests = read_unit(path), []
    for case in cases or [""]:
        pairs = (item.split("=") for item in case.split(",") if item)
        inputs = unit.sample(0, SampleSizes(named=tuple((name, int(n)) for name, n in pairs)))
        requests.append({x.name: y for x, y in zip(unit.interface.inputs, inputs, strict=True)})
    return requests


def in_new_process(engine, path, folder):
    command = [sys.executable, Path(__file__).resolve(), "--one", engine, path, "requests"]
    environment = os.environ | {"FUSEWRIGHT_CACHE_DIR": folder}
    done = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)
    return None if done.returncode else json.loads(done.stdout.splitlines()[-1])


def main(path, *cases):
    path = os.path.abspath(path)
    requests = pickle.dumps(requests_for(path, cases))
    print(f"{Path(path).name:20} ms a pass   s to ready, on restart   peak MB, on restart")
    for engine in filter(importlib.util.find_spec, ENGINES):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "requests").write_bytes(requests)
            cold, again = (in_new_process(engine, path, folder) for _ in range(2))
        if not (cold and again):
            print(f"{engine:20} cannot run it")
            continue
        times = f"{min(cold[0], again[0]) * 1e3:10.1f}{cold[1]:13.2f}{again[1]:12.2f}"
        print(f"{engine:20}{times}{cold[2]:10}{again[2]:12}", flush=True)


if __name__ == "__main__":
    measure(*sys.argv[2:]) if sys.argv[1] == "--one" else main(*sys.argv[1:])
