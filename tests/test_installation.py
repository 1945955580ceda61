"""Each way in, once, on work that threads share. CI runs this from a wheel on each system."""

import subprocess
import sys

import numpy as np
import pytest

import fusewright as fw
from fusewright.runtime.system import host_processor
from tests.support import ROOT

EXAMPLE = ROOT / "examples" / "softmax.json"
RNG = np.random.default_rng(0)
A, B = (
    RNG.normal(size=(300, 700)).astype(np.float32),
    RNG.normal(size=(700, 500)).astype(np.float32),
)


def layer(a, b):
    return np.tanh(a @ b / 30).sum(1)


def assert_is_layer(result):
    np.testing.assert_allclose(result, layer(A.astype(float), B), atol=1e-3)


@pytest.fixture(autouse=True)
def three_threads():
    with fw.num_threads(3):
        yield


def command(*arguments):
    words = [sys.executable, "-m", "fusewright", *map(str, arguments)]
    done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_function():
    assert_is_layer(fw.jit(layer, strict=True)(A, B))


def test_a_description_on_this_and_a_plainer_processor():
    description = fw.describe(layer, A, B)
    for processor in ("host", "neon" if "neon" in host_processor().features else "sse"):
        assert_is_layer(*fw.build(description, {"processor": processor})(A, B))


def test_an_onnx_model(tmp_path):
    onnx = pytest.importorskip("onnx")
    from fusewright.onnx import InferenceSession

    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        layer (float[N, 700] a, float[700, 500] b) => (float[N] y)
        <float scale = {30}, int64[1] axes = {1}>
        {
            product = MatMul(a, b)
            scaled = Div(product, scale)
            terms = Tanh(scaled)
            y = ReduceSum<keepdims = 0>(terms, axes)
        }
    """)
    onnx.save(model, path := tmp_path / "modèle.onnx")
    assert_is_layer(*InferenceSession(path).run(None, {"a": A, "b": B}))


def test_a_pytorch_function():
    torch = pytest.importorskip("torch")
    options = {"backend": "fusewright", "options": {"strict": True}}
    compiled = torch.compile(lambda a, b: torch.tanh(a @ b / 30).sum(1), **options)
    assert_is_layer(compiled(torch.from_numpy(A), torch.from_numpy(B)).numpy())


def test_the_command_checks_tunes_and_exports(tmp_path):
    folder = tmp_path / "a folder, naïvely named 目录"
    assert command("check", EXAMPLE).rstrip().endswith("ok")
    assert "candidates" in command("tune", EXAMPLE, "--seconds", 0.2, "--repository", folder)
    assert "already tuned" in command("tune", EXAMPLE, "--repository", folder)
    command("build", EXAMPLE, "-o", folder)
    (library,) = folder.glob("*.so")
    content = library.read_bytes()  # for Linux, whichever system made it
    assert content.startswith(b"\x7fELF") and b"pthread_create" in content
