"""What the stress tests share. STRESS=10 in the environment runs ten times as much of each."""

import os
import signal
import sys
import traceback

import numpy as np

import fusewright as fw
from tests.runtime import handmade
from tests.support.describing import Writer

SCALE = int(os.environ.get("STRESS", "1"))
X = np.arange(96, dtype=np.float32).reshape(8, 12)


def scaled_sums(factor, name="sums"):
    """Each factor gives another kernel, whose results are exact."""
    d = Writer(name)
    terms = d.op("Mul", d.input(X.shape), float(factor))
    return d.finish(d.op("ReduceSum", terms, shape=[len(X)], axis=[1]))


def check_build(factor):
    (result,) = fw.build(scaled_sums(factor))(X)
    assert np.array_equal(result, X.sum(1) * factor)


def check_jit(factor):
    """The rows differ in length with the factor."""
    x = np.tile(X, 1 + factor % 7)
    function = fw.jit(lambda x: (x * factor).sum(1), strict=True)
    assert np.array_equal(function(x), x.sum(1) * factor)


def fork(action, *arguments):
    """Starts a child, which is ended if it hangs."""
    sys.stdout.flush()
    if child := os.fork():
        return child
    try:
        signal.alarm(20 * SCALE)
        action(*arguments)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def status_of(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def in_own_process(function, folder):
    """Calls a module's function with an empty cache, in the folder. Returns the words printed."""
    script = f"""
        from tests.stress.{function.__module__.rpartition(".")[2]} import {function.__name__} as run
        os.chdir(os.environ["FOLDER"])
        run()
    """
    paths = {"FOLDER": folder, "FUSEWRIGHT_CACHE_DIR": folder / "cache"}
    paths["PYTHONPATH"] = os.pathsep.join(sys.path)
    words = handmade.run_script(script, **{name: str(path) for name, path in paths.items()})
    print(*words)
    return words
