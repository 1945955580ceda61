import warnings

import pytest

from fusewright.frontends.numpy import dispatch, launch


@pytest.fixture
def compiles(monkeypatch):
    """The graphs that are compiled, or fetched from a cache, during a test."""
    graphs, compile_graph = [], launch.compile_graph
    monkeypatch.setattr(launch, "_loaded", type(launch._loaded)())
    monkeypatch.setattr(
        launch, "compile_graph", lambda *job: graphs.append(job[0]) or compile_graph(*job)
    )
    return graphs


@pytest.fixture
def readings(monkeypatch):
    """The calls for which a function is read during a test."""
    calls, read_call = [], dispatch.read_call
    monkeypatch.setattr(dispatch, "read_call", lambda *job: calls.append(None) or read_call(*job))
    return calls


@pytest.fixture(autouse=True)
def no_fault_is_passed_over():
    """The compiler's own faults are only warnings to a user."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "(?s).*Python runs this part", UserWarning)
        yield
