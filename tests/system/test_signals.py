"""An exception from the user's signal handler reaches the user, whatever we were doing."""

import signal
from contextlib import suppress

import llvmlite.binding as llvm
import numpy as np
import pytest

import fusewright as fw
from fusewright.runtime import cache
from fusewright.system.signals import handler_errors_kept


@pytest.fixture
def expire():
    def handler(*_):
        raise TimeoutError("late")

    before = signal.signal(signal.SIGINT, handler)
    yield lambda *_: signal.raise_signal(signal.SIGINT)
    assert signal.signal(signal.SIGINT, before) is handler


def test_an_error_that_was_caught_is_raised_again(expire):
    with pytest.raises(TimeoutError), handler_errors_kept(), suppress(OSError):
        expire()


@pytest.mark.parametrize("place", [(llvm, "check_jit_execution"), (cache, "_write")])
def test_a_timeout_while_a_function_compiles(expire, place, monkeypatch, tmp_path):
    monkeypatch.setenv("FUSEWRIGHT_CACHE_DIR", str(tmp_path))
    function, x = fw.jit(lambda x: np.cos(x * 7) + x), np.ones(1000 + len(place[1]))
    with monkeypatch.context() as patch, pytest.raises(TimeoutError):
        patch.setattr(*place, expire)
        function(x)
    np.testing.assert_allclose(function(x), np.cos(7) + x)
