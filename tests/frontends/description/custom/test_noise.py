import ctypes
import json

import numpy as np
import pytest

import fusewright as fw
from fusewright.frontends.description import read_description
from fusewright.verify import Reference
from tests.support.describing import Writer


def noise(seed):
    d = Writer("noise")
    return d.finish(d.op("StandardNormal", shape=[20_000], dtype="float32", seed=seed))


def draws(kernel):
    return [kernel()[0] for _ in range(3)]


def are_independent(samples):
    return np.allclose(np.corrcoef(samples), np.eye(len(samples)), atol=0.04)


@pytest.mark.parametrize("target", ["cpu", "cuda-sim"])
def test_each_call_is_new_and_only_a_seed_repeats_the_sequence(target):
    seeded, again, unseeded, other = (
        draws(fw.build(noise(n), target=target)) for n in (7, 7, 0, 0)
    )
    np.testing.assert_array_equal(seeded, again)
    assert are_independent([*seeded, *unseeded, *other])


def test_an_exported_kernel_gives_the_same_sequence(tmp_path):
    fw.export_description(noise(7), tmp_path, {"processor": "host"})
    name = json.loads((tmp_path / "noise.json").read_text())["callName"]
    function, found = ctypes.CDLL(tmp_path / "noise.so")[name], np.empty(20_000, np.float32)
    for expected in draws(fw.build(noise(7))):
        assert function(np.array([found.ctypes.data], np.uintp).ctypes, None, None) == 0
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("seed", [0, 7])
def test_the_checker_takes_a_first_call(seed):
    read = read_description(noise(seed))
    assert Reference(read.graph, read.signature, []).mismatch(fw.build(noise(seed))) is None
