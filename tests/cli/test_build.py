import hashlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import fusewright as fw
from fusewright.llvm.processor import PROCESSORS
from fusewright.runtime.system import host_processor
from tests.support.describing import Writer


def negation(name="negate", size=4, **top_level):
    d = Writer(name, **top_level)
    return d.finish(d.op("Neg", d.input([size])))


def save(path, description):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(description))
    return path


def about(path="out/negate.json"):
    return json.loads(Path(path).read_text())


def test_the_stored_format(fusewright):
    d = Writer("step")
    weights, change = d.input([2, 3], name="w"), d.input([2, 3], name="dw")
    total = d.op("Add", weights, change)
    save("step.info", d.finish(d.op("Assign", weights, total, shape=[1]), total))
    assert fusewright("build", "step.info", "--processor", "aarch64", "-o", "out")[0] == 0
    assert sorted(os.listdir("out")) == ["step.h", "step.json", "step.so"]
    array = {"dtype": "float32", "shape": [2, 3]}
    assert about("out/step.json") | {"sha256": "", "scratch": 0, "stack": 0} == {
        "formatVersion": 1,
        "generator": "fusewright",
        "target": "cpu",
        "op": "step",
        "kernelName": "step_kernel",
        "sha256": "",
        "inputs": [
            {"name": "w", **array, "written": True},
            {"name": "dw", **array, "written": False},
        ],
        "outputs": [{"name": "output_1", "input": 0}, {"name": "output_0", **array}],
        "callName": "step_call",
        "shapeName": "step_shape",
        "sizes": [],
        "requirements": [],
        "scratch": 0,
        "stack": 0,
        "checks": [],
        "triple": "aarch64-unknown-linux-gnu",
        "features": ["fp-armv8", "neon"],
    }


@pytest.mark.parametrize(
    ("target_info", "named", "expected"),
    [
        (None, None, "host"),
        ({"arch": "x86_64", "feature": "avx", "cpu": "core-avx2"}, None, "avx2"),
        ({"arch": "x86_64", "feature": "avx", "cpu": "ivybridge"}, None, "sse"),
        ({"arch": "x86_64", "feature": "avx512"}, None, "avx512"),
        ({"arch": "aarch64"}, None, "neon"),
        ({"arch": "aarch64", "feature": "neon"}, "AVX-512", "avx512"),
        ({"arch": "arm", "system": "windows"}, "host", "host"),
    ],
)
def test_the_processor(fusewright, target_info, named, expected):
    path = save("a.info", negation(target_info=target_info))
    assert fusewright("build", path, "-o", "out", *(["--processor", named] * bool(named)))[0] == 0
    assert about()["features"] == sorted(PROCESSORS.get(expected, host_processor()).features)


@pytest.mark.parametrize(
    "target_info", [{"system": "windows"}, {"arch": "arm"}, {"arch": "x86_64", "feature": "neon"}]
)
def test_a_processor_that_cannot_be_served(target_info, tmp_path):
    with pytest.raises(fw.FusewrightError, match="name a processor"):
        fw.export_description(negation(target_info=target_info), tmp_path)


@pytest.mark.parametrize(("target", "suffix"), [("cuda", ".ptx"), ("ascend", ".mlir")])
def test_other_targets(fusewright, target, suffix):
    assert fusewright("build", save("a.info", negation()), "--target", target, "-o", "out")[0] == 0
    assert {"negate.json", f"negate{suffix}"} <= {*os.listdir("out")}
    assert about()["target"] == target


def test_a_folder_builds_alike_in_parallel_without_any_tool_and_past_a_bad_file(tmp_path):
    for k in range(8):
        save(tmp_path / f"in/{k % 2}/{k}.info", negation(f"k{k}", size=k + 1))
    (tmp_path / "in/0/bad.json").write_text("{")
    command = [sys.executable, "-m", "fusewright", "build", "in", "-j", "2", "-o", "out"]
    environment = os.environ | {"PATH": ""}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 1
    assert "bad.json: not valid JSON" in done.stderr
    assert len(os.listdir(tmp_path / "out")) == 24
    for path in fw.export_description(tmp_path / "in/1/5.info", tmp_path / "alone"):
        assert path.read_bytes() == (tmp_path / "out" / path.name).read_bytes()


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_build_leaves_whole_kernels_and_no_worker(how, tmp_path):
    for k in range(400):
        save(tmp_path / f"in/{k}.info", negation(f"k{k}"))
    command = [sys.executable, "-m", "fusewright", "build", "in", "-j", "2", "-o", "out"]
    process = subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE)
    process.stdout.readline()
    process.send_signal(how)
    process.communicate(timeout=30)  # which waits for all that hold the pipe
    manifests = [*tmp_path.glob("out/*.json")]
    assert 0 < len(manifests) < 400
    for path in manifests:
        library = path.with_suffix(".so").read_bytes()
        assert about(path)["sha256"] == hashlib.sha256(library).hexdigest()


def test_building_twice_into_the_descriptions_folder(fusewright):
    save("a.info", negation())
    assert [fusewright("build", ".")[0] for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("name", ["../up", "a/b", "..", "", "a\0b", "a\\b", "x" * 300, "\ud800"])
def test_a_name_cannot_lead_outside_the_folder(fusewright, name):
    status, _, errors = fusewright("build", save("a.info", negation(name)), "-o", "deep/out")
    assert status == 1
    assert errors.startswith("error: a.info: ")
    assert os.listdir() == ["a.info"]


def test_a_link_in_the_folder_is_not_followed(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "precious").write_text("kept")
    (tmp_path / "out/negate.so").symlink_to(tmp_path / "precious")
    with pytest.raises(fw.FusewrightError, match="in the way"):
        fw.export_description(negation(), tmp_path / "out")
    assert (tmp_path / "precious").read_text() == "kept"


@pytest.mark.parametrize(
    ("target", "suffix"), [("cpu", ".so"), ("cpu", ".h"), ("cuda", ".ptx"), ("ascend", ".mlir")]
)
@pytest.mark.parametrize("was_exported", [False, True])
def test_a_file_that_another_wrote_is_kept(fusewright, target, suffix, was_exported):
    command = "build", save("a.info", negation()), "--target", target
    if was_exported:
        assert fusewright(*command)[0] == 0
    (other := Path(f"negate{suffix}")).write_bytes(theirs := Path(sys.executable).read_bytes())
    before = sorted(os.listdir())
    status, _, errors = fusewright(*command)
    assert (status, other.read_bytes(), sorted(os.listdir())) == (1, theirs, before)
    assert f"negate{suffix} is in the way" in errors


def test_akgs_own_json_is_kept(fusewright):
    save("negate.json", theirs := {"kernelName": "negate_kernel", "sha256": "00"})
    assert fusewright("build", save("a.info", negation()))[0] == 1
    assert about("negate.json") == theirs


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_an_earlier_export_is_replaced_unless_it_is_read_only(fusewright, target):
    for size in (4, 5):
        assert fusewright("build", save("a.info", negation(size=size)), "--target", target)[0] == 0
    os.chmod("negate.json", 0o444)
    status, _, errors = fusewright("build", save("a.info", negation(size=6)), "--target", target)
    assert (status, about("negate.json")["inputs"][0]["shape"]) == (1, [5])
    assert "negate.json is read-only" in errors


def test_a_library_without_its_json_is_still_ours(fusewright):
    assert fusewright("build", save("a.info", negation()))[0] == 0
    os.remove("negate.json")
    assert fusewright("build", save("a.info", negation(size=5)))[0] == 0


def test_a_description_is_never_overwritten(fusewright):
    status, _, errors = fusewright("build", save("negate.json", negation()))
    assert (status, os.listdir()) == (1, ["negate.json"])
    assert "in the way" in errors
    assert about("negate.json") == negation()


def test_two_kernels_of_one_name(fusewright):
    paths = [save(f"{k}.info", negation(size=size)) for k, size in enumerate([4, 4, 5])]
    status, _, errors = fusewright("build", *paths, "-o", "out")
    assert status == 1
    assert errors.startswith("error: 2.info: 0.info has another kernel named 'negate'\n1 of 3")
    assert about()["inputs"][0]["shape"] == [4]


def test_a_full_disk_leaves_the_earlier_kernel_whole(tmp_path, monkeypatch):
    before = {path: path.read_bytes() for path in fw.export_description(negation(), tmp_path)}
    write = Path.write_bytes

    def fill_up(path, content):
        if path.name.endswith(".json"):
            raise OSError(28, "No space left on device")
        write(path, content)

    monkeypatch.setattr(Path, "write_bytes", fill_up)
    with pytest.raises(fw.FusewrightError, match="No space left"):
        fw.export_description(negation(size=5), tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_spawned_workers_have_the_registered_operators(tmp_path):
    """As on Windows, where a worker inherits nothing."""
    (tmp_path / "ops.py").write_text(
        "import fusewright as fw\n"
        "sides = {'inputs': [{'name': 'x'}], 'outputs': [{'name': 'y'}]}\n"
        "fw.register_op({'op_name': 'Twice', 'imply_type': 'AKG'} | sides, lambda x: x + x)\n"
    )
    for k in range(6):
        d = Writer(f"k{k}")
        save(tmp_path / f"in/{k}.info", d.finish(d.op("Twice", d.input([4]))))
    (tmp_path / "main.py").write_text(
        "from fusewright.cli import main\nfrom fusewright.system import workers\n"
        "workers._START = 'spawn'\nif __name__ == '__main__': main()\n"
    )
    command = [sys.executable, "main.py", "--ops", "ops.py", "build", "in", "-j", "2", "-o", "out"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert len(os.listdir(tmp_path / "out")) == 18
