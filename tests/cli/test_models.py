"""Each command on an ONNX model."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

import fusewright as fw
from tests.support import ROOT
from tests.targets.cpu.export.calling import HOST, called_from_c, toolchain

onnx = pytest.importorskip("onnx")
WEIGHT = np.random.default_rng(0).standard_normal((96, 96), np.float32) / 10


def save(body, signature="(float[rows, 96] x) => (float[rows, 96] y)", name="model.onnx"):
    header = '<ir_version: 9, opset_import: ["" : 17]>'
    model = onnx.parser.parse_model(f"{header} graph {signature} {{ {body} }}")
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHT, "w"))
    onnx.save(model, name)
    return name


LAYER = "h = MatMul(x, w) y = Tanh(h)"
REPEATED = """
    n = Constant<value = int64 {3}>() yes = Constant<value = bool {1}>()
    y = Loop(n, yes, x) <body = round (int64 k, bool c, float[rows, 96] a) => (bool d, float[rows, 96] b) {
        d = Identity(c) h = MatMul(a, w) b = Tanh(h)
    }>
"""  # noqa: E501
# The model's sizes come from its data, so it runs as two native calls.
SELECTION = (
    "h = MatMul(x, w) r = Relu(h) y = NonZero(r)",
    "(float[rows, 96] x) => (int64[2, found] y)",
)


def test_run_check_bench_and_explain(fusewright):
    path, x = save(LAYER), np.ones((5, 96), np.float32)
    np.savez("x.npz", x=x)
    assert fusewright("run", path, "-i", "x.npz", "-o", "y.npz")[0] == 0
    np.testing.assert_allclose(np.load("y.npz")["y"], np.tanh(x @ WEIGHT), atol=1e-5)
    assert "y float32[3, 96]" in fusewright("run", ".", "--size", "rows=3")[1]
    assert "ok: differs from ONNX's reference evaluator by" in fusewright("check", path)[1]
    assert " a call " in fusewright("bench", path, "--seconds", 0)[1]
    assert "times the floor" in fusewright("explain", path, "--measure")[1]
    assert {x.origin.split()[0] for x in fw.explain(path).kernels[0].sources} == {"MatMul", "Tanh"}


def test_check_reports_a_wrong_model(fusewright, monkeypatch):
    from fusewright.api import models

    monkeypatch.setattr(models, "_evaluate", lambda _, __, x: [np.tanh(x[0] @ WEIGHT) * 1.001])
    status, _, errors = fusewright("check", save(LAYER))
    assert status == 1 and "by 1.0e-03, where 0.0002 is allowed" in errors


def test_the_interpreter_stands_in_for_the_evaluator(fusewright):
    model = onnx.load(save("h = MatMul(x, w) y = com.microsoft.Gelu(h)"))
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    onnx.save(model, "model.onnx")
    assert "ok: differs from our interpreter" in fusewright("check", "model.onnx")[1]


@pytest.mark.parametrize(("body", "rounds"), [(LAYER, 1), (REPEATED, 3)], ids=["flat", "loop"])
def test_build(fusewright, tmp_path, body, rounds):
    assert fusewright("build", save(body), "-o", "out")[0] == 0
    files = {path.suffix: path.read_bytes() for path in Path("out").iterdir()}
    assert json.loads(files[".json"])["sizes"][0]["label"] == "rows"
    x = expected = np.random.default_rng(1).random((11, 96), np.float32)
    called_from_c(files, tmp_path)(x, out=[y := np.zeros_like(x)])
    for _ in range(rounds):
        expected = np.tanh(expected @ WEIGHT)
    np.testing.assert_allclose(y, expected, atol=1e-5)


def test_a_dimension_can_be_fixed(fusewright):
    assert fusewright("build", save(LAYER), "--size", "rows=4")[0] == 0
    assert json.loads(Path("model.json").read_text())["inputs"][0]["shape"] == [4, 96]
    assert "'rows'" in fusewright("build", "model.onnx", "--size", "batch=4")[2]


def test_names_stay_text_in_the_header(fusewright):
    model, name = onnx.load(save(LAYER)), "*/ #error\n\\ ??/"
    model.graph.input[0].name = model.graph.node[0].input[0] = name
    for port in (*model.graph.input, *model.graph.output):
        port.type.tensor_type.shape.dim[0].dim_param = name
    onnx.save(model, "my model (1).onnx")
    assert fusewright("build", "my model (1).onnx")[0] == 0
    subprocess.run([*toolchain(HOST)[0], "-fsyntax-only", "my model (1).h"], check=True)


def test_a_model_of_several_calls_runs_but_is_not_exported(fusewright):
    path = save(*SELECTION)
    assert "y int64[2, " in fusewright("run", path)[1]
    assert fusewright("check", path, "--size", 3)[0] == 0
    assert len(fw.explain(path).graphs[0].regions) == 2
    status, _, errors = fusewright("build", path)
    assert status == 1 and "NonZero" in errors


@pytest.mark.parametrize("command", ["run", "check", "bench", "explain", "build", "tune"])
def test_a_damaged_or_missing_file(fusewright, command):
    Path("cut.onnx").write_bytes(Path(save(LAYER)).read_bytes()[:999])
    for path in ("cut.onnx", "missing.onnx"):
        status, _, errors = fusewright(command, path)
        assert (status, errors.count("\n")) == (1, 1) and path in errors


@pytest.mark.slow
def test_a_c_program_embeds_a_sentence_as_onnx_runtime_does(fusewright):
    runtime, hub, tokenizers = map(
        pytest.importorskip, ("onnxruntime", "huggingface_hub", "tokenizers")
    )
    try:
        model, vocabulary = (
            hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", name)
            for name in ("onnx/model.onnx", "vocab.txt")
        )
    except OSError as error:
        pytest.skip(f"cannot download MiniLM: {error}")
    assert fusewright("build", model, "-o", "deploy")[0] == 0
    source, library = ROOT / "examples/minilm/embed.c", Path("deploy/model.so").resolve()
    flags = ["-Wall", "-Werror", "-I", "deploy", "-lm", "-o", "embed"]
    subprocess.run([*toolchain(HOST)[0], source, library, *flags], check=True)
    session = runtime.InferenceSession(model)
    tokenizer = tokenizers.BertWordPieceTokenizer(vocabulary)
    for sentence in ("Hi", "Fusewright's kernels aren't interpreted (ever): 2x as fast! " * 9):
        ids = np.array([tokenizer.encode(sentence).ids])
        feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        mean = session.run(None, feeds)[0][0].mean(0)
        printed = subprocess.check_output(["./embed", vocabulary, sentence], env={}, text=True)
        found = np.array(printed.split(), float)
        np.testing.assert_allclose(found, mean / np.linalg.norm(mean), atol=1e-5)
