"""The interface of a session, its files and its cache."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import fusewright as fw
import fusewright.onnx as ort
from fusewright.frontends.onnx import compiling
from fusewright.runtime import cache
from tests.frontends.onnx.modelling import model_of, normal, session_of

LAYERS = """g (float[batch, 600] x) => (float[batch, 600] y, float[batch, 600] hidden) {
    hidden = MatMul(x, v)
    y = MatMul(hidden, w)
}"""
V, W, X = normal(600, 600) / 25, normal(600, 600, seed=1) / 25, normal(3, 600)


def assert_right(session, v=V, w=W):
    np.testing.assert_allclose(session.run(["y"], {"x": X})[0], X @ v @ w, atol=1e-4)


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_CACHE_DIR", str(tmp_path / "cache"))

    def save(v=V, w=W, **options):
        (tmp_path / "data").unlink(missing_ok=True)
        onnx.save(model_of(LAYERS, v=v, w=w), tmp_path / "model.onnx", location="data", **options)
        return tmp_path / "model.onnx"

    return save


def test_it_describes_the_model_as_onnx_runtime_does():
    model = model_of(
        "g (float[n, 2, ?] x, float[2] w) => (float[n, 2, ?] y) { y = Neg(x) }", w=X[0, :2]
    )
    onnx.helper.set_model_props(model, {"voice": "low"})
    session = ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    (x,), (y,), meta = session.get_inputs(), session.get_outputs(), session.get_modelmeta()
    assert (x.name, x.type, x.shape, y.name) == ("x", "tensor(float)", ["n", 2, None], "y")
    assert (meta.graph_name, meta.custom_metadata_map) == ("g", {"voice": "low"})
    assert [port.name for port in session.get_overridable_initializers()] == ["w"]


def test_outputs_come_in_the_order_asked_for_and_share_no_memory():
    session = session_of(
        """g (float[2] x) => (float[2] a, float[2] b, float[2] c) {
            a = Identity(x)  b = Identity(w)  c = Identity(x)
        }""",
        w=np.float32([1, 2]),
    )
    x = np.float32([5, 6])
    for _ in range(2):
        b, a, c = session.run(["b", "a", "c"], {"x": x})
        assert [b.tolist(), a.tolist()] == [[1, 2], [5, 6]]
        b += 1
        assert not np.shares_memory(a, x) and not np.shares_memory(a, c)


def test_lists_views_and_overridden_initializers_can_be_fed():
    session = session_of(
        "g (float[n] x, float[2] w) => (float[2] y) { y = Add(x, w) }", w=np.float32([1, 2])
    )
    for x in ([1, 1], np.ones(4, np.float32)[::2], np.ones(2, ">f4"), np.ones(2, np.float32)):
        assert session.run(None, {"x": x})[0].tolist() == [2, 3]
        assert session.run(None, {"w": [5, 7], "x": x})[0].tolist() == [6, 8]


def test_options(saved, monkeypatch):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.enable_mem_pattern = 1, False
    options.add_free_dimension_override_by_name("batch", 3)
    with pytest.warns(UserWarning, match="runs on the CPU"):
        session = ort.InferenceSession(saved(), options, [("CUDAExecutionProvider", {})])
    assert_right(session)
    monkeypatch.setattr(session._latest, "run", lambda *_: [fw.get_num_threads()])
    assert session.run(None, {"x": X}) == [1]


def test_a_restart_imports_neither_onnx_nor_the_planner(saved):
    path = saved(save_as_external_data=True)
    assert_right(ort.InferenceSession(path))
    script = f"""if True:
        import sys, numpy, fusewright.onnx
        session = fusewright.onnx.InferenceSession({str(path)!r})
        print(session.run(None, {{"x": numpy.ones((1, 600), "f4")}})[0].sum())
        assert not {{"onnx", "fusewright.frontends.onnx.compiling"}} & set(sys.modules)
    """
    printed = subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.PIPE)
    assert float(printed.stdout) == pytest.approx((V @ W).sum(), rel=1e-3)


@pytest.mark.parametrize("is_external", [False, True])
def test_new_weights_under_the_old_name_and_time_are_seen(saved, is_external):
    path = saved(save_as_external_data=is_external)
    old, times = ort.InferenceSession(path), path.stat()
    saved(W, V, save_as_external_data=is_external)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert_right(ort.InferenceSession(path), W, V)
    assert_right(old)


@pytest.mark.parametrize("is_external", [False, True])
def test_a_live_session_outlasts_writes_into_its_files(saved, is_external):
    path = saved(save_as_external_data=is_external)
    session = ort.InferenceSession(path)
    for file in filter(Path.is_file, path.parent.iterdir()):
        os.truncate(file, 10)
    assert_right(session)


def test_packed_weights_that_are_cut_short_or_cannot_be_kept_are_made_again(saved, monkeypatch):
    path = saved()
    monkeypatch.setattr(compiling, "_LEAST_BATCH_BYTES", 1 << 20)
    assert_right(ort.InferenceSession(path))
    (file,) = (cache.folder() / "weights").iterdir()
    assert file.stat().st_size < 1.1 * (V.nbytes + W.nbytes)
    os.truncate(file, 5000)
    assert_right(ort.InferenceSession(path))
    monkeypatch.setenv("FUSEWRIGHT_CACHE_DIR", str(path))
    assert_right(ort.InferenceSession(path))


def test_a_tensor_that_spells_out_its_default_location():
    model = model_of(LAYERS, v=V, w=W)
    model.graph.initializer[0].data_location = onnx.TensorProto.DEFAULT
    assert_right(ort.InferenceSession(model.SerializeToString()))


def test_threads_share_a_session_while_it_compiles():
    session = session_of("g (float[n] a, float[m] b) => (float[?] y) { y = Sub(a, b) }")

    def run(k):
        a, b = normal(k % 4 + 1), normal((1, k % 4 + 1)[k % 3 > 0], seed=k)
        return np.array_equal(session.run(None, {"a": b, "b": a})[0], b - a)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(run, range(48)))


def test_random_numbers_change_with_each_run_and_a_seed_repeats_them():
    text = """g (float[n] x) => (float[n] a, float[n] b) {
        a = RandomNormalLike<seed = 1.0>(x)
        b = RandomUniformLike<low = 2.0, high = 4.0>(x)
    }"""
    session, feeds = session_of(text), {"x": normal(20_000)}
    (a, b), (later, _) = session.run(None, feeds), session.run(None, feeds)
    assert abs(a.mean()) < 0.03 and abs(a.std() - 1) < 0.03 and not np.array_equal(a, later)
    assert 2 <= b.min() < 2.01 and 3.99 < b.max() <= 4
    again, other = session_of(text).run(None, feeds)
    assert np.array_equal(a, again) and not np.array_equal(b, other)
