"""The driver layer, through the real cuda-bindings, against a stand-in for the driver's library."""

import os
import shutil
import subprocess
import sys

import pytest

import fusewright as fw
from tests.support import ROOT
from tests.support.gpus import has_gpu

# cuda-bindings finds every function through this one. The stand-in's Python half answers.
LIBRARY = """
#include <string.h>
void *(*find)(const char *name);
int cuGetProcAddress_v2(const char *name, void **function, int version, long flags, int *status) {
    *function = strcmp(name, "cuGetProcAddress") ? find(name) : cuGetProcAddress_v2;
    return 0;
}
"""


def built(source, folder):
    pytest.importorskip("cuda.bindings")
    compiler = shutil.which("cc") or pytest.skip("needs a C compiler")
    library = folder / "libcuda.so.1"
    command = [compiler, "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)
    return library


def test_a_cuda_11_driver_is_called_too_old(tmp_path):
    library = built("int cuInit(int flags) { return 0; }", tmp_path)
    program = f"""
import ctypes, fusewright as fw
ctypes.CDLL({str(library)!r})
fw.build("examples/gelu.json", target="cuda")
"""
    result = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True)
    assert b"DeviceError: found no CUDA driver of version 12.0 or later" in result.stderr


@pytest.mark.slow
def test_calls_against_a_mock_driver(tmp_path):
    library = built(LIBRARY, tmp_path)
    # A process has one driver for good, so these tests get their own.
    result = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "--noconftest",
            "-ptests.targets.cuda.mock_driver",
            "tests/targets/cuda/mocked_calls.py",
        ],
        cwd=ROOT,
        env=os.environ | {"MOCK_DRIVER": str(library), "FUSEWRIGHT_CACHE_DIR": str(tmp_path / "c")},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-2000:]


@pytest.mark.skipif(has_gpu(), reason="there is a GPU")
def test_without_a_gpu_the_error_says_so():
    example = ROOT / "examples" / "gelu.json"
    with pytest.raises(fw.FusewrightError, match=r"CUDA (driver|device)|fusewright\[cuda\]"):
        fw.build(example, target="cuda")
