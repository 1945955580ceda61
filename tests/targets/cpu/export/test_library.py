"""Exported libraries for the host, called from C and as MindSpore calls them."""

import ctypes
import hashlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fusewright as fw
from fusewright.targets.cpu.compilation import CpuCompilation
from fusewright.targets.options import Options
from tests.support.describing import Writer
from tests.support.processors import RUNNABLE
from tests.support.random_graphs import random_case
from tests.targets.cpu.export.calling import HOST

TASK = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_void_p)
LAUNCH = ctypes.CFUNCTYPE(ctypes.c_int, TASK, ctypes.c_void_p, ctypes.c_int)
ALLOCATE = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)
RELEASE = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def misaligned(array):
    """A copy that is aligned to 16 bytes and no more, as MindSpore's arrays may be."""
    memory = np.empty(array.nbytes + 80, np.uint8)
    start = -memory.ctypes.data % 64 + 16
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def addresses(*arrays):
    return np.array([array.ctypes.data for array in arrays], np.uintp)


class Host:
    """Like MindSpore's, it ignores how many tasks are wanted. It runs them backwards."""

    def __init__(self, has_memory=True):
        self.launches, self.allocations, self.blocks, self.has_memory = 0, 0, {}, has_memory
        self.functions = LAUNCH(self.launch), ALLOCATE(self.allocate), RELEASE(self.blocks.pop)
        pointers = [ctypes.cast(function, ctypes.c_void_p).value for function in self.functions]
        self.record = np.array([*pointers, 0], np.uintp)

    def launch(self, task, closure, wanted):
        self.launches += 1
        return max(task(number, 7, closure) for number in reversed(range(7)))

    def allocate(self, size):
        if not self.has_memory:
            return None
        self.allocations += 1
        block = misaligned(np.full(size, 0xFF, np.uint8))
        self.blocks[block.ctypes.data] = block
        return block.ctypes.data


@pytest.fixture
def library(tmp_path):
    def load(description):
        fw.export_description(description, tmp_path)
        return ctypes.CDLL(tmp_path / f"{description['op']}.so")

    return load


@pytest.fixture
def run_c(toolchain, tmp_path):
    """Compiles strictly, links against all libraries in the folder, and gives the output."""

    def run(source, architecture=HOST, **environment):
        compiler, emulator = toolchain(architecture)
        (tmp_path / "main.c").write_text(source)
        strictly = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "-Wl,--fatal-warnings"]
        files = [tmp_path / "main.c", *tmp_path.glob("*.so")]
        subprocess.run([*compiler, *strictly, *files, "-o", tmp_path / "main"], check=True)
        command = [*emulator, tmp_path / "main"]
        return subprocess.check_output(command, env=os.environ | environment, text=True)

    return run


def centred(name="centre", rows="s0", columns="s1", **top_level):
    """Takes each column's maximum away from twice the input, and transposes: it needs scratch."""
    d = Writer(name, **top_level)
    x = d.input([rows, columns])
    greatest = d.op("ReduceMax", x, shape=[1, columns], axis=[0], keep_dims=True)
    difference = d.op("Sub", d.op("Mul", x, 2.0), greatest)
    return d.finish(d.op("Transpose", difference, shape=[columns, rows], perm=[1, 0]))


@pytest.mark.parametrize("architecture", sorted({HOST, "aarch64"}))
def test_a_c_program_calls_a_kernel_with_run_time_sizes(architecture, run_c, tmp_path):
    fw.export_description(centred(target_info={"arch": architecture}), tmp_path)
    output = run_c(
        """
        #include <stdio.h>
        #include "centre.h"
        int main(void) {
            const float x[2][3] = {{1, 5, 2}, {4, 3, 2}};
            float y[6];
            const int64_t sizes[] = {2, 3};
            int64_t shape[2];
            int rank = centre_shape(1, sizes, shape);
            printf("%d %d %d\\n", rank, (int)shape[0], (int)shape[1]);
            printf("%d\\n", centre_run(x[0], y, 2, -3, NULL) == FUSEWRIGHT_BAD_SIZES);
            printf("%d\\n", centre_shape(2, sizes, shape) == FUSEWRIGHT_BAD_SIZES);
            int status = centre_run(x[0], y, 2, 3, NULL);
            for (int k = 0; k < 6; k++) printf("%g ", y[k]);
            return status;
        }
        """,
        architecture,
    )
    assert output == "2 3 2\n1\n1\n-2 4 5 1 2 2 "


@pytest.mark.parametrize("limit", [1, 2])
def test_libraries_share_one_pool_of_threads(limit, run_c, tmp_path):
    for name in ("first", "second"):
        fw.export_description(centred(name, 1000, 1000), tmp_path)
    output = run_c(
        """
        #include <dirent.h>
        #include <stdio.h>
        #include "first.h"
        #include "second.h"
        static float x[1000000], y[1000000];
        int main(void) {
            x[999999] = 3;
            int status = first_run(x, y, NULL) | second_run(y, x, NULL), threads = -2;
            for (DIR *tasks = opendir("/proc/self/task"); readdir(tasks);) threads++;
            printf("%g %d", x[999999], threads);
            return status;
        }
        """,
        OMP_NUM_THREADS=str(limit),
    )
    assert output == f"3 {min(limit, len(os.sched_getaffinity(0)))}"


def test_libraries_that_are_opened_apart_share_the_pool_too(library):
    first, second = (library(centred(name)).fusewright_default_launch for name in ("a1", "a2"))
    assert ctypes.cast(first, ctypes.c_void_p).value == ctypes.cast(second, ctypes.c_void_p).value


def test_names_stay_text_in_the_header(run_c, tmp_path):
    d = Writer("3 odd-name.é")
    x = d.input([2], "int8", name="*/ #error ??/\n")
    fw.export_description(d.finish(d.op("Neg", x)), tmp_path)
    output = run_c("""
        #include <stdio.h>
        #include "3 odd-name.é.h"
        int main(void) {
            int8_t x[] = {1, -2}, y[2];
            return k_3_odd_name___run(x, y, NULL) || printf("%d %d", y[0], y[1]) < 0;
        }
    """)
    assert output == "-1 2"


@pytest.mark.parametrize("processor", RUNNABLE)
@pytest.mark.parametrize("seed", range(6000, 6012))
def test_random_graphs(seed, processor, in_c):
    case = random_case(seed, largest=100_000, symbolic=seed % 2)
    compilation = CpuCompilation(case.graph, case.signature, Options(processor=processor))
    case.check(in_c(compilation.export()))


def test_mindspores_entry_uses_its_threads_and_allocator(library, tmp_path):
    kernel, host = library(centred(rows=300, columns=5000)), Host()
    about = json.loads((tmp_path / "centre.json").read_text())
    assert about["sha256"] == hashlib.sha256((tmp_path / "centre.so").read_bytes()).hexdigest()
    x = misaligned(np.random.default_rng(0).random((300, 5000), np.float32))
    y = misaligned(np.zeros((5000, 300), np.float32))
    kernel[about["kernelName"]](addresses(host.record, x, y).ctypes)
    np.testing.assert_array_equal(y, (2 * x - x.max(0)).T)
    assert host.launches
    assert (host.allocations, host.blocks) == (1, {})


def test_an_input_may_be_the_one_that_is_assigned_to(library):
    d = Writer("turn")
    old, target = d.input([50, 50]), d.input([50, 50])
    assigned = d.op("Assign", target, d.op("Transpose", old, perm=[1, 0]), shape=[1])
    kernel, host = library(d.finish(assigned, d.op("Neg", old))).turn_kernel, Host()
    before = np.arange(2500, dtype=np.float32).reshape(50, 50)
    weights, fake, negated = before.copy(), np.float32([7]), np.zeros_like(before)
    kernel(addresses(host.record, weights, weights, fake, negated).ctypes)
    np.testing.assert_array_equal(weights, before.T)
    np.testing.assert_array_equal(negated, -before)
    assert (fake, host.blocks) == (7, {})


def test_a_lack_of_memory_is_a_status(library):
    call, host = library(centred()).centre_call, Host(has_memory=False)
    x, y = np.ones((2, 300, 500), np.float32)
    assert call(addresses(x, y).ctypes, np.int64(x.shape).ctypes, host.record.ctypes) == -2


def test_mindspores_entry_names_the_kernel_that_lacks_memory(tmp_path):
    library, *_ = fw.export_description(centred(rows=300, columns=5000), tmp_path)
    script = """if True:
        import ctypes, sys
        nothing = ctypes.CFUNCTYPE(ctypes.c_void_p)(lambda: None)
        host = (ctypes.c_void_p * 4)(None, ctypes.cast(nothing, ctypes.c_void_p))
        ctypes.CDLL(sys.argv[1]).centre_kernel((ctypes.c_void_p * 3)(ctypes.addressof(host)))
    """
    done = subprocess.run([sys.executable, "-c", script, library], capture_output=True, text=True)
    assert done.returncode == -signal.SIGABRT
    assert done.stderr == "fusewright: kernel centre: out of memory\n"


def test_a_failed_check_is_a_status(library, tmp_path):
    d = Writer("batched", dynamic_input_index="0")
    call = library(d.finish(d.op("Neg", d.input([2])))).batched_call
    x, y = np.ones((2, 6), np.float32)

    def status(rows, batch):
        count = np.int32([batch])
        return call(addresses(x, count, y).ctypes, np.int64([rows]).ctypes, None)

    assert [status(5, 2), status(6, 2), status(6, 3)] == [-1, 1, 0]
    assert list(y) == [-1] * 6
    assert "batch count" in json.loads(Path(tmp_path, "batched.json").read_text())["checks"][0]
