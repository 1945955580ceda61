import json
import os
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import fusewright as fw
from fusewright.api import units
from fusewright.system.files import replacing
from tests.support import ROOT
from tests.support.describing import Writer


def difference(path="sub.json", dtype="float32", name="output_0"):
    d = Writer()
    result = d.op("Sub", d.input([3], dtype, name="a"), d.input([3], dtype, name="b"))
    result["tensor_name"] = name
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(json.dumps(d.finish(result)))
    return path


@pytest.mark.parametrize("dtype", [np.dtype(np.float32), np.dtype(ml_dtypes.bfloat16)])
def test_run_reads_and_writes_arrays(fusewright, dtype):
    a, b = np.array([5, 6, 7], dtype), np.array([1, 3, 5], dtype)
    np.save("a.npy", a)
    np.save("b.npy", b)
    np.savez("named.npz", b=b, a=a)
    np.savez("numbered.npz", a, b)
    path = difference(dtype=dtype.name)
    for number, inputs in enumerate([["a.npy", "-i", "b.npy"], ["named.npz"], ["numbered.npz"]]):
        assert fusewright("run", path, "-i", *inputs, "-o", f"{number}.npy")[0] == 0
        assert np.load(f"{number}.npy").view(dtype).tolist() == [4, 3, 2]


def test_run_over_a_folder_is_seeded(fusewright):
    difference("kernels/one.info")
    difference("kernels/two.json", name="../[red]\x1b[2J")
    status, shown, _ = fusewright("run", "kernels", "-o", "results")
    assert status == 0 and "\x1b" not in shown
    assert [list(np.load(f"results/{n}.npz")) for n in ("one", "two")] == [["output_0"], ["arr_0"]]
    assert fusewright("run", "kernels")[1] == shown != fusewright("run", "kernels", "--seed", 1)[1]


def test_run_saves_the_inputs_that_are_assigned_to(fusewright):
    assert fusewright("run", ROOT / "examples/adam.json", "-o", "out.npz")[0] == 0
    assert list(np.load("out.npz")) == ["new_weight", "mean", "variance"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.json"], "missing.json: No such file"),
        (["sub.json", "-i", "a.npy"], "each of 2 inputs"),
        (["sub.json", "-i", "a.npy", "-i", "long.npy"], "'b'"),
        (["sub.json", "-i", "a.npy", "-i", "objects.npy"], "not a file of numeric arrays"),
        (["sub.json", "-i", "other.npz"], "no array 'b'"),
        (["sub.json", "other.json", "--target", "abacus"], "abacus"),
        (["sub.json", "other.json", "--attrs", '{"fuse": 3}'], "$.fuse"),
        (["sub.json", "other.json"], "would all go to"),
        ([ROOT / "examples/adam.json"], "cannot hold 3 results"),
        (["empty"], "holds no"),
    ],
)
def test_an_error_is_one_line_and_leaves_the_output_alone(fusewright, arguments, message):
    difference()
    np.save("a.npy", np.zeros(3, np.float32))
    np.save("long.npy", np.zeros(4, np.float32))
    np.save("objects.npy", np.array([{}, {}, {}]))
    np.savez("other.npz", a=np.zeros(3, np.float32))
    Path("empty").mkdir()
    Path("out.npy").write_text("earlier")
    status, shown, errors = fusewright("run", *arguments, "-o", "out.npy")
    assert (status, shown, errors.count("\n")) == (1, "", 1) and message in errors
    assert Path("out.npy").read_text() == "earlier"


def test_an_interrupted_write_leaves_nothing(tmp_path):
    with pytest.raises(KeyboardInterrupt), replacing(tmp_path / "out.npy") as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())


def test_a_pipe_is_written_to_and_not_replaced(fusewright):
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        with replacing(Path("pipe")) as file:
            file.write(b"report")
        assert reader.read() == b"report" and Path("pipe").is_fifo()


def test_a_file_in_the_place_of_the_folder(fusewright):
    assert "Not a directory" in fusewright("run", difference(), "-o", "sub.json/y.npy")[2]


def test_a_folder_stands_for_its_descriptions_and_not_for_exported_kernels(fusewright):
    fusewright("build", difference("kernels/a.info"), "-o", "kernels")
    assert fusewright("check", "kernels") == (0, "kernels/a.info: ok\n", "")


def test_a_folder_that_cannot_be_read_is_not_passed_over(fusewright, monkeypatch):
    def scandir(path, real=os.scandir):  # no permission would stop root
        if Path(path).name == "shut":
            raise PermissionError(13, "Permission denied", path)
        return real(path)

    difference("kernels/a.info")
    difference("kernels/shut/b.info")
    monkeypatch.setattr(os, "scandir", scandir)
    assert fusewright("check", "kernels") == (1, "", "error: kernels/shut: Permission denied\n")


def test_a_file_of_operators_can_import_its_neighbours(fusewright, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("mine").mkdir()
    Path("mine/operators.py").write_text("import their_neighbour")
    Path("mine/their_neighbour.py").write_text("print('imported')")
    assert fusewright("--ops", "mine/operators.py", "cache")[1].startswith("imported")


@pytest.mark.parametrize("switches", [[], ["--no-simplify", "--no-fuse", "--no-schedule"]])
def test_the_examples_pass_their_check(fusewright, switches):
    status, shown, errors = fusewright("check", ROOT / "examples", *switches)
    assert (status, errors) == (0, "")
    assert shown.count(": ok\n") == len(list((ROOT / "examples").glob("*.json")))


def test_check_reports_a_wrong_kernel(fusewright, monkeypatch):
    monkeypatch.setattr(units, "build", lambda *_, **__: lambda a, b, out: np.add(a, b, out=out[0]))
    status, _, errors = fusewright("check", difference())
    assert status == 1 and "'output_0': 3 of 3 elements are wrong" in errors


def test_a_bad_file_does_not_stop_the_others(fusewright):
    Path(difference("kernels/[b]ad\n.json")).write_text("{")
    difference("kernels/good.json")
    status, shown, errors = fusewright("check", "kernels")
    assert (status, shown) == (1, "kernels/good.json: ok\n")
    assert errors.startswith("error: kernels/[b]ad\\n.json: not valid JSON")
    assert errors.endswith("\n1 of 2 files failed\n")


def test_bench(fusewright):
    status, shown, _ = fusewright("bench", difference(), "--seconds", 0)
    assert status == 0 and "a call" in shown and "GB/s" in shown


def test_explain_takes_the_switches(fusewright):
    path = ROOT / "examples/softmax.json"
    shown = fusewright("explain", path, "--no-fuse")[1]
    assert shown.split() == str(fw.explain(path, {"fuse": False})).split()
    assert shown != fusewright("explain", path)[1]
    assert shown == fusewright("explain", path, "--attrs", '{"fuse": false}')[1]


def test_cache(fusewright, monkeypatch, tmp_path):
    monkeypatch.setenv("FUSEWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    fusewright("run", difference())
    fusewright("run", difference("copy.json"))
    assert ": 1 entries" in fusewright("cache")[1]
    assert ": 0 entries" in fusewright("cache", "clear")[1]


def test_the_operator_page_is_current():
    command = [sys.executable, "-m", "fusewright", "ops", "--markdown"]
    table = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "| Conv2D |" in table and table in (ROOT / "docs/operators.md").read_text()


@pytest.mark.parametrize(("command", "name"), [("run", "out.npz"), ("explain", "out.html")])
def test_a_read_only_file_is_kept(fusewright, command, name):
    Path(name).write_text("kept")
    os.chmod(name, 0o444)
    status, _, errors = fusewright(command, difference(), "-o", name)
    assert (status, Path(name).read_text()) == (1, "kept")
    assert "read-only" in errors


def test_a_report_does_not_replace_its_description(fusewright):
    before = Path(difference()).read_text()
    assert fusewright("explain", "sub.json", "-o", "./sub.json")[0] == 1
    assert Path("sub.json").read_text() == before


def test_a_size_can_be_given_by_name(fusewright):
    path = ROOT / "examples/dynamic_softmax.json"
    assert "float32[5, 300]" in fusewright("run", path, "--size", 5, "--size", "s1=300")[1]
    assert "it has s0, s1" in fusewright("run", path, "--size", "rows=3")[2]


def test_a_path_that_the_terminal_cannot_show(tmp_path):
    command = [sys.executable, "-m", "fusewright", "run", difference(tmp_path / "目录.json")]
    shown = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert rb"\u76ee\u5f55.json: output_0" in shown
