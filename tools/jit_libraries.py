"""Runs tests of SciPy and scikit-learn as they are, and with `fw.jit` round the code under test.

    python tools/jit_libraries.py [MODULE...]

It needs pytest, hypothesis, scipy and scikit-learn, takes a few minutes, and is no part of CI.
"""

import importlib
import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from types import FunctionType

import pytest

import fusewright as fw
from fusewright.frontends.numpy import launch

# Each module whose functions and methods are wrapped, and the module of its tests.
TESTS = {
    "scipy.integrate._quadrature": "scipy.integrate.tests.test_quadrature",
    "scipy.interpolate._polyint": "scipy.interpolate.tests.test_polyint",
    "scipy.linalg._special_matrices": "scipy.linalg.tests.test_special_matrices",
    "scipy.optimize._numdiff": "scipy.optimize.tests.test__numdiff",
    "scipy.signal._waveforms": "scipy.signal.tests.test_waveforms",
    "scipy.signal.windows._windows": "scipy.signal.tests.test_windows",
    "sklearn.covariance._shrunk_covariance": "sklearn.covariance.tests.test_covariance",
    "sklearn.gaussian_process.kernels": "sklearn.gaussian_process.tests.test_kernels",
    "sklearn.metrics._regression": "sklearn.metrics.tests.test_regression",
    "sklearn.naive_bayes": "sklearn.tests.test_naive_bayes",
}


def wrap(name):
    """Also where other modules have imported the functions. Gives their number."""
    module, wrapped = importlib.import_module(name), {}
    classes = [x for x in vars(module).values() if isinstance(x, type) and x.__module__ == name]
    for owner in (module, *classes):
        for key, value in list(vars(owner).items()):
            if type(value) is FunctionType and value.__module__ == name:
                setattr(owner, key, wrapped.setdefault(id(value), fw.jit(value)))
    # A function from such a table may be compared by identity with the module's own.
    for table in (x for x in vars(module).values() if type(x) is dict):
        rows = {key: row for key, row in table.items() if type(row) is tuple}
        for key, row in rows.items():
            if any(id(x) in wrapped for x in row):
                table[key] = tuple(wrapped.get(id(x), x) for x in row)
    package = name.partition(".")[0]
    for other in [x for key, x in sys.modules.items() if key.startswith(package)]:
        vars(other).update({k: wrapped[id(x)] for k, x in vars(other).items() if id(x) in wrapped})
    if package == "scipy":  # its tests look functions up in this table
        table = importlib.import_module("scipy._lib._array_api").xp_capabilities_table
        table.update({wrapped[id(x)]: row for x, row in table.items() if id(x) in wrapped})
    return len(wrapped)


class Outcomes(dict):
    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self[report.nodeid] = report.outcome


def run_tests(name, is_wrapped, result_file):
    kernels, compile_graph, outcomes = [], launch.compile_graph, Outcomes()
    launch.compile_graph = lambda *job: kernels.append(None) or compile_graph(*job)
    functions = wrap(name) if is_wrapped else 0
    faults = "error:internal error:UserWarning"
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", "-W", faults, "-m", "not slow"]
    pytest.main([*options, "--pyargs", TESTS[name]], [outcomes])
    Path(result_file).write_text(json.dumps([dict(outcomes), functions, len(kernels)]))


def in_new_process(name, is_wrapped):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, Path(__file__).resolve(), "--one", name, "wrapped" * is_wrapped]
        done = subprocess.run([*command, "result"], cwd=folder, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{name}: {done.stderr[-2000:]}")
        return *json.loads(Path(folder, "result").read_text()), done.stdout


def main(names):
    differences = 0
    for name in names:
        before, *_ = in_new_process(name, False)
        after, functions, kernels, output = in_new_process(name, True)
        counts = [dict(Counter(outcomes.values())) for outcomes in (before, after)]
        print(f"{name}: {functions} functions, {kernels} kernels, {counts[0]} -> {counts[1]}")
        if before != after:
            differences += 1
            print(output, flush=True)
    return int(differences > 0)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        run_tests(*sys.argv[2:])
    else:
        sys.exit(main(sys.argv[1:] or TESTS))
