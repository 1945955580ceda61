"""Functions and models are tuned kernel by kernel. The clock is replaced, as in test_tuner."""

import json
from pathlib import Path

import numpy as np
import pytest

import fusewright as fw
from fusewright.compiler import compile_graph
from fusewright.compiler.frozen import compile_frozen
from fusewright.compiler.repository import tilings
from fusewright.compiler.tuned import tunable_kernels, with_tilings
from fusewright.compiler.unit import Unit
from fusewright.graph.index import Symbol
from fusewright.graph.nodes import Graph, apply
from fusewright.onnx import InferenceSession
from fusewright.operators.products import matmul
from fusewright.targets.cpu.compilation import CpuCompilation
from fusewright.targets.options import Options
from fusewright.tuning import kernels, search
from tests.support.building import tensor
from tests.support.random_graphs import signature_of


@pytest.fixture
def clock(monkeypatch):
    """Sets the times of kernels alone and of whole programs, as functions of their `dim`."""

    class Tagged:
        def __init__(self, kernel, compilation):
            self.kernel, self.compilation = kernel, compilation

        def __call__(self, *inputs, **keywords):
            return self.kernel(*inputs, **keywords)

    load = kernels._Comparing.load
    monkeypatch.setattr(kernels._Comparing, "load", lambda self, x: Tagged(load(self, x), x))
    # The first candidate wins, and ends the search.
    nearby = search._nearby
    monkeypatch.setattr(
        search, "_nearby", lambda x, dim: iter(() if dim else [next(nearby(x, {}))])
    )

    def set_times(alone=lambda dim: 1 if dim else 2, whole=lambda dim: 1):
        def time(_, kernel):
            is_alone = isinstance(kernel.compilation, kernels._Isolated)
            return (alone if is_alone else whole)(kernel.compilation.options.dim)

        monkeypatch.setattr(search.Bench, "time", time)

    set_times()
    return set_times


@pytest.fixture
def compiled(monkeypatch):
    """The `dim` of each program that is compiled."""
    dims, start = [], CpuCompilation.start

    def watched(compilation):
        dims.append(compilation.options.dim)
        return start(compilation)

    monkeypatch.setattr(CpuCompilation, "start", watched)
    return dims


def layers(count, symbol=0):
    x = y = tensor(Symbol(symbol, 1, 64), 96)
    weights = [tensor(96, 96) for _ in range(count)]
    for w in weights:
        y = apply("tanh", matmul(y, w))
    graph, rng = Graph((x, *weights), (y,)), np.random.default_rng(0)
    values = tuple(rng.standard_normal((96, 96), np.float32) / 10 for _ in weights)
    return Unit(graph, signature_of(graph), values)


def tune(unit, repository, force=False):
    compilation, inputs = unit.compilation(Options()), [*unit.sample(), *unit.weights]
    return dict(kernels.tune_kernels(compilation, inputs, repository, 600, force, print))


def test_an_entry_serves_each_layer_of_another_model(clock, repository):
    deeper = layers(5, symbol=3)
    default = deeper.load(Options())
    ((name, tuned),) = tune(layers(3), repository).items()
    assert tuned.dim and "2 like it" in name
    steered = with_tilings(deeper.compilation(Options()))
    assert len(steered.tiles) == len(tunable_kernels(steered)) == 5
    kernel, inputs = deeper.load(Options()), deeper.sample()
    assert kernel.kernel.binary.code != default.kernel.binary.code
    np.testing.assert_allclose(kernel(*inputs), default(*inputs), atol=1e-5)
    assert deeper.load(Options(use_repo=False)).kernel.binary.code == default.kernel.binary.code
    assert [x.candidates for x in tune(deeper, repository).values()] == [None]


def test_a_winner_that_slows_the_program_is_not_kept(clock, repository):
    clock(whole=lambda dim: 2 if dim else 1)
    assert [tuned.dim for tuned in tune(layers(2), repository).values()] == [""]
    assert tilings(Options()) == []


def test_a_winner_that_is_wrong_is_not_kept(clock, repository, monkeypatch):
    load = kernels._Comparing.load

    def faulty(self, compilation):
        tagged = load(self, compilation)
        if compilation.options.dim:
            tagged.kernel = lambda *inputs, out: None
        return tagged

    monkeypatch.setattr(kernels._Comparing, "load", faulty)
    assert [tuned.dim for tuned in tune(layers(2), repository).values()] == [""]


@pytest.mark.parametrize("content", ["{", "tiles that fit no more"])
def test_a_bad_repository_only_costs_speed(clock, repository, content):
    unit = layers(1)
    default = compile_frozen(unit.graph, unit.signature, Options(), unit.frozen)[1].binary.code
    (tuned,) = tune(unit, repository).values()
    stale = repository.read_text().replace(tuned.dim, "0 0 999 999")
    repository.write_text(content if content == "{" else stale)
    assert unit.load(Options()).kernel.binary.code == default
    assert compile_graph(unit.graph, unit.signature, Options())


@pytest.mark.parametrize("freeze", [False, True])
def test_a_numpy_function(clock, repository, compiled, freeze):
    x, w = np.random.default_rng(0).random((2, 96, 96), np.float32) / 9

    def layer(x):
        return np.tanh(x @ w)

    before = fw.explain(fw.jit(layer, freeze=freeze), x).kernels[0].schedule
    (tuned,) = fw.tune(fw.jit(layer, freeze=freeze), x).values()
    compiled.clear()
    np.testing.assert_allclose(fw.jit(layer, strict=True, freeze=freeze)(x), layer(x), rtol=1e-5)
    assert tuned.dim and tuned.dim in compiled
    assert fw.explain(fw.jit(layer, freeze=freeze), x).kernels[0].schedule != before


@pytest.mark.parametrize("freeze", [False, True])
def test_a_pytorch_model(clock, repository, compiled, freeze):
    torch = pytest.importorskip("torch")
    model, x, options = torch.nn.Linear(96, 96), torch.rand(64, 96), {"freeze": freeze}
    with torch.no_grad():
        (tuned,) = fw.tune(model, x, options=options).values()
        compiled.clear()
        found = torch.compile(model, backend="fusewright", options=options, dynamic=False)(x)
        torch.testing.assert_close(found, model(x))
    assert tuned.dim and tuned.dim in compiled


def test_the_command_on_a_pytorch_model(clock, repository, fusewright):
    pytest.importorskip("torch")
    Path("p.py").write_text(
        "import torch\ncase = torch.nn.Linear(96, 96).requires_grad_(False), torch.rand(64, 96)\n"
    )
    assert "2.00 times as fast" in fusewright("tune", "p.py:case")[1]
    assert "already tuned" in fusewright("tune", "p.py:case")[1]
    assert [*json.loads(repository.read_text())] == ["fusewright kernels"]


def test_a_session_takes_what_was_tuned_for_its_file(clock, repository, tmp_path, compiled):
    pytest.importorskip("onnx")
    from tests.cli.test_models import LAYER, save

    InferenceSession(path := save(LAYER, name=tmp_path / "model.onnx"))  # which is now cached
    (tuned,) = fw.tune(path, size=64).values()
    compiled.clear()
    InferenceSession(path)
    assert tuned.dim and tuned.dim in compiled
