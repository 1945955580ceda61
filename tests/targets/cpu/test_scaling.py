"""Large kernels give work to many cores, and in whatever order that is done, it is all done."""

import numpy as np
import pytest

import fusewright as fw
from fusewright.graph import views
from fusewright.graph.index import Symbol
from fusewright.graph.nodes import apply
from fusewright.graph.reductions import reduce, scan
from fusewright.llvm.processor import Processor
from fusewright.targets.cpu.schedule import scaling
from fusewright.targets.cpu.schedule.model import Schedule
from tests.support.building import compiled, tensor


def softmax(x):
    powers = apply("exp", x - reduce("max", x, [1], True))
    return powers / reduce("add", powers, [1], True)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda x: x + 1, (10_000_000,)),
        (lambda x: reduce("add", x, [0]), (10_000_000,)),
        (lambda x: reduce("add", apply("exp", x), [0]), (1024, 4096)),
        (lambda x: reduce("add", x, [1]), (3, 4_000_000)),
        (lambda x: scan("add", x, 0), (10_000_000,)),
        (lambda x: views.transpose(x, [0, 2, 1]), (32, 1020, 255)),
        (softmax, (500_000, 16)),
    ],
)
def test_the_model_finds_work_for_64_cores(make, shape):
    x = tensor(*shape)
    compilation = compiled([x], [make(x)]).with_options(processor="avx512")
    heaviest = max(compilation.scheduled.schedules, key=lambda schedule: schedule.work)
    assert scaling.speedup(heaviest, 16, compilation.processor) > 13
    assert scaling.speedup(heaviest, 64, compilation.processor) > 36


def test_the_model_gives_one_block_no_gain():
    processor = Processor("", "", frozenset())
    assert scaling.speedup(Schedule((), (), work=10**6), 64, processor) == 1


@pytest.mark.parametrize("rows", [1001, Symbol(0, 0, 1001)], ids=["static", "symbolic"])
def test_launches_in_both_directions_update_each_element_once(rows):
    x = tensor(rows, 1003)
    compilation = compiled([x], [reduce("add", x, [1])], [(x, x + 1)])
    assert "last_direction" in compilation.module.ir.globals
    kernel, array = compilation.load(compilation.artefact()), np.zeros((1001, 1003), np.float32)
    for calls, threads in enumerate([1, 1, 2, 2, 7, 7]):
        with fw.num_threads(threads):
            assert (kernel(array)[0] == 1003 * calls).all()
    assert (array == 6).all()
