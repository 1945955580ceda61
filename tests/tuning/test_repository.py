import copy
import dataclasses
import json
import multiprocessing
from pathlib import Path

import msgspec
import numpy as np
import pytest

import fusewright as fw
from fusewright.compiler import repository as store
from fusewright.errors import RepositoryError
from fusewright.frontends.description import read_description
from fusewright.tuning.keys import keys_of
from tests.support import ROOT
from tests.support.describing import Writer

DIM, OTHER_DIM = "0 0 6 3", "0 0 10 2"


def keys(description):
    return keys_of(read_description(description).document)


def code(description, attrs=None):
    return fw.build(description, attrs).binary.code


def tiling(description, attrs=None, **keywords):
    return fw.explain(description, attrs, **keywords).split("== tiling ==")[1]


def own_entries(path):
    shapes = [
        level for compute in json.loads(path.read_text()).values() for level in compute.values()
    ]
    return [entry for level in shapes for leaf in level.values() for entry in leaf["fusewright"]]


@pytest.fixture
def entry(row_sums, repository):
    """One of ours as this machine writes it, with a `dim`. It is not stored."""
    fw.tune(row_sums(), seconds=0)
    (stored,) = own_entries(repository)
    repository.unlink()
    return stored | {"dim": DIM}


def test_the_keys_are_akgs_and_the_structure_never_changes(row_sums):
    compute = "2.Mul12.Add13.Tanh1.Mul14.ReduceSum1.6"
    assert keys(row_sums()) == (
        compute,
        "64_32-.64",
        "float32--",
        "7bbf55f8bb2bca87c797e5c13db39b3d",
    )


def test_keys_of_literals_and_products():
    d = Writer()
    x, y = d.input([2, 4, 4], "float16"), d.input([2, 4, 4], "float16")
    product = d.op("BatchMatMul", x, y, transpose_a=False, transpose_b=True)
    description = d.finish(d.op("Cast", d.op("Mul", product, 2.0), dtype="float32"), product)
    compute, dtype = "2.BatchMatMul12_0_1.Mul1.Cast1.24", "float16-.float32.float16"
    assert keys(description)[:3] == (compute, "any_shape", dtype)
    assert keys(description | {"process": "aicore"}).shape == "2_4_4---"


def test_the_structure_covers_axes_and_constants_but_not_names(row_sums):
    rows, columns = keys(row_sums((8, 8), 1)), keys(row_sums((8, 8), 0))
    assert rows[:3] == columns[:3] and rows.structure != columns.structure
    renamed = json.dumps(row_sums((8, 8), 1, name="other")).replace("input_0", "first")
    assert keys(renamed) == rows

    def scaled(factor):
        d = Writer()
        return keys(d.finish(d.op("Mul", d.input([4]), factor)))

    assert scaled(2.0).structure != scaled(3.0).structure


def test_each_change_of_an_entry_reaches_the_next_build(row_sums, write_leaf, repository):
    description = row_sums()
    wanted = {dim: code(description, {"dim": dim}) for dim in ("", "0 0 6 3", "0 0 6 2")}
    assert len(set(wanted.values())) == 3
    for dim in [*wanted] * 3:
        write_leaf({"dim": dim})
        assert code(description) == wanted[dim]
    repository.unlink()
    assert code(description) == wanted[""]


def test_a_change_to_a_file_that_has_settled_is_seen(row_sums, write_leaf, monkeypatch):
    monkeypatch.setattr(store, "_SETTLED_SECONDS", -1)
    for dim in (DIM, OTHER_DIM):
        write_leaf({"dim": dim})
        assert f"dim: {dim}" in tiling(row_sums())


@pytest.mark.parametrize(
    "leaf, fallback, attrs, expected",
    [
        ({}, {"dim": DIM}, {}, DIM),
        ({"dim": OTHER_DIM}, {"dim": DIM}, {}, DIM),
        ({"metadata": {"attrs": {"dim": DIM}}}, {"dim": OTHER_DIM}, {}, DIM),
        ({"metadata": {"attrs": {"enable_auto_fuse": 1}}}, {"dim": DIM}, {}, ""),
        ({"dim": OTHER_DIM}, {}, {"dim": DIM}, DIM),
        ({"dim": DIM}, {}, {"dim": ""}, DIM),
        ({"dim": DIM}, {}, {"use_repo": False}, ""),
    ],
)
def test_precedence(row_sums, write_leaf, leaf, fallback, attrs, expected):
    write_leaf(leaf, metadata={"attrs": fallback})
    assert code(row_sums(), attrs) == code(row_sums(), {"dim": expected, "use_repo": False})


def test_which_file_is_read(row_sums, write_leaf, repository, tmp_path, monkeypatch):
    write_leaf({"dim": OTHER_DIM})
    repository.rename(tmp_path / "repo_op_tiling.json")
    write_leaf({"dim": DIM})
    attrs = {"repository_path": tmp_path}
    assert f"dim: {DIM}" in tiling(row_sums(), attrs)
    monkeypatch.delenv("MS_GRAPH_KERNEL_TILING")
    assert f"dim: {OTHER_DIM}" in tiling(row_sums(), attrs)
    default = fw.tune(row_sums(), seconds=0).repository
    assert str(default) in tiling(row_sums(), {"repository_path": tmp_path / "nothing"})


@pytest.mark.parametrize("dim", ["0 0 8 8 0 1 8 8 0 2 8 8", "0 0 1024 1", "0 0 8 8 b0 t0", "?"])
def test_an_entry_of_akgs_that_does_not_fit_is_skipped(row_sums, write_leaf, dim):
    default = code(row_sums())
    write_leaf({"dim": dim})
    assert code(row_sums()) == default
    assert "skipped AKG's entry, which does not fit our axes: dim" in tiling(row_sums())


def test_cuda_takes_its_geometry_from_an_entry(row_sums, write_leaf, tmp_path):
    def exported():
        paths = fw.export_description(row_sums(), tmp_path / "out", target="cuda")
        manifest = json.loads(paths[-1].read_text())
        return manifest["blockIdx.x"], manifest["threadIdx.x"]

    default = exported()
    write_leaf({"bind_block": "3", "bind_thread": "96"})
    assert exported() == (3, 96)
    assert "skipped AKG's bind_thread: this target has none" in tiling(row_sums())
    write_leaf({"bind_thread": "4096"})
    assert exported() == default


def test_our_entry_comes_before_akgs(row_sums, write_leaf, entry):
    write_leaf({"dim": OTHER_DIM, "fusewright": [entry | {"a later key": 1}]})
    assert code(row_sums()) == code(row_sums(), {"dim": DIM})
    assert "used the entry tuned on" in tiling(row_sums())


@pytest.mark.parametrize(
    "change, reason",
    [
        ({"machine": "other"}, "skipped the entry tuned on other: this code is for"),
        ({"structure": "0"}, "other axes or constants"),
        ({"bands": [[2048]]}, "other loop nests"),
        ({"dim": "0 0 65 1"}, "the outer tile must be"),
        ({"format": 2, "dim": {}}, "a later release's entry"),
    ],
)
def test_our_entry_is_skipped_if_it_is_for_something_else(
    row_sums, write_leaf, entry, change, reason
):
    default = code(row_sums())
    write_leaf({"fusewright": [entry | change]})
    assert code(row_sums()) == default
    assert reason in tiling(row_sums())


def test_tuning_keeps_all_that_is_not_its_own(row_sums, write_leaf, repository, entry):
    others = [{"format": 2}, entry | {"machine": "other", "a later key": 1}]
    write_leaf({"dim": DIM, "fusewright": [entry, *others]}, unknown=[1.5, None])
    before = json.loads(repository.read_text()) | {"other kernel": {"x": "é"}}
    repository.write_text(json.dumps(before))
    repository.chmod(0o640)
    fw.tune(row_sums(), seconds=0, force=True)
    after, expected = json.loads(repository.read_text()), copy.deepcopy(before)
    compute, shape, dtype, _ = keys(row_sums())
    assert after[compute][shape][dtype]["fusewright"].pop()["dim"] == ""
    expected[compute][shape][dtype]["fusewright"] = others
    assert after == expected
    assert repository.stat().st_mode & 0o777 == 0o640


def assert_refused_and_intact(description, path):
    content = path.read_bytes()
    for attempt in (fw.build, fw.explain, lambda d: fw.tune(d, seconds=0, force=True)):
        with pytest.raises(RepositoryError, match=path.name):
            attempt(description)
    assert path.read_bytes() == content


@pytest.mark.parametrize("content", [b"", b'{"a": {', b"[]", b'{"\xff": 1}', b'{"a":' * 100_000])
def test_a_damaged_file(row_sums, repository, content):
    repository.write_bytes(content)
    assert_refused_and_intact(row_sums(), repository)


@pytest.mark.parametrize(
    "leaf", [3, {"dim": [1]}, {"metadata": []}, {"fusewright": {}}, {"fusewright": [{"format": 1}]}]
)
def test_a_damaged_entry(row_sums, write_leaf, repository, leaf):
    write_leaf(leaf)
    assert_refused_and_intact(row_sums(), repository)


def test_a_folder_is_no_repository(row_sums, repository):
    repository.mkdir()
    with pytest.raises(RepositoryError, match="a repository is a file"):
        fw.build(row_sums())


@pytest.mark.filterwarnings("ignore:.*fork")
def test_writers_at_once_lose_no_entry(row_sums, repository, entry):
    found, model = keys(row_sums()), store.Entry(**entry)

    def write(writer):
        for k in range(10):
            store.add_entry(repository, found, dataclasses.replace(model, machine=f"{writer} {k}"))

    writers = [
        multiprocessing.get_context("fork").Process(target=write, args=[k]) for k in range(4)
    ]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert len({stored["machine"] for stored in own_entries(repository)}) == 40


def test_an_interrupted_write_loses_nothing(row_sums, repository, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    fw.tune(row_sums(), seconds=0)
    content = repository.read_bytes()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("os.fsync", interrupt)
        fw.tune(row_sums((8, 8)), seconds=0)
    assert repository.read_bytes() == content
    fw.tune(row_sums((8, 8)), seconds=0)
    assert len(own_entries(repository)) == 2


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_repository_that_an_editor_has_saved(encoding, row_sums, repository, write_leaf):
    write_leaf({"dim": DIM})
    repository.write_text(repository.read_text(), encoding)
    assert code(row_sums()) == code(row_sums(), {"dim": DIM})
    fw.tune(row_sums(), seconds=0)
    assert len(own_entries(repository)) == 1 and DIM in repository.read_text()


STORED = Path(__file__).with_name("stored") / store.FILE_NAME  # as version 0.1.0 wrote it
EXAMPLES = ["softmax", "dynamic_softmax", "transpose", "layer_norm"]


@pytest.mark.parametrize("parse_int", [int, float, str])
def test_a_repository_of_the_first_release_opens_whole(parse_int, repository):
    """Some tools write 1 as 1.0 or as "1"."""
    repository.write_text(json.dumps(json.loads(STORED.read_text(), parse_int=parse_int)))
    records = [store.read_record(repository, keys(ROOT / f"examples/{x}.json")) for x in EXAMPLES]
    assert [left_out for _, left_out in records] == [[]] * 4
    found = [msgspec.json.encode(entry) for record, _ in records for entry in record.entries]
    assert list(map(json.loads, found)) == own_entries(STORED)


def test_its_entries_are_used_and_outlast_new_ones(entry, repository):
    path = ROOT / "examples/dynamic_softmax.json"
    theirs = own_entries(STORED)[1]
    repository.write_text(STORED.read_text().replace(theirs["machine"], entry["machine"]))
    before = own_entries(repository)
    assert f"dim {theirs['dim']!r}" in tiling(path)
    fw.tune(np.tanh, np.ones((64, 64)), seconds=0)
    assert own_entries(repository)[:-1] == before
