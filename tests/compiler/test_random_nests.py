import pytest

from tests.compiler.test_random_graphs import check
from tests.support.processors import RUNNABLE
from tests.support.random_nests import random_independent_nest, random_nest


def check_nest(seed):
    """The seed also picks the sizes and the instruction set. Large ones reach the threads."""
    extents, deepest = [((3, 4, 5, 7, 9), 3), ((5, 17, 33, 40), 2), ((70, 150), 1)][seed % 3]
    case = random_nest(seed, extents, symbolic=seed % 4 == 3, deepest=deepest)
    check(case, processor=[None, *RUNNABLE][seed % (len(RUNNABLE) + 1)])


def check_independent_nest(seed):
    case = random_independent_nest(seed, (6, 9, 19, 37, 70), symbolic=seed % 4 == 3)
    check(case, processor=[None, *RUNNABLE][seed % (len(RUNNABLE) + 1)])


@pytest.mark.parametrize("seed", range(80))
def test_independent_rounds_agree_with_the_interpreter(seed):
    check_independent_nest(seed)


@pytest.mark.parametrize("seed", range(120))
def test_random_nests_agree_with_the_interpreter(seed):
    check_nest(seed)


@pytest.mark.parametrize("switch", ["simplify", "fuse", "schedule"])
@pytest.mark.parametrize("seed", range(8))
def test_nests_run_with_a_stage_switched_off(seed, switch):
    check(random_nest(seed), **{switch: False})
