import pytest

from fusewright.frontends.numpy import jitted, launch, pace


@pytest.fixture(autouse=True)
def trace_small_calls(monkeypatch):
    """Otherwise NumPy would serve most calls that cannot be replayed."""
    monkeypatch.setattr(pace, "_BYTES_FOR_A_STEP", 0)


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
def traces(monkeypatch):
    """The calls that run their Python under a trace during a test."""
    runs, run = [], jitted.Run
    monkeypatch.setattr(jitted, "Run", lambda *job: runs.append(None) or run(*job))
    return runs
