"""A damaged ONNX model runs or gets a short error, within a cap on memory and on time."""

import functools
import random
import resource
import signal
import warnings
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from fusewright import FusewrightError
from tests.stress.strain import SCALE, in_own_process

onnx = pytest.importorskip("onnx")

from onnx.backend.test.case.node import collect_testcases  # noqa: E402

from fusewright.onnx import InferenceSession  # noqa: E402
from tests.frontends.onnx.damaging import FUZZED, damaged, with_odd_numbers  # noqa: E402
from tests.frontends.onnx.modelling import model_of, normal  # noqa: E402

MOST_BYTES, MOST_SECONDS = 1 << 30, 20


class TooSlow(BaseException):
    pass


@contextmanager
def capped():
    """The time is the processor's, so that a busy machine does not fail the test."""

    def give_up(*_):
        raise TooSlow

    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + MOST_BYTES, limits[1]))
    signal.signal(signal.SIGPROF, give_up)
    signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, limits)


def runs(content, feeds):
    with capped():
        try:
            InferenceSession(content).run(None, feeds)
        except FusewrightError as error:
            assert len(str(error)) < 1000
            return False
    return True


@functools.cache
def operator_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = [x for x in collect_testcases(None) if len(x.model.graph.node) == 1]
    by_operator = {}
    for case in cases:
        if all(isinstance(x, np.ndarray | np.generic) for x in case.data_sets[0][0]):
            by_operator.setdefault(case.model.graph.node[0].op_type, []).append(case)
    return list(by_operator.values())


def check_operator(seed):
    """One of ONNX's own cases. Some inputs become weights, and some numbers become odd ones."""
    rng, feeds = random.Random(seed), {}
    case = rng.choice(rng.choice(operator_cases()))
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    for port, x in zip(case.model.graph.input, map(np.asarray, case.data_sets[0][0]), strict=False):
        x = with_odd_numbers(x, rng) if x.dtype.kind in "fi" and rng.random() < 0.3 else x
        if rng.random() < 0.5:
            model.graph.initializer.append(onnx.numpy_helper.from_array(x, port.name))
        else:
            feeds[port.name] = x
    runs(damaged(model, rng) if rng.random() < 0.8 else model.SerializeToString(), feeds)


def damaged_networks():
    model, rng = model_of(FUZZED, w=normal(4, 1, 3, 2), table=normal(3, 400)), random.Random(0)
    feeds = {"x": normal(2, 2, 5, 4), "ids": np.int64([0, 1])}
    print(sum(runs(damaged(model, rng), feeds) for _ in range(40 * SCALE)))


@pytest.mark.slow
def test_damaged_networks(tmp_path):
    assert 0 < int(in_own_process(damaged_networks, tmp_path)[0]) < 40 * SCALE
