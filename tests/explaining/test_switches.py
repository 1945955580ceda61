from dataclasses import replace

import numpy as np
import pytest

import fusewright as fw
from fusewright.compiler import compile_graph
from fusewright.errors import MismatchError
from fusewright.graph.nodes import Graph
from fusewright.kernel.ir import Values
from fusewright.runtime import cache
from fusewright.runtime.kernel import Kernel
from fusewright.targets import pipeline
from fusewright.targets.options import Options
from tests.support.describing import Writer
from tests.support.random_graphs import random_case

STAGES = ["graph", "simplified", "kernels", "schedules", "llvm-ir", "assembly"]
X = np.random.default_rng(0).random((64, 48), np.float32)


@pytest.fixture
def checking(monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_CHECK", "1")


@pytest.fixture
def own_cache(monkeypatch, tmp_path):
    """For code that is wrong on purpose."""
    monkeypatch.setenv("FUSEWRIGHT_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def subtraction_adds(monkeypatch, own_cache):
    right = Values.op

    def wrong(self, primitive, *operands, **keywords):
        return right(self, "add" if primitive == "sub" else primitive, *operands, **keywords)

    monkeypatch.setattr(Values, "op", wrong)


def test_stages_are_dumped_although_the_cache_has_the_kernel(centred, monkeypatch, tmp_path):
    description = centred("../../outside")
    fw.build(description)
    entries = cache.info().entries
    monkeypatch.setenv("FUSEWRIGHT_DUMP", str(tmp_path))
    fw.build(description)
    (folder,) = tmp_path.iterdir()
    assert sorted(x.name for x in folder.iterdir()) == [
        f"{k}-{x}.txt" for k, x in enumerate(STAGES)
    ]
    assert (folder / "2-kernels.txt").read_text() in fw.explain(description)
    assert cache.info().entries == entries


def test_functions_and_exports_are_dumped(centred, monkeypatch, tmp_path):
    monkeypatch.setenv("FUSEWRIGHT_DUMP", str(tmp_path / "dump"))
    w = X.T.copy()
    fw.jit(lambda x: x @ w, freeze=True)(X)
    fw.export_description(centred(), tmp_path, target="cuda")
    assert len([*tmp_path.glob("dump/jit-*/5-assembly.txt")]) == 1
    assert len([*tmp_path.glob("dump/centre-*/6-ptx.txt")]) == 1


def test_when_off_a_cache_hit_compiles_nothing(centred, monkeypatch):
    fw.build(centred())
    monkeypatch.setattr(pipeline.Compilation, "__post_init__", None)
    assert isinstance(fw.build(centred()), Kernel)


@pytest.mark.parametrize(("target", "seeds"), [("cpu", range(24)), ("cuda-sim", range(40, 46))])
def test_right_code_passes_the_check(checking, target, seeds):
    for seed in seeds:
        case = random_case(seed, largest=2000, symbolic=seed % 3 == 0)
        case.check(compile_graph(case.graph, case.signature, Options(), target))


def test_seeded_noise_passes_the_check_at_each_call(checking):
    d = Writer()
    noise = d.op("StandardNormal", shape=[8], dtype="float32", seed=1, seed2=2)
    kernel = fw.build(d.finish(noise))
    assert not np.array_equal(kernel(), kernel())


def test_the_first_wrong_kernel_is_named(centred, subtraction_adds, monkeypatch):
    fw.build(centred())(X)
    monkeypatch.setenv("FUSEWRIGHT_CHECK", "1")
    with pytest.raises(MismatchError, match=r"kernel 1 of 'centre' \(.*Sub .* is the first"):
        fw.build(centred())(X)


def test_a_function_is_checked_before_a_fallback_too(checking, subtraction_adds):
    with pytest.raises(MismatchError, match=r"kernel 0 .*test_switches.py:\d+"):
        fw.jit(lambda x: np.sort(x * x - x))(X)


@pytest.mark.parametrize("freeze", [False, True])
def test_a_model_is_checked(checking, request, freeze):
    torch = pytest.importorskip("torch")
    linear, x = torch.nn.Linear(48, 8).requires_grad_(False), torch.from_numpy(X)
    compiling = {"backend": "fusewright", "options": {"freeze": freeze}, "dynamic": True}
    torch.testing.assert_close(torch.compile(linear, **compiling)(x), linear(x))
    request.getfixturevalue("subtraction_adds")
    with pytest.raises(MismatchError, match=r"aten\.sub"):
        torch.compile(lambda x: linear(x).exp() - x[:, :8], **compiling)(x)


def test_a_fault_outside_the_kernels_is_found(centred, checking, own_cache, monkeypatch):
    def wrong(graph: Graph):
        return replace(graph, outputs=(-graph.outputs[0],))

    monkeypatch.setattr(pipeline, "simplify", wrong)
    with pytest.raises(MismatchError, match="suspect the simplifier"):
        fw.build(centred())(X)


def test_an_onnx_session_is_dumped_and_checked(subtraction_adds, monkeypatch, tmp_path):
    pytest.importorskip("onnx")
    from tests.frontends.onnx.modelling import session_of

    text = "g (float[n, 48] x) => (float[n, 64] y) { a = MatMul(x, w) y = Sub(a, b) }"
    session_of(text, w=X.T, b=X[:, 0])
    monkeypatch.setenv("FUSEWRIGHT_DUMP", str(tmp_path / "dump"))
    session_of(text, w=X.T, b=X[:, 0])
    assert len([*tmp_path.glob("dump/model-*/5-assembly.txt")]) == 1
    monkeypatch.setenv("FUSEWRIGHT_CHECK", "1")
    session_of(text.replace("Sub", "Mul"), w=X.T, b=X[:, 0]).run(None, {"x": X})
    with pytest.raises(MismatchError, match="Sub 'y'"):
        session_of(text, w=X.T, b=X[:, 0]).run(None, {"x": X})
