"""These run in MindSpore itself, which needs NumPy 1.26."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from fusewright import export_description

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("mindspore") or not np.__version__.startswith("1."),
    reason="needs MindSpore and NumPy 1.26",
)
TRAINING = [sys.executable, Path(__file__).with_name("training.py"), "result.npz"]
HOOKED = [sys.executable, "-m", "fusewright", "mindspore", "--"]


def train(folder, command):
    subprocess.run(command, cwd=folder, check=True)
    return dict(np.load(folder / "result.npz"))


@pytest.fixture(scope="module")
def unfused(tmp_path_factory):
    return train(tmp_path_factory.mktemp("unfused"), TRAINING)


@pytest.fixture(scope="module")
def fused(tmp_path_factory):
    return train(tmp_path_factory.mktemp("fused"), [*HOOKED, *TRAINING])


def assert_alike(found, expected):
    for key in ("losses", "weights", "rounded", "convolved"):
        np.testing.assert_allclose(found[key], expected[key], rtol=1e-4, atol=1e-6)


def test_installing_changes_nothing(unfused):
    assert not unfused["loaded"].size


def test_training_matches_the_unfused_run(fused, unfused):
    assert fused["losses"][-1] < fused["losses"][0]
    assert_alike(fused, unfused)


def test_every_kernel_that_was_asked_for_is_ours_and_was_loaded(fused):
    loaded = [Path(path) for path in fused["loaded"]]
    assert len(loaded) >= 4
    assert {path.stem for path in loaded} == {path.stem for path in loaded[0].parent.glob("*.info")}
    for path in loaded:
        assert json.loads(path.with_suffix(".json").read_text())["generator"] == "fusewright"


def test_our_kernels_make_the_results_and_akgs_folder_is_left_alone(fused, unfused, tmp_path):
    """A kernel is swapped for one that adds where it should subtract."""
    (genuine,) = (Path(path) for path in fused["loaded"] if "Round" in path)
    wrong = json.loads(genuine.with_suffix(".info").read_text().replace('"Sub"', '"Add"'))
    planted = export_description(wrong, tmp_path / "akg_kernel_meta")
    assert_alike(train(tmp_path, [*TRAINING, "enable"]), unfused)
    assert sorted((tmp_path / "akg_kernel_meta").iterdir()) == sorted(planted)

    (own,) = tmp_path.glob("fusewright_kernel_meta/*/akg_kernel_meta")
    export_description(wrong, own)
    changed = train(tmp_path, [*HOOKED, *TRAINING])
    assert not np.allclose(changed["rounded"], unfused["rounded"])


def test_custom_and_sparse_operators(tmp_path):
    script = Path(__file__).with_name("special.py")
    subprocess.run([*HOOKED, sys.executable, script], cwd=tmp_path, check=True)
    assert len([*tmp_path.glob("fusewright_kernel_meta/*/*/*.so")]) >= 2
