import importlib.util

import pytest

if importlib.util.find_spec("torch") is None:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(autouse=True)
def fresh_start(tmp_path_factory, monkeypatch):
    import torch

    from fusewright.frontends.torch.gradients.passes import BackwardPasses

    monkeypatch.setattr(BackwardPasses, "_was_needed", False)
    monkeypatch.setenv("FUSEWRIGHT_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "cache"))
    torch.manual_seed(0)
    torch.compiler.reset()
