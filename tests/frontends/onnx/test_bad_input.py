"""Damaged files, wrong feeds and operators that we lack get a short error."""

import random

import numpy as np
import pytest

from fusewright import FusewrightError
from fusewright.frontends.onnx.files import ModelFiles
from fusewright.frontends.onnx.reader import Model
from fusewright.frontends.onnx.stages import translate
from fusewright.graph.control import Loop
from fusewright.graph.index import estimate
from fusewright.onnx import InferenceSession
from fusewright.reference.interpreter import interpret
from tests.frontends.onnx.damaging import FUZZED, damaged
from tests.frontends.onnx.modelling import model_of, normal, session_of
from tests.support.systems import on_linux

LOOKUP = """g (int64[n] ids, float[n, 2] x) => (float[n, 2] y) {
    rows = Gather(table, ids)
    y = Add(rows, x)
}"""
IDS, X = np.int64([0, 1, -1]), normal(3, 2)


def test_all_unknown_operators_are_named_with_their_nodes():
    text = """g (float[2] x, bool c) => (float[2] y) {
        a = local.Foo(x)
        b = local.Foo(a)
        y = If(c) <then_branch = t () => (float[2] r) { r = RegexFullMatch(b) },
                   else_branch = e () => (float[2] s) { s = Neg(b) }>
    }"""
    with pytest.raises(
        FusewrightError, match=r"local.Foo \(at 'a', 'b'\); RegexFullMatch \(at 'r'\)"
    ):
        session_of(text, opset=20)


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"ids": IDS}, "missing from the feed: 'x'"),
        ({"ids": IDS, "x": X, "z": X}, "no input 'z'"),
        ({"ids": IDS.astype("i4"), "x": X}, "'ids' must be an array of int64, not int32"),
        ({"ids": IDS, "x": X.T}, r"must have the shape \['n', 2\], not \[2, 3\]"),
        ({"ids": IDS, "x": None}, "not NoneType"),
        ({"ids": [0.5, 1, 1], "x": X}, "'ids' must be an array of int64"),
        ({"ids": IDS[:2], "x": X}, r"Add 'y': the shapes \[2, 2\] and \[3, 2\] do not broadcast"),
        ({"ids": IDS + 599, "x": X}, "Gather 'rows': an index is out of range"),
        ([IDS, X], "must be a dict"),
    ],
)
def test_a_wrong_feed(feeds, message):
    session = session_of(LOOKUP, table=normal(600, 2))
    with pytest.raises(FusewrightError, match=message):
        session.run(None, feeds)
    assert session.run(None, {"ids": IDS, "x": X})[0].shape == (3, 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(float[2] x) => (float[2] y) { y = Neg(z) }", "nothing gives 'z'"),
        ("(float[2] x) => (float[2] y) { z = Neg(y)  y = Neg(z) }", "cycle"),
        ("(float[2] x) => (int64[2] y) { y = Neg(x) }", "is float32, not int64"),
        ('(float[2] x) => (float[2] y) { y = Softmax<axis = "a">(x) }', "attribute 'axis'"),
        ("(float[2] x) => (float[2] y) { y = Add(x) }", "Add 'y': its inputs or attributes"),
        ("(string[2] x) => (string[2] y) { y = Identity(x) }", "'x': tensors of the type string"),
        (
            "() => (float[?, ?] y) <int64[2] s = {4000000, 4000000}> { y = ConstantOfShape(s) }",
            "too many",
        ),
        (
            """(float[2] x) => (float[2] y) { y = local.F(x) }
            <domain: "local", opset_import: ["local" : 1]> F (x) => (y) { y = local.F(x) }""",
            "nested more than",
        ),
        (
            """(float x) => (float y) { y = Loop("", "", x) <body = b (int64 k, bool p, float u)
            => (bool q, float v) { q = Identity(p)  v = Neg(u) }> }""",
            "never end",
        ),
    ],
)
def test_a_graph_that_makes_no_sense(text, message):
    with pytest.raises(FusewrightError, match=message) as raised:
        session_of(f"g {text}")
    assert len(str(raised.value)) < 500


def test_a_result_too_large_for_memory():
    session = session_of("g (int64[1] n) => (float[?] y) { y = ConstantOfShape(n) }")
    with pytest.raises(FusewrightError, match="memory"):
        session.run(None, {"n": np.int64([1 << 40])})


def test_files_that_are_missing_empty_or_cut_short(tmp_path):
    whole = model_of(LOOKUP, table=normal(600, 2)).SerializeToString()
    for source in (tmp_path / "none.onnx", tmp_path, b"", b"<html>", whole[:3000], whole[:-1], 7):
        with pytest.raises(FusewrightError):
            InferenceSession(source)


def external_model(folder, location):
    model, table = model_of(LOOKUP), normal(600, 2)
    tensor = model.graph.initializer.add(
        name="table", data_type=1, dims=table.shape, data_location=1
    )
    tensor.external_data.add(key="location", value=location)
    folder.mkdir(exist_ok=True)
    (folder.parent / "outside").write_bytes(table.tobytes())
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def test_external_data_outside_the_folder_or_too_short(tmp_path):
    for location in ("../outside", str(tmp_path / "outside")):
        with pytest.raises(FusewrightError, match="outside the model's folder"):
            InferenceSession(external_model(tmp_path / "inner", location))
    path = external_model(tmp_path / "inner", "short")
    path.with_name("short").write_bytes(bytes(100))
    with pytest.raises(FusewrightError, match="does not fit its shape"):
        InferenceSession(path)
    with pytest.raises(FusewrightError, match="needs the model's path"):
        InferenceSession(path.read_bytes())


@on_linux
def test_a_link_may_lead_only_to_the_folder_where_the_model_really_lies(tmp_path):
    path = external_model(tmp_path / "inner", "link")
    path.with_name("link").symlink_to(tmp_path / "outside")
    with pytest.raises(FusewrightError, match="outside the model's folder"):
        InferenceSession(path)
    path.symlink_to(path.rename(tmp_path / "blob"))  # as in a model hub's cache
    assert InferenceSession(path).run(None, {"ids": IDS, "x": X})[0].shape == (3, 2)


def translates(content):
    """The interpreter asserts that every view stays inside its tensor."""
    feeds = {"x": normal(2, 2, 5, 4), "ids": IDS[:2]}
    try:
        model = Model(ModelFiles(content))
        interface = model.interface()
        piece = translate(model, interface, {}, feeds := interface.checked(feeds)).pieces[0]
    except FusewrightError as error:
        assert len(str(error)) < 1000
        return False
    nodes = piece.graph.nodes()
    is_long = any(isinstance(x, Loop) and estimate(x.counter.most or 99) > 9 for x in nodes)
    if not is_long and all(estimate(x.size) < 100_000 for x in nodes):
        interpret(piece.graph, [*feeds.values(), *map(model.files.read, piece.weights)])
    return True


@pytest.mark.parametrize("seed", range(3))
def test_a_damaged_model_is_refused_or_translates_soundly(seed):
    model, rng = model_of(FUZZED, w=normal(4, 1, 3, 2), table=normal(3, 400)), random.Random(seed)
    assert translates(model.SerializeToString())
    assert 0 < sum(translates(damaged(model, rng)) for _ in range(100)) < 100


@pytest.mark.parametrize("providers", ["CPUExecutionProvider", [1], [()]])
def test_providers_that_are_no_list_of_names(providers):
    with pytest.raises(FusewrightError, match="list of names"):
        InferenceSession(b"", providers=providers)
