import json
import os
import signal
import subprocess
import sys

import pytest

import fusewright as fw
from tests.support.describing import Writer

# `Fatal` kills each worker that compiles it, for as long as the folder `lives` holds a file.
OPERATORS = """
import os, pathlib, signal
import fusewright as fw

command, lives = os.getpid(), pathlib.Path(__file__).resolve().with_name("lives")

def fatal(x):
    for life in lives.iterdir() if os.getpid() != command else ():
        life.unlink()
        os.kill(os.getpid(), signal.SIGKILL)
    return x * 2

sides = {"inputs": [{"name": "x"}], "outputs": [{"name": "y"}]}
fw.register_op({"op_name": "Fatal", "imply_type": "AKG"} | sides, fatal)
"""


@pytest.fixture
def folder(tmp_path):
    """Seven descriptions, of which k3 is fatal."""
    for name in ("in", "lives"):
        (tmp_path / name).mkdir()
    (tmp_path / "operators.py").write_text(OPERATORS)
    for k in range(7):
        d = Writer(f"k{k}")
        description = d.finish(d.op("Fatal" if k == 3 else "Neg", d.input([64, k + 1])))
        (tmp_path / f"in/k{k}.info").write_text(json.dumps(description))
    return tmp_path


@pytest.fixture(params=["processes", "cluster"])
def where(request):
    if request.param == "processes":
        return ["-j", "2"]
    client = request.getfixturevalue("client")
    client.wait_for_workers(2)
    return ["--scheduler", client.scheduler.address]


def start(folder, *arguments, deaths=0):
    for k in range(deaths):
        (folder / f"lives/{k}").touch()
    command = [sys.executable, "-m", "fusewright", "--ops", "operators.py", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=folder, text=True, **pipes)


def run(folder, *arguments, deaths=0):
    process = start(folder, *arguments, deaths=deaths)
    output, errors = process.communicate(timeout=120)
    return process.returncode, output, errors


def test_a_build_outlives_a_worker(folder, where):
    (folder / "in/bad.info").write_text("{")
    status, _, errors = run(folder, "build", "in", "-o", "out", *where, deaths=1)
    assert status == 1 and "bad.info: not valid JSON" in errors and "1 of 8 files" in errors
    assert not os.listdir(folder / "lives")
    assert len(os.listdir(folder / "out")) == 3 * 7
    for path in fw.export_description(folder / "in/k5.info", folder / "alone"):
        assert path.read_bytes() == (folder / "out" / path.name).read_bytes()


def test_a_file_that_kills_every_worker_fails_alone(folder, where):
    status, _, errors = run(folder, "build", "in", "-o", "out", *where, deaths=20)
    assert status == 1 and "k3.info: not done" in errors and "Traceback" not in errors
    # Dask blames all that a worker was running, so others may be given up with it.
    failed = errors.count("not done")
    assert len(os.listdir(folder / "out")) == 3 * (7 - failed)
    assert failed == 1 or "--scheduler" in where


def test_tuning_outlives_a_worker(folder, where):
    arguments = ["tune", "in", "--seconds=0.02", "--repository", "tuned", *where]
    status, output, errors = run(folder, *arguments, deaths=1)
    assert (status, output.count(" candidates: ")) == (0, 7), errors  # Dask may warn of the loss
    assert not os.listdir(folder / "lives")
    assert run(folder, *arguments)[1].count("already tuned") == 7


def test_ctrl_c_ends_a_search_and_keeps_what_is_done(folder):
    quick = ["tune", "in/k0.info", "--repository", "tuned"]
    run(folder, *quick, "--seconds=0")
    before = (folder / "tuned/repo_op_tiling.json").read_bytes()
    process = start(folder, *quick, "in/k6.info", "--seconds=600")
    assert "already tuned" in process.stdout.readline()
    process.send_signal(signal.SIGINT)
    _, errors = process.communicate(timeout=60)
    assert process.returncode and "Traceback" not in errors
    assert (folder / "tuned/repo_op_tiling.json").read_bytes() == before


def test_an_address_that_is_none(folder, client):
    status, _, errors = run(folder, "build", "in", "--scheduler", "pigeon://127.0.0.1:1")
    assert status == 1 and errors.startswith("error: cannot reach a Dask scheduler")
