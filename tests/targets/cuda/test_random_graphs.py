import pytest

from tests.support.gpus import compilation, runnable
from tests.support.random_graphs import random_case


def check(case, target, single_launch=False, **options):
    case.check(runnable(compilation(case.graph, target, case.signature, **options), single_launch))


def check_graph(seed):
    """The seed also picks the size, the device and how the kernels are launched."""
    case = random_case(seed, [3000, 20_000, 60_000][seed % 3], symbolic=seed % 4 == 3)
    check(case, "cuda-sim", single_launch=seed % 5 == 0, sm_count=[1, 2, 108][seed % 7 % 3])


@pytest.mark.parametrize("seed", range(50))
def test_default_schedules(target, seed):
    check(random_case(seed), target)


@pytest.mark.parametrize("seed", range(1000, 1025))
def test_arrays_that_fill_a_device(target, seed):
    check(random_case(seed, largest=200_000), target, sm_count=1)


@pytest.mark.parametrize("seed", range(2000, 2025))
def test_symbolic_sizes(target, seed):
    check(random_case(seed, symbolic=True), target)


@pytest.mark.parametrize("seed", range(3000, 3025))
def test_single_launch(target, seed):
    check(random_case(seed, symbolic=seed % 5 == 0), target, single_launch=True, sm_count=2)


@pytest.mark.parametrize("seed", range(4000, 4005))
@pytest.mark.parametrize("threads", ["1", "12", "32", "96", "16 4 2", "1024"])
def test_bound_blocks_and_threads(target, threads, seed):
    check(random_case(seed + len(threads)), target, bind_thread=threads, bind_block="3 2")


@pytest.mark.parametrize("seed", range(5000, 5005))
@pytest.mark.parametrize("stage", ["simplify", "fuse", "schedule"])
def test_with_a_stage_switched_off(target, stage, seed):
    check(random_case(seed), target, **{stage: False})
