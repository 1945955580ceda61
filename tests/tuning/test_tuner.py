"""The clock is replaced, so that what wins does not depend on the machine."""

import json
import subprocess
import sys

import numpy as np
import pytest

import fusewright as fw
from fusewright.schedule.dim import read_dim
from fusewright.targets.cpu.compilation import CpuCompilation
from fusewright.tuning import search, tuner
from tests.support.describing import Writer


class Candidate:
    """A kernel that knows its `dim`."""

    def __init__(self, kernel, dim, is_wrong):
        self.kernel, self.dim, self.is_wrong = kernel, dim, is_wrong

    def __call__(self, *inputs, **keywords):
        outputs = self.kernel(*inputs, **keywords)
        outputs[0][-1] += self.is_wrong
        return outputs


@pytest.fixture
def rigged(monkeypatch):
    """Tunes with times and faults that are functions of a `dim`, through the whole space."""

    def tune(description, seconds_of, is_wrong=lambda dim: False, **keywords):
        artefact, load = CpuCompilation.artefact, CpuCompilation.load

        def tagged(compilation):
            dim = compilation.options.dim or ""
            return Candidate(load(artefact(compilation)), dim, is_wrong(dim))

        with monkeypatch.context() as patch:
            patch.setattr(CpuCompilation, "artefact", tagged)
            patch.setattr(CpuCompilation, "load", staticmethod(lambda kernel: kernel))
            patch.setattr(search.Bench, "time", lambda _, kernel: seconds_of(kernel.dim))
            return fw.tune(description, seconds=600, **keywords)

    return tune


@pytest.fixture
def negation():
    d = Writer()
    return d.finish(d.op("Neg", d.input([256])))


def outer_tile(dim):
    return read_dim(dim)[0, 0].outer if dim else 256


def test_the_fastest_is_kept_and_later_builds_use_it(rigged, negation):
    lines = []
    tuned = rigged(negation, lambda dim: 1 + abs(outer_tile(dim) - 32), progress=lines.append)
    assert (outer_tile(tuned.dim), tuned.seconds, tuned.default_seconds) == (32, 1, 225)
    assert tuned.dim in lines[-1]
    assert "block 32" in fw.explain(negation)
    assert fw.build(negation).binary.code == fw.build(negation, {"dim": tuned.dim}).binary.code
    assert fw.tune(negation) == tuned._replace(candidates=None)
    assert fw.tune(negation, seconds=0, force=True).dim == ""


def test_a_wrong_candidate_is_never_kept(rigged, negation):
    lines = []
    tuned = rigged(negation, lambda dim: 1 if dim else 2, is_wrong=bool, progress=lines.append)
    assert tuned.dim == ""
    assert sum("rejected" in line for line in lines) == tuned.candidates > 0


def test_luck_does_not_count(rigged, negation):
    lucky = [1] * 5
    tuned = rigged(negation, lambda dim: lucky.pop() if dim and lucky else 2)
    assert not lucky
    assert tuned.dim == ""


def test_kernels_that_assign_or_sum_pass_their_checks(row_sums):
    d = Writer()
    x = d.input([300, 40])
    for description in (d.finish(d.op("Assign", x, d.op("Mul", x, 3.0))), row_sums((16, 300))):
        lines = []
        fw.tune(description, seconds=0.7, progress=lines.append)
        assert lines and not any("rejected" in line for line in lines)


def test_online_tuning_happens_once(row_sums, repository, monkeypatch):
    monkeypatch.setattr(tuner, "_ONLINE_SECONDS", {1: 0.1})
    x = np.ones((64, 32), np.float32)
    (sums,) = fw.build(row_sums(), {"online_tuning": 1})(x, x)
    np.testing.assert_allclose(sums, 32 * np.tanh(2), rtol=1e-5)
    written = repository.stat().st_mtime_ns
    fw.build(row_sums(), {"online_tuning": 1})
    assert repository.stat().st_mtime_ns == written
    repository.unlink()
    fw.build(row_sums(), {"online_tuning": 1})
    assert repository.exists()


def test_dynamic_dimensions_need_a_size(row_sums, repository):
    description = row_sums(("s0", 32))
    fw.build(description, {"online_tuning": 1})
    with pytest.raises(fw.FusewrightError, match="give the size"):
        fw.tune(description)
    assert not repository.exists()
    assert fw.tune(description, seconds=0.2, size=50).candidates is not None


@pytest.mark.parametrize(
    "attrs, seconds, message",
    [
        ({}, -1, "cannot tune for"),
        ({}, float("nan"), "cannot tune for"),
        ({"dim": "0 0 8 1"}, 1, "nothing to tune"),
        ({"online_tuning": 4}, 1, "online_tuning"),
    ],
)
def test_bad_settings(row_sums, attrs, seconds, message):
    with pytest.raises(fw.FusewrightError, match=message):
        fw.tune(row_sums(), attrs, seconds=seconds)


def test_the_command_goes_on_past_a_bad_file_and_skips_what_is_tuned(row_sums, tmp_path):
    (folder := tmp_path / "kernels").mkdir()
    for name, text in {"a": "{", "b": json.dumps(row_sums()), "c": json.dumps(row_sums())}.items():
        (folder / f"{name}.info").write_text(text)
    command = [sys.executable, "-m", "fusewright", "tune", folder, "--seconds=0.1"]
    for _ in range(2):  # the second time, the repository lies among the descriptions
        done = subprocess.run([*command, "--repository", folder], capture_output=True, text=True)
        assert done.returncode == 1
        assert "1 of 3 files failed" in done.stderr
        assert "c.info: already tuned" in done.stdout
    assert (folder / "repo_op_tiling.json").exists()
