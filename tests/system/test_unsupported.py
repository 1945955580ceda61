"""On a system such as macOS, programs run uncompiled and all else is refused."""

import sysconfig

import numpy as np
import pytest

import fusewright as fw
from fusewright.runtime import system
from tests.support import ROOT

X = np.ones((200, 200))


@pytest.fixture(autouse=True)
def on_macos(monkeypatch):
    monkeypatch.setattr(sysconfig, "get_platform", lambda: "macosx-14.0-arm64")
    system._warn_once.cache_clear()


def test_functions_run_with_one_warning():
    with pytest.warns(RuntimeWarning, match="macosx") as given:
        assert (fw.jit(lambda x: x @ x + 1)(X) == 201).all()
        assert (fw.jit(lambda x: (x * 2).sum(0))(X) == 400).all()
    assert len(given) == 1


@pytest.mark.parametrize(
    "refused",
    [
        lambda: fw.jit(lambda x: x + 1, strict=True)(X),
        lambda: fw.build(ROOT / "examples" / "softmax.json"),
        lambda: fw.explain(lambda x: x @ x, X),
        lambda: fw.tune(lambda x: x @ x, X),
    ],
)
def test_the_rest_is_refused(refused):
    with pytest.raises(fw.FusewrightError, match="macosx"):
        refused()
