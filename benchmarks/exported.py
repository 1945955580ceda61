"""Times an exported ONNX model against our own session and ONNX Runtime's.

    python benchmarks/exported.py MODEL.onnx [batch_size=1,sequence_length=32 ...]

The library is called through its C interface. The sides take turns, and each one's best counts.
"""

import ctypes
import json
import sys
import tempfile
import time

import onnxruntime

import fusewright as fw
from fusewright.api.units import read_unit
from fusewright.compiler.unit import SampleSizes
from fusewright.onnx import InferenceSession
from fusewright.system.timing import format_seconds, time_calls

ROUNDS, SECONDS = 3, 0.15
SETTLING_SECONDS = 0.1  # for the other side's threads to stop spinning


def library_call(library, about, inputs, outputs):
    arrays = [*inputs, *outputs]
    pointers = (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))
    sizes = [inputs[size["input"]].shape[size["axis"]] for size in about["sizes"]]
    words, entry = (ctypes.c_int64 * len(sizes))(*sizes), library[about["callName"]]

    def call():
        assert entry(pointers, words, None) == 0, arrays

    return call


def main(path, *cases):
    with tempfile.TemporaryDirectory() as folder:
        files = {file.suffix: file for file in fw.export_function(path, folder)}
        about, start = json.loads(files[".json"].read_text()), time.perf_counter()
        library = ctypes.CDLL(files[".so"])
        assert library[about["loadName"]](None) == 0
        print(f"the library and its weights load in {format_seconds(time.perf_counter() - start)}")
    unit, ours, theirs = read_unit(path), InferenceSession(path), onnxruntime.InferenceSession(path)
    for case in cases or [""]:
        pairs = (item.split("=") for item in case.split(",") if item)
        inputs = unit.sample(0, SampleSizes(named=tuple((name, int(n)) for name, n in pairs)))
        feeds = {port.name: x for port, x in zip(unit.interface.inputs, inputs, strict=True)}
        sides = {
            "library": library_call(library, about, inputs, ours.run(None, feeds)),
            "session": lambda feeds=feeds: ours.run(None, feeds),
            "ONNX Runtime": lambda feeds=feeds: theirs.run(None, feeds),
        }
        times = {name: [] for name in sides}
        for name, call in [*sides.items()] * ROUNDS:
            time.sleep(SETTLING_SECONDS)
            times[name].append(time_calls(call, SECONDS).best)
        print(
            case, *(f"{name} {format_seconds(min(own))}" for name, own in times.items()), sep="; "
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
