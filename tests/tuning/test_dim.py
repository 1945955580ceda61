import re

import numpy as np
import pytest

import fusewright as fw
from fusewright.errors import ScheduleError
from fusewright.frontends.description import read_description
from fusewright.tuning.space import MOST_CANDIDATES
from fusewright.verify import Reference, description_inputs
from tests.support.describing import Writer


def assert_right(description, *dims):
    read = read_description(description)
    reference = Reference(read.graph, read.signature, description_inputs(read))
    for dim in dims:
        assert reference.mismatch(fw.build(description, {"dim": dim})) is None, dim


def test_level_one_has_a_row_for_each_axis(row_sums):
    space = fw.get_tiling_space(row_sums())
    assert space == {
        "index": [[0, 0], [0, 1]],
        "c1_range": [[1, 64], [1, 32]],
        "c0_range": [[1, 64], [1, 32]],
        "c1_mod": [[1], [1]],
        "c0_mod": [[1], [1]],
    }


@pytest.mark.parametrize("shape, axis", [((64, 32), 1), ((50, 3), 1), ((700, 300), 0)])
def test_candidates_are_honoured(row_sums, shape, axis):
    description = row_sums(shape, axis)
    space = fw.get_tiling_space(description, 2)
    candidates = space["tuning_space"]
    assert len(candidates) > 1
    for sizes in candidates[:: -(-len(candidates) // 3)]:
        groups = list(zip(space["index"], sizes, strict=True))
        assert_right(
            description,
            " ".join(f"{band} {k} {n} 1" for (band, k), n in groups),
            " ".join(f"{band} {k} {n} {n}" for (band, k), n in groups),
        )


def test_the_candidates_of_many_bands_are_bounded():
    d = Writer()
    outputs = [d.op("Neg", d.input([100_000 + k])) for k in range(12)]
    candidates = fw.get_tiling_space(d.finish(*outputs), 2)["tuning_space"]
    assert 1000 < len(candidates) <= MOST_CANDIDATES
    assert {len(sizes) for sizes in candidates} == {12}


@pytest.mark.parametrize("level", [0, 3, "1", None])
def test_other_levels_are_refused(row_sums, level):
    with pytest.raises(fw.FusewrightError, match="levels 1 and 2"):
        fw.get_tiling_space(row_sums(), level)


def test_the_schedule_has_the_tiles_that_were_asked_for(row_sums):
    dim = "0 0 6 3 0 1 16 8"
    text = fw.explain(row_sums(), {"dim": dim})
    assert "outer i0 block 6 tile 3" in text
    assert "inner i1 block 16 tile 8" in text
    assert_right(row_sums(), dim)


def test_without_a_second_level_the_code_is_still_vectorised(row_sums):
    for dim in ("0 1 32 1", "0 1 16 16"):
        assert "lanes along [i1]" in fw.explain(row_sums(), {"dim": dim})


def test_dynamic_axes_take_tiles(row_sums):
    description = row_sums(("s0", "s1"))
    space = fw.get_tiling_space(description)
    groups = zip(space["index"], space["c1_range"], strict=True)
    whole = " ".join(f"{band} {k} {most} 1" for (band, k), (_, most) in groups)
    assert_right(description, whole, "0 1 8 2")


@pytest.mark.parametrize(
    "dim, reason",
    [
        ("0 0 8", "groups of four"),
        ("0 0 8 x", "'x', which is not a size"),
        ("0 0 -8 1", "'-8', which is not a size"),
        ("0 0 8 1 0 0 4 1", "twice"),
        ("1 0 8 1", "band 1, but there are only 1"),
        ("0 2 8 1", "axis 2 of band 0"),
        ("0 0 0 0", "outer tile must be from 1 to 64, not 0"),
        ("0 0 65 1", "outer tile must be from 1 to 64, not 65"),
        ("0 0 8 0", "inner tile must be"),
        ("0 0 8 3", "3 does not divide"),
        ("0 0 8 16", "16 does not divide"),
        ("0 0 64 63 0 1 32 31", "registers"),
        ("0 0 8 8 b0 t0", "bind_block"),
        (True, "not a size"),
    ],
)
def test_a_refusal_gives_the_reason(row_sums, dim, reason):
    with pytest.raises(ScheduleError, match=reason):
        fw.build(row_sums(), {"dim": dim})


@pytest.mark.parametrize("dim", ["", 0, False, None])
def test_an_empty_dim_is_none(row_sums, dim):
    assert fw.explain(row_sums(), {"dim": dim}) == fw.explain(row_sums())


def test_no_target_or_switch_ignores_a_dim(row_sums):
    with pytest.raises(ScheduleError, match="scheduling is off"):
        fw.build(row_sums(), {"dim": "0 0 8 1", "schedule": False})
    with pytest.raises(ScheduleError, match="takes no tiles"):
        fw.build(row_sums(), {"dim": "0 0 8 1"}, target="cuda-sim")


def test_a_contraction_takes_the_register_tiles_that_it_names():
    d = Writer()
    x, y = d.input([50, 70]), d.input([70, 90])
    description = d.finish(d.op("MatMul", x, y, shape=[50, 90]))
    assert fw.get_tiling_space(description)["c1_range"] == [[50, 50], [90, 90], [70, 70]]
    with pytest.raises(ScheduleError, match="blocked to suit"):
        fw.build(description, {"dim": "0 0 8 1"})
    with pytest.raises(ScheduleError, match="no such register tile") as refusal:
        fw.build(description, {"dim": "0 0 50 2 0 1 90 2"})
    shapes = re.findall(r"(\d+) x (\d+)", str(refusal.value))[:4]
    dims = [f"0 0 50 {rows} 0 1 90 {columns}" for rows, columns in shapes]
    assert len({fw.build(description, {"dim": dim}).binary.code for dim in dims}) > 2
    assert_right(description, *dims)


def test_chunks_of_a_split_sum_are_not_unrolled():
    d = Writer()
    description = d.finish(d.op("ReduceSum", d.input([1_000_003]), shape=[1], axis=[0]))
    with pytest.raises(ScheduleError, match="chunks that differ in length"):
        fw.build(description, {"dim": "0 0 4 2"})
    assert_right(description, "0 0 4 4 0 1 6 2")


def test_two_outer_axes_can_be_unrolled():
    d = Writer()
    x = d.op("Add", d.input([6, 10, 64]), d.input([6, 1, 64]))
    sums = d.op("ReduceSum", x, shape=[6, 10, 1], axis=[2], keep_dims=True)
    assert_right(d.finish(d.op("Mul", x, sums)), "0 0 6 2 0 1 10 4", "0 0 6 3 0 1 1 1")


def test_elementwise_results_keep_their_bits():
    d = Writer()
    description = d.finish(d.op("Tanh", d.op("Exp", d.input([1000]))))
    x = np.random.default_rng(0).standard_normal(1000, np.float32)
    (expected,) = fw.build(description)(x)
    for dim in ("0 0 7 1", "0 0 100 4", "0 0 1000 128"):
        np.testing.assert_array_equal(fw.build(description, {"dim": dim})(x)[0], expected)
