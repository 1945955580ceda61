import copy
import ctypes
import json
import random
import shutil
import subprocess
import sys

import numpy as np
import pytest

import fusewright as fw
from fusewright import ops
from fusewright.api import descriptions as api
from fusewright.frontends.description.table import OPERATORS
from tests.support.describing import Writer, tensor

F32, F16 = ["float32", "DefaultFormat"], ["float16", "DefaultFormat"]
X = np.linspace(-2, 2, 12, dtype=np.float32).reshape(3, 4)


@pytest.fixture(autouse=True)
def only_built_ins_remain():
    before = set(OPERATORS)
    yield
    for name in OPERATORS.keys() - before:
        del OPERATORS[name]


def record(name="Scale", inputs=("x",), outputs=("y",), kind="AKG", **more):
    def arguments(names):
        return [x if isinstance(x, dict) else {"index": k, "name": x} for k, x in enumerate(names)]

    sides = {"inputs": arguments(inputs), "outputs": arguments(outputs)}
    return {"op_name": name, "imply_type": kind, "fusion_type": "OPAQUE"} | sides | more


FACTOR = {"name": "factor", "param_type": "optional", "type": "float", "default_value": "2.5"}
SCALE = record(attr=[FACTOR], dtype_format=[[F32, F32], [F16, F16]])


def scale(x, factor):
    return x * factor


def using(name, dtype="float32", format="DefaultFormat", **attributes):
    d = Writer()
    x = d.input(["rows", 4], dtype, format)
    return d.finish(d.op("Neg", d.op(name, d.op("Abs", x), **attributes)))


def test_a_python_operator_fuses_and_takes_attributes(build):
    fw.register_op(json.dumps(SCALE), scale)
    np.testing.assert_array_equal(build(using("Scale"))(X)[0], -abs(X) * 2.5)
    np.testing.assert_array_equal(build(using("Scale", factor=3))(X)[0], -abs(X) * 3)
    assert "kernel 1" not in fw.explain(using("Scale"))


def test_the_vocabulary(build):
    def attend(x):
        scores = ops.matmul(x, ops.transpose(x, [1, 0])) / ops.constant(x.shape[0], x.dtype)
        places = ops.arange(x.shape[0])
        masked = ops.where(ops.expand_dims(places, 1) >= places, scores, -np.inf)
        weights = ops.exp(masked - ops.max(masked, -1, keepdims=True))
        mixed = ops.matmul(weights / ops.sum(weights, -1, keepdims=True), x)
        return ops.cumsum(mixed, 1) + ops.mean(x) + ops.cast(ops.argmax(x, 1, True), "float32")

    fw.register_op(record("Attend"), attend)
    x = abs(X)
    weights = np.tril(np.exp(x @ x.T / 3))
    expected = (weights / weights.sum(-1, keepdims=True) @ x).cumsum(1) + x.mean()
    expected += x.argmax(1, keepdims=True)
    np.testing.assert_allclose(build(using("Attend"))(X)[0], -expected, 1e-5)


def test_groups_optional_inputs_and_an_output_that_aliases_an_input(build):
    def accumulate(total, terms, bias):
        return total + sum(terms) + (0 if bias is None else bias), -total

    inputs = ["total", {"name": "terms", "paramType": "dynamic"}]
    inputs.append({"name": "bias", "paramType": "optional"})
    fw.register_op(record("Accumulate", inputs, ["total", "old"]), accumulate)
    d = Writer()
    total, a = d.input([3, 4]), d.input([3, 4])
    results = [d.op("Accumulate", total), tensor("old", [3, 4], "float32")]
    d.steps[-1] |= {"input_desc": [[total], [a, a, a]], "output_desc": results}
    array = X.copy()
    same, old = build(d.finish(*results))(array, np.ones_like(X))
    assert same is array
    np.testing.assert_array_equal([array, old], [X + 3, -X])


def test_records_are_found_by_kind_and_target():
    fw.register_op(record(kind="AutoDiff", processor="CUDA"), lambda x: x * 2)
    fw.register_op(record(kind="AKG", processor="CPU"), lambda x: x * 3)
    fw.register_op(record(kind="AiCPU", attr=[{"name": "k", "type": "int"}]), lambda x, k: x)
    typed = {"dtype": ["float16", "float"], "format": ["ND", "NC1HWC0"], "shape": "all"}
    tbe = record(inputs=[{"name": "x"} | typed], outputs=[{"name": "y"} | typed], kind="TBE")
    fw.register_op(tbe | {"async_flag": False, "kernel_name": "scale"}, lambda x: x)
    assert fw.find_op("Scale", "TBE").combinations[1] == (("float32", "NC1HWC0"),) * 2
    assert fw.find_op("Scale", "AiCPU").attributes[0].name == "k"
    assert fw.find_op("Scale", "AutoDiff", target="GPU").target == "cuda"
    assert fw.find_op("Scale", "TBE", target="cpu") is fw.find_op("Missing") is None
    assert [x.param_type for x in fw.find_op("MatMul", target="cuda").inputs][1:] == [
        "required",
        "optional",
    ]
    for target, factor in (("cpu", 3), ("cuda-sim", 2)):
        (found,) = fw.build(using("Scale"), target=target)(X)
        np.testing.assert_array_equal(found, -abs(X) * factor)


def test_clashes():
    fw.register_op(SCALE, scale)
    fw.register_op(SCALE, scale)
    with pytest.raises(fw.FusewrightError, match="Scale of kind AKG is registered already"):
        fw.register_op(SCALE | {"imply_type": "AutoDiff"}, lambda x, factor: x)
    with pytest.raises(fw.FusewrightError, match="Abs is a built-in operator"):
        fw.register_op(record("Abs"), abs, replace=True)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"op_name": "two words"}, r"at `\$.op_name`"),
        ({"imply_type": "TVM"}, "the kind 'TVM' is none of"),
        ({"processor": "TPU"}, "the target 'TPU' is none of"),
        ({"outputs": [], "dtype_format": []}, "no output"),
        ({"inputs": [{"index": 0}]}, "missing required field `name`"),
        ({"dtype_format": [[F32]]}, "row 0 of dtype_format has 1 entries"),
        ({"dtype_format": [[F32, ["real", ""]]]}, "'real' is not a data type"),
        ({"attr": [FACTOR | {"default_value": "many"}]}, "'factor' cannot be 'many'"),
        ({"attr": [FACTOR | {"type": "tensor"}]}, "unknown type 'tensor'"),
        ({"attr": [FACTOR, FACTOR]}, "two attributes have one name"),
        ({"attr": []}, "scale cannot take the inputs and attributes"),
    ],
)
def test_malformed_records(changes, message):
    with pytest.raises(fw.FusewrightError, match=message):
        fw.register_op(SCALE | changes, scale)
    assert fw.find_op("Scale") is None


def test_mutated_records_are_registered_or_refused():
    odd = [None, "", "x", "[[", "listInt", "dynamic", -1, 1e400, 10**30, [], [[]], {}, [F32], True]
    refused = 0
    for seed in range(2000):
        rng, mutant = random.Random(seed), copy.deepcopy(SCALE)
        holder, key = mutant, rng.choice(list(mutant))
        while isinstance(holder[key], dict | list) and rng.random() < 0.8:
            holder = holder[key]
            key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        holder[key] = rng.choice(odd)
        try:
            fw.register_op(mutant, scale, replace=True)
            api.read_description(using("Scale"))
        except fw.FusewrightError:
            refused += 1
    assert 0 < refused < 2000


def test_calls_are_checked():
    fw.register_op(SCALE, scale)
    mode = {"name": "mode", "param_type": "required", "type": "str", "value": "up,down"}
    fw.register_op(record("Broken", attr=[mode]), lambda x, mode: {"up": 1}[mode])
    faults = {
        r"types \(int32, int32\), but for \(float32, float32\)": using("Scale", "int32"),
        "'factor' cannot be 'big'": using("Scale", factor="big"),
        "'mode' is missing": using("Broken"),
        "'mode' must be one of": using("Broken", mode="left"),
        "must return tensors": using("Broken", mode="up"),
        "raised KeyError": using("Broken", mode="down"),
    }
    for message, description in faults.items():
        with pytest.raises(fw.FusewrightError, match=message):
            fw.build(description)


def test_the_cache_follows_the_implementation(monkeypatch):
    factors = [2]
    fw.register_op(record(), lambda x: x * factors[0])
    for factors[0] in (2, 3):
        np.testing.assert_array_equal(fw.build(using("Scale"))(X)[0], -abs(X) * factors[0])
    del OPERATORS["Scale"]
    with pytest.raises(fw.FusewrightError, match="unknown operator"):
        fw.build(using("Scale"))
    fw.register_op(SCALE, scale)
    fw.build(using("Square"))
    monkeypatch.delattr(api, "read_description")
    np.testing.assert_array_equal(fw.build(using("Square"))(X)[0], -X * X)


def test_the_command_loads_operators_and_no_other_process_leaves_a_stale_kernel(tmp_path):
    fw.register_op(SCALE, scale)
    (path := tmp_path / "kernel.json").write_text(json.dumps(using("Scale")))
    fw.build(path)
    (script := tmp_path / "mine.py").write_text(
        f"import fusewright\nfusewright.register_op({SCALE}, lambda x, factor: x + factor)"
    )
    command = [sys.executable, "-m", "fusewright", "--ops", script]
    assert b"ok" in subprocess.check_output([*command, "check", path])
    assert b"Scale(x)" in subprocess.check_output([*command, "ops"])


C_SOURCE = """
#include <stdint.h>
#include <string.h>
/* total += x * factor; shifted = x + the sum of the offsets */
int update(int n, void **params, int *ranks, int64_t **shapes, const char **dtypes,
           void *stream, void **extra) {
    if (n != 4 || ranks[3] != 2 || strcmp(dtypes[1], "float32") || params[0] != params[2]) return 1;
    if (extra[2] || *(double *)extra[0] < 0) return 2;
    float *total = params[0], *x = params[1], *shifted = params[3];
    int64_t *offsets = extra[1];
    for (int64_t i = 0; i < shapes[1][0] * shapes[1][1]; i++) {
        total[i] += x[i] * (float)*(double *)extra[0];
        shifted[i] = x[i];
        for (int k = 1; k <= offsets[0]; k++) shifted[i] += offsets[k];
    }
    return 0;
}
"""
OFFSETS = {"name": "offsets", "type": "listInt", "paramType": "optional", "defaultValue": "[1, 2]"}
LABEL = {"name": "label", "type": "str", "paramType": "optional"}
UPDATE = record("Update", ["total", "x"], ["total", "shifted"], attr=[FACTOR, OFFSETS, LABEL])


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    path = tmp_path_factory.mktemp("c") / 'odd "name".so'
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-o", path, "-"]
    subprocess.run(command, input=C_SOURCE, text=True, check=True)
    return path


def updating(rows="rows", **attributes):
    d = Writer("updating")
    total, x = d.input([rows, 4]), d.input([rows, 4])
    same, shifted = d.op("Update", total, d.op("Neg", x), **attributes), x | {"tensor_name": "s"}
    d.steps[-1]["output_desc"].append(shifted)
    return d.finish(same, d.op("Square", shifted))


def register_update(library):
    functions = [fw.External(library, "update", target) for target in ("cpu", "cuda")]
    fw.register_op(UPDATE, *functions)


def test_an_external_function(build, library):
    register_update(library)
    total, x = np.ones((3, 4), np.float32), np.round(X)
    same, squares = build(updating(factor=2))(total, x)
    assert same is total
    np.testing.assert_array_equal([total, squares], [1 - 2 * x, (3 - x) ** 2])


@pytest.mark.parametrize("target", ["cpu", "cuda-sim"])
def test_an_external_function_that_fails(library, target):
    register_update(library)
    with pytest.raises(fw.FusewrightError, match="'update' of Update failed"):
        fw.build(updating(factor=-1), target=target)(X.copy(), X)


def test_each_target_has_its_own_implementation(library):
    with pytest.raises(fw.FusewrightError, match="cannot load the function 'missing'"):
        fw.External(library, "missing")
    fw.register_op(UPDATE, fw.External(library, "update"))
    with pytest.raises(fw.FusewrightError, match="no implementation for cuda"):
        fw.build(updating(), target="cuda-sim")
    both = fw.External(library, "update"), lambda total, x, **_: (total, x * 0)
    fw.register_op(UPDATE, *both, replace=True)
    assert fw.build(updating())(X.copy(), X)[1].any()
    assert not fw.build(updating(), target="cuda-sim")(X.copy(), X)[1].any()


def test_an_exported_kernel_finds_its_external_function(library, tmp_path):
    register_update(library)
    fw.export_description(updating(3), tmp_path, {"processor": "host"})
    name = json.loads((tmp_path / "updating.json").read_text())["callName"]
    arrays = [np.zeros_like(X), X, np.zeros_like(X)]
    addresses = np.array([array.ctypes.data for array in arrays], np.uintp)
    assert ctypes.CDLL(tmp_path / "updating.so")[name](addresses.ctypes, None, None) == 0
    np.testing.assert_array_equal(arrays[0], X * -2.5)
