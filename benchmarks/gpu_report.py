"""Tests and times the CUDA target on a GPU, and writes a table. It ends within 8 minutes.

    python benchmarks/gpu_report.py [REPORT.md]

Device time is that of a replayed CUDA graph, so it has no Python in it. Time per call is the wall
time of many calls from Python, results allocated. Inductor is called without Dynamo's guards.
"""

import argparse
import functools
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch._inductor
from gpu_cases import CASES
from torch.fx.experimental.proxy_tensor import make_fx

SMALL, LARGE = 64, 65536  # rows of about 1024; the large arrays outgrow any cache
TEST_SECONDS, SANITIZER_SECONDS, BENCHMARK_SECONDS = 120, 50, 200
REPLAYED = 20
HEADER = """| kernel | rows | device us | of copy | Inductor / ours | eager / ours \
| us a call | Inductor / ours | eager / ours |
|---|--:|--:|--:|--:|--:|--:|--:|--:|"""


def run_tests(title, seconds, prefix=(), paths=("tests/targets/cuda",), **environment):
    """Whether they passed, and a line that says so."""
    command = [*prefix, sys.executable, "-m", "pytest", "-q", "-m", "gpu", *paths]
    try:
        result = subprocess.run(
            command,
            cwd=Path(__file__).parents[1],
            env=os.environ | environment,
            capture_output=True,
            text=True,
            timeout=seconds,
        )
    except subprocess.TimeoutExpired:
        return False, f"- {title}: not finished in {seconds} s"
    print(result.stdout[-4000:], result.stderr[-1000:], flush=True)
    last = "".join(result.stdout.strip().splitlines()[-1:])
    return result.returncode == 0, f"- {title}: {'FAILED, ' * bool(result.returncode)}{last}"


def test_runs():
    yield run_tests("tests", TEST_SECONDS)
    sanitizer = shutil.which("compute-sanitizer")
    for tool in ("memcheck", "racecheck"):
        if sanitizer is None:
            yield False, f"- {tool}: not run, compute-sanitizer is not on the path"
            continue
        yield run_tests(
            tool,
            SANITIZER_SECONDS,
            [sanitizer, "--tool", tool, "--error-exitcode", "1"],
            ["tests/targets/cuda/test_kernels.py", "tests/targets/cuda/test_products.py"],
            PYTORCH_NO_CUDA_MEMORY_CACHING="1",  # or an overrun would stay inside the pool
        )


def device_seconds(call):
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(REPLAYED):
            call()
    samples = []
    for _ in range(7):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end) / 1e3 / REPLAYED)
    return statistics.median(samples)


def call_seconds(call, count):
    samples = []
    for _ in range(5):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call()
        torch.cuda.synchronize()
        samples.append((time.perf_counter() - start) / count)
    return statistics.median(samples)


def copy_rate():
    """Bytes read and written each second."""
    source, target = (torch.empty(LARGE * 1024, device="cuda") for _ in range(2))
    return 2 * source.nbytes / device_seconds(lambda: target.copy_(source))


def measure(case, rows, bandwidth):
    """A row of the table, and Inductor's device time and time per call over ours."""
    dtype = getattr(torch, case.dtype)
    inputs = [torch.rand(shape, dtype=dtype, device="cuda") for shape in case.sized(rows)]
    traced = make_fx(lambda *tensors: case.eager(*tensors), tracing_mode="fake")(*inputs)
    engines = case.kernel(rows, "cuda"), torch._inductor.compile(traced, inputs), case.eager
    calls = [functools.partial(engine, *inputs) for engine in engines]
    results = calls[0]()
    torch.testing.assert_close(list(results), calls[-1](), rtol=4e-3, atol=1e-4)
    device = [device_seconds(call) for call in calls]
    wall = [call_seconds(call, 200 if rows == SMALL else 5) for call in calls]
    share = sum(x.nbytes for x in (*inputs, *results)) / device[0] / bandwidth
    cells = [case.name, rows, f"{device[0] * 1e6:.1f}"]
    cells.append(f"{share:.0%}" if rows == LARGE and case.moves_memory else "")
    cells += [f"{seconds / device[0]:.2f}" for seconds in device[1:]]
    cells += [f"{wall[0] * 1e6:.1f}", *(f"{seconds / wall[0]:.2f}" for seconds in wall[1:])]
    return f"| {' | '.join(map(str, cells))} |", (device[1] / device[0], wall[1] / wall[0])


def benchmark_runs():
    deadline, bandwidth, ratios = time.monotonic() + BENCHMARK_SECONDS, copy_rate(), []
    yield True, f"\nA device copy moves {bandwidth / 1e9:.0f} GB/s.\n\n{HEADER}"
    for case, rows in [(case, rows) for rows in (LARGE, SMALL) for case in CASES]:
        if time.monotonic() > deadline:
            yield False, f"| {case.name} | {rows} | out of time |"
            continue
        try:
            line, pair = measure(case, rows, bandwidth)
        except Exception as error:  # the other rows are still worth having
            yield False, f"| {case.name} | {rows} | FAILED: {error!r:.200} |"
        else:
            ratios.append(pair)
            yield True, line
    if ratios:
        device, wall = map(statistics.geometric_mean, zip(*ratios, strict=True))
        yield True, f"\nInductor over ours: {device:.2f} on the device, {wall:.2f} per call."


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("report", nargs="?", type=Path, default=Path("gpu-report.md"))
    path = parser.parse_args().report
    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no CUDA device")
    is_sound = True
    with path.open("w", buffering=1) as report:
        print(f"# {torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n", file=report)
        for runs in (test_runs, benchmark_runs):
            for is_right, line in runs():
                is_sound &= is_right
                print(line, flush=True)
                print(line, file=report)
    sys.exit(not is_sound)


if __name__ == "__main__":
    main()
