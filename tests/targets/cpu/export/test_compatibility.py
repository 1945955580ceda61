"""Libraries on processors that they were not built for, and beside the files of earlier exports."""

import dataclasses
import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import fusewright as fw
from fusewright.api.export_files import Exported
from fusewright.frontends.description import read_description
from fusewright.llvm.processor import PROCESSORS
from fusewright.targets.cpu.compilation import CpuCompilation
from fusewright.targets.options import Options
from fusewright.targets.platform import Platform
from tests.support import ROOT

SOFTMAX = ROOT / "examples" / "dynamic_softmax.json"
STORED = Path(__file__).with_name("stored")  # as version 0.1.0 exported it, for "sse"
MAIN = """
    #include <stdio.h>
    #include "dynamic_softmax.h"
    int main(void) {
        float x[2] = {3, 3}, y[2] = {0, 0};
        int64_t sizes[] = {1, 2}, shape[2];
        int status = dynamic_softmax_run(x, y, 1, 2, NULL);
        printf("%d %d %g", status, dynamic_softmax_shape(1, sizes, shape), y[1]);
    }
"""
RAN, REFUSED = "0 2 0.5", "-3 -3 0"


def with_feature(name, feature):
    return dataclasses.replace(PROCESSORS[name], features=PROCESSORS[name].features | {feature})


@pytest.mark.parametrize(
    ("processor", "outcomes"),
    [
        (PROCESSORS["sse"], {"core2duo": REFUSED, "Nehalem": RAN}),
        (PROCESSORS["avx2"], {"IvyBridge": REFUSED, "Haswell,-xsave": REFUSED, "Haswell": RAN}),
        (PROCESSORS["avx512"], {"Nehalem": REFUSED, "Haswell": REFUSED}),
        (with_feature("avx2", "sse4a"), {"Haswell": REFUSED, "EPYC": RAN}),
        (with_feature("neon", "sve"), {"cortex-a72": REFUSED, "max": RAN}),
    ],
    ids=["sse", "avx2", "avx512", "sse4a", "sve"],
)
def test_a_processor_that_lacks_a_feature_gets_a_status(processor, outcomes, toolchain, tmp_path):
    architecture = processor.triple.split("-")[0]
    compiler, emulator = toolchain(architecture)
    emulator = emulator or [f"qemu-{architecture}"]
    if not shutil.which(emulator[0]):
        pytest.skip(f"needs {emulator[0]}")
    read = read_description(SOFTMAX)
    compilation = CpuCompilation(read.graph, read.signature, Options(), Platform(host=processor))
    library, *_ = Exported("dynamic_softmax", compilation.export()).write(tmp_path)
    (tmp_path / "main.c").write_text(MAIN)
    subprocess.run([*compiler, "main.c", library], cwd=tmp_path, check=True)
    for model, outcome in outcomes.items():
        command = [*emulator, "-cpu", model, tmp_path / "a.out"]
        assert subprocess.run(command, capture_output=True, text=True).stdout == outcome, model


def test_the_json_of_format_1_still_describes_a_library(in_c, tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    stored = json.loads((STORED / "dynamic_softmax.json").read_text())
    paths = fw.export_description(SOFTMAX, tmp_path, {"processor": "sse"})
    files = {path.suffix: path.read_bytes() for path in paths}
    fresh = json.loads(files[".json"])
    assert stored.keys() <= fresh.keys()
    assert {key for key in stored if stored[key] != fresh[key]} <= {"sha256", "scratch"}
    x, y = np.zeros((2, 3, 4), np.float32)
    in_c(files | {".json": json.dumps(stored).encode()})(x, out=[y])
    assert (y == 0.25).all()


def test_an_earlier_header_may_be_included_first(toolchain, tmp_path):
    compiler, _ = toolchain("x86_64")
    fw.export_function(np.negative, tmp_path, (np.ones(2),), name="later")
    includes = "".join(f'#include "{x}"\n' for x in (STORED / "dynamic_softmax.h", "later.h"))
    (tmp_path / "main.c").write_text(includes + "int status = FUSEWRIGHT_BAD_PROCESSOR;\n")
    subprocess.run([*compiler, "-Wall", "-Werror", "-c", "main.c"], cwd=tmp_path, check=True)


def test_a_file_in_the_folders_place(tmp_path):
    (tmp_path / "out").touch()
    with pytest.raises(fw.FusewrightError, match="out: Not a directory"):
        fw.export_description(SOFTMAX, tmp_path / "out")


def test_a_header_of_the_users_own_is_kept(tmp_path):
    (own := tmp_path / "dynamic_softmax.h").write_text("int mine;")
    with pytest.raises(fw.FusewrightError, match="is in the way"):
        fw.export_description(SOFTMAX, tmp_path)
    assert ([*tmp_path.iterdir()], own.read_text()) == ([own], "int mine;")
