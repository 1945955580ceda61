import pytest
from processors import RUNNABLE, SmallCaches
from random_graphs import random_case

from fusewright.compiler.cpu import CpuCompilation
from fusewright.options import Options


def check(case, kind=CpuCompilation, **options):
    case.check(kind.load(kind(case.graph, case.signature, Options(**options)).artefact()))


@pytest.mark.parametrize("seed", range(150))
def test_host(seed):
    check(random_case(seed))


@pytest.mark.parametrize("seed", range(1000, 1040))
@pytest.mark.parametrize("processor", RUNNABLE)
def test_each_instruction_set(processor, seed):
    check(random_case(seed), processor=processor)


@pytest.mark.parametrize("seed", range(2000, 2050))
def test_arrays_larger_than_the_caches(seed):
    check(random_case(seed, largest=300_000), SmallCaches)


@pytest.mark.parametrize("seed", range(3000, 3060))
def test_symbolic_sizes(seed):
    check(random_case(seed, largest=100_000, symbolic=True), SmallCaches)


@pytest.mark.parametrize("seed", range(4000, 4015))
@pytest.mark.parametrize("stage", ["simplify", "fuse", "schedule"])
def test_with_a_stage_switched_off(stage, seed):
    check(random_case(seed), **{stage: False})
