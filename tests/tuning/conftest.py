import json

import pytest

from tests.support.describing import Writer


@pytest.fixture(autouse=True)
def own_folders(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSEWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("MS_GRAPH_KERNEL_TILING", raising=False)


@pytest.fixture
def row_sums():
    """Makes the description of `sum(tanh(x * y + x) * y, axis)`."""

    def make(shape=(64, 32), axis=1, **top_level):
        d = Writer(**top_level)
        x, y = d.input(shape), d.input(shape)
        terms = d.op("Mul", d.op("Tanh", d.op("Add", d.op("Mul", x, y), x)), y)
        return d.finish(d.op("ReduceSum", terms, shape=[shape[1 - axis]], axis=[axis]))

    return make


@pytest.fixture
def repository(monkeypatch, tmp_path):
    """The file that builds read. It does not exist yet."""
    path = tmp_path / "tilings.json"
    monkeypatch.setenv("MS_GRAPH_KERNEL_TILING", str(path))
    return path


@pytest.fixture
def write_leaf(repository):
    """Writes the entry for the default of `row_sums`, as AKG would."""

    def write(leaf, **beside_shapes):
        shapes = {"64_32-.64": {"float32--": leaf}} | beside_shapes
        repository.write_text(json.dumps({"2.Mul12.Add13.Tanh1.Mul14.ReduceSum1.6": shapes}))

    return write
