"""The hook, with the test in MindSpore's place."""

import json
import mmap
import os
import subprocess
import sys
from pathlib import Path

import pytest

import fusewright as fw
from fusewright.mindspore import environment
from fusewright.runtime.system import host_processor
from tests.support.describing import Writer

ROOT, FLAGS = "MS_COMPILER_CACHE_PATH", "MS_DEV_GRAPH_KERNEL_FLAGS"
OWN_FLAGS = "--disable_expand_ops=GeLU --disable_cluster_ops=Exp"


@pytest.fixture(autouse=True)
def own_environment(monkeypatch, tmp_path):
    unset = {ROOT, FLAGS, "GOMP_SPINCOUNT", "OMP_WAIT_POLICY"}
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if k not in unset})
    monkeypatch.chdir(tmp_path)


def described(name, operator="Neg", size=4, **top_level):
    d = Writer(name, **top_level)
    return json.dumps(d.finish(d.op(operator, d.input([size]))))


def converse(root, *batches):
    """Starts the server as MindSpore does, and gives its replies and its errors."""
    lines = []
    for batch in batches:
        lines += ["AKG/START", "16", "300", "default", "AKG/ATTR"]
        lines += [json.dumps({"compile_cache": f"{root}/"}), "AKG/DATA", *batch, "AKG/WAIT"]
    Path("kernel_build_server_akg.py").write_text("raise SystemExit('the stock server ran')")
    command = [sys.executable, "kernel_build_server_akg.py", "0", "1"]
    text = "\n".join([*lines, "FINISH", ""])
    done = subprocess.run(command, input=text, env=os.environ, capture_output=True, text=True)
    expected = ["[~]True" if line == "AKG/WAIT" else "[~]ACK" for line in [*lines, "FINISH"]]
    assert (done.returncode, done.stdout.split()) == (0, expected), done.stderr
    return done.stderr


def test_batches_are_compiled_for_this_host_or_the_described_gpu():
    fw.mindspore.enable()
    folder = Path(os.environ[ROOT], "akg_kernel_meta")
    plain = [described(f"k{k}", target_info={"feature": "sse"}) for k in range(7)]
    gpu = described("gpu", process="cuda", target_info={"compute_capability": "7.0"})
    assert converse(folder.parent, plain, [gpu]) == ""
    assert len([*folder.glob("*.so")]) == 7
    about = json.loads((folder / "k6.json").read_text())
    assert about["features"] == sorted(host_processor().features)
    assert ".target sm_70" in (folder / "gpu.ptx").read_text()
    assert json.loads((folder / "gpu.json").read_text())["blockIdx.x"] >= 1


def test_a_failure_names_the_file_and_the_cause_and_spares_the_rest():
    fw.mindspore.enable()
    folder = Path(os.environ[ROOT], "akg_kernel_meta")
    batch = [described("bad", "Nonsense"), described("open", size="s0"), described("good")]
    unknown, dynamic = converse(folder.parent, batch).splitlines()
    assert unknown.startswith(f"fusewright: cannot compile {folder}/bad.info: operator 0")
    assert "unknown operator 'Nonsense'" in unknown
    assert f"{folder}/open.info: MindSpore would not pass its dynamic sizes" in dynamic
    assert [path.name for path in folder.glob("*.json")] == ["good.json"]


def test_the_users_operators_reach_the_server_and_no_kernel_of_theirs_is_reused():
    record = {"op_name": "Twice", "imply_type": "AKG"}
    record |= {"inputs": [{"name": "x"}], "outputs": [{"name": "y"}]}
    Path("mine.py").write_text(
        f"import fusewright as fw\nfw.register_op({record}, lambda x: x * 2)"
    )
    fw.mindspore.enable("mine.py")
    root = Path(os.environ[ROOT])
    assert converse(root, [described("twice", "Twice")]) == ""
    assert (root / "akg_kernel_meta/twice.so").exists()
    assert Path(environment.variables()[ROOT]) != root
    with pytest.raises(fw.FusewrightError, match=r"there is no file yours\.py"):
        fw.mindspore.enable("yours.py")


def test_nothing_is_written_into_akgs_folder(tmp_path):
    fw.mindspore.enable()
    assert "before fusewright was enabled" in converse(tmp_path, [described("late")])
    assert not (tmp_path / "akg_kernel_meta").exists()


def test_enabling_after_akg_has_run_is_refused(tmp_path):
    library, *_ = fw.export_description(described("theirs"), tmp_path / "akg_kernel_meta")
    with (
        open(library) as file,
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ),
        pytest.raises(fw.FusewrightError, match="earlier"),
    ):
        fw.mindspore.enable()


def test_the_users_settings_are_kept_and_enabling_twice_changes_nothing(tmp_path):
    own = {ROOT: "mine", FLAGS: OWN_FLAGS, "OMP_WAIT_POLICY": "active"}
    os.environ |= own | {"PYTHONPATH": "/a:/b"}
    fw.mindspore.enable()
    once = dict(os.environ)
    fw.mindspore.enable()
    assert os.environ == once
    assert Path(once[ROOT]).is_relative_to(tmp_path / "mine")
    assert once[FLAGS] == f"--opt_level=2 {OWN_FLAGS}"
    assert once["PYTHONPATH"].endswith(":/a:/b")
    assert "GOMP_SPINCOUNT" not in once


@pytest.mark.parametrize("has_driver", [False, True])
def test_products_are_taken_over_only_where_there_is_no_gpu(monkeypatch, has_driver):
    monkeypatch.setattr(environment, "_has_cuda_driver", lambda: has_driver)
    assert ("MatMul" in environment.variables()[FLAGS]) != has_driver


def test_each_version_has_a_folder_of_its_own(monkeypatch):
    before = environment.variables()[ROOT]
    monkeypatch.setattr(environment, "COMPILER_VERSION", "another")
    assert environment.variables()[ROOT] != before


def test_the_command_passes_on_arguments_the_status_and_the_users_sitecustomize(tmp_path):
    Path("sitecustomize.py").write_text("MINE = 'mine'")
    script = "import sitecustomize, sys; print(sitecustomize.MINE, *sys.argv[1:]); sys.exit(3)"
    command = [sys.executable, "-m", "fusewright", "mindspore", "--"]
    command += [sys.executable, "-P", "-c", script, "--help", "a b"]
    variables = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (3, "mine --help a b\n")
