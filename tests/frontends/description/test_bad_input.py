import copy
import json
import random

import pytest

from fusewright.errors import FusewrightError
from fusewright.frontends.description import limits, read_description
from fusewright.frontends.description.table import OPERATORS
from fusewright.reference.interpreter import interpret
from fusewright.verify import description_inputs
from tests.support import ROOT
from tests.support.describing import Writer

EXAMPLES = sorted((ROOT / "examples").glob("*.json"))


def one(name, shapes=([2, 3],), operands=(), **declared):
    d = Writer()
    return d.finish(d.op(name, *map(d.input, shapes), *operands, **declared))


def halved_again_and_again():
    d = Writer()
    x = d.input([-1])
    for _ in range(200):
        x = d.op("StridedSlice", x, [1], [-1], [2])
    return d.finish(x)


def undefined():
    d = Writer()
    return d.finish(d.op("Neg", d.input([2]) | {"tensor_name": "ghost"}))


@pytest.mark.parametrize(
    ("description", "message"),
    [
        (one("Tanhh"), r"operator 0 .*'output_0'.*unknown operator 'Tanhh'; did you mean Tanh\?"),
        (one("Neg", dtype="float8"), r"Neg.*'output_0' has the unknown type 'float8'"),
        (undefined(), r"Neg.*'ghost' is not defined"),
        (one("Neg", shape=[3, 2]), r"Neg.*'output_0' is declared as \[3, 2\].* is \[2, 3\]"),
        (one("Add", [[2, 3], [2]]), r"Add.*does not broadcast"),
        (one("Add"), r"Add.*takes the operands \(x y\), but has 1"),
        (one("Reshape", shape=[7]), r"Reshape.*cannot be reshaped"),
        (one("Transpose"), r"Transpose.*perm is missing"),
        (one("Transpose", perm="x"), r"Transpose.*perm cannot be 'x'"),
        (one("Transpose", [[2, 2], [2]]), r"perm must be a constant, but is tensor 'input_1'"),
        (one("ReduceSum", axis=2), r"ReduceSum.*axis 2 is out of range"),
        (one("Neg", dtype="complex64"), r"Neg.*complex tensor 'output_0'"),
        (one("Neg", [[-2]]), "unknown rank"),
        (one("Neg", [[2**21, 2**21]]), "more than .* elements"),
        (one("Neg", [[0, 2**62, 2**62]]), "more than .* elements"),
        (one("Neg", [[1] * (limits.RANK + 1)]), r"length <= 16 .*shape"),
        (one("Neg", [[-1] * 9]), "more than 8 unknown dimensions"),
        (one("PadAkg", [[-1] * 8], head=[1] * 8, tail=[0] * 8), "formula of a size is too large"),
        (halved_again_and_again(), "formula of a size is too large"),
        (one("PadAkg", head=[0, 0], tail=[0, 0], pad_val=10**400), "pad_val is float32"),
        (one("Neg") | {"version": 3}, "version"),
        ({"op_desc": []}, "no output"),
        ({"kernelName": "k"}, "not a kernel description: it has neither op_desc"),
        ([], "not a kernel description"),
    ],
)
def test_errors_name_their_place(tmp_path, description, message):
    path = tmp_path / "bad.info"
    path.write_text(json.dumps(description))
    with pytest.raises(FusewrightError, match=rf"bad\.info: .*{message}"):
        read_description(path)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: '{"op": ', "not valid JSON.*line 1"),
        (lambda: b"\xff\xfe\xfd", "not valid JSON"),
        (lambda: b'{"x": ' + b"[" * 200_000, "nested too deeply"),
        (lambda: b" " * (limits.FILE_BYTES + 1), "larger than"),
        (lambda: {"op_desc": [{}] * (limits.OPERATORS + 1)}, r"length <= 20000 .*op_desc"),
        (lambda: {"op": object()}, "cannot be written as JSON"),
        (lambda: "no/such.info", "no/such.info: No such file"),
        (lambda: "nul\0", "null"),
        (lambda: 3, "not int"),
    ],
)
def test_unreadable_sources(make, message):
    with pytest.raises(FusewrightError, match=message):
        read_description(make())


@pytest.mark.parametrize("spelling", ["Infinity", "1e999"])
def test_an_infinite_literal(spelling):
    text = json.dumps(one("Add", operands=[0.25])).replace("0.25", spelling)
    assert read_description(text).document.steps[0].inputs[1].value == float("inf")


ODD = [None, True, 0, 1, -1, 2, 3, -3, 2**63 - 1, 10**400, 0.5, float("nan")]
ODD += ["", "s0", "\ud800", {}]
ODD += [[], [0], [1], [-1], [1, 0], [1, 1], [2, 2], [0, 1, 0, 1], [[1, 2]], [2**62, 2**62]]
WORDS = ["max", "avg", "NCHW", "NHWC", "NCHW2c", "FRACTAL_NZ", "bool", "int8", "complex64"]


def mutated(rng, value):
    """The value, with one part of it replaced or removed."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.1:
        return copy.deepcopy(rng.choice(ODD + WORDS + list(OPERATORS)[:20]))
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value = copy.copy(value)
    if rng.random() < 0.05:
        del value[key]
    else:
        value[key] = mutated(rng, value[key])
    return value


def mutated_example(rng):
    return mutated(rng, json.loads(rng.choice(EXAMPLES).read_text()))


SETTINGS = """
axis axes perm multiples begin end strides size head tail depth nnz height num_segments stride
dilation pad pad_list kernel_size decimals paddings pad_val shrink_axis_mask ellipsis_mask
new_axis_mask round_mode keep_dims exclusive reverse transpose_a pack_b is_depth_wise global
"""


def random_operator(rng):
    """Any operator, on any operands. The result is mostly left for the operator to tell."""
    row, d = rng.choice(list(OPERATORS.values())), Writer()
    rank, sizes = rng.randrange(7), rng.choice([[2], [1, 2], [0, 1, 2, 3], [2, "a", "b", 1]])

    def operand():
        shape = rng.choices(sizes, k=rng.choice([rank, rank, 1, 2, rng.randrange(7)]))
        dtype = rng.choice(["float32", "int32", "int32", "float16", "uint8", "bool", "complex64"])
        return d.input(shape, dtype, rng.choice(["FRACTAL_NZ", *["DefaultFormat"] * 4]))

    operands = [operand() for slot in row.operands.split() if slot[0] != "["]
    usual = [0, 1, 1, 1, [1] * rank, list(range(rank))]
    settings = {name: rng.choice(ODD if rng.random() < 0.1 else usual) for name in SETTINGS.split()}
    settings = {name: value for name, value in settings.items() if rng.random() < 0.7}
    for name in ("src_format", "dst_format", "data_layout", "pool_type"):
        settings[name] = rng.choice(WORDS[:2] if name == "pool_type" else WORDS[2:6])
    shape = [-1] * rng.choice([rank, rank, 1, 2, rng.randrange(7)])
    return d.finish(d.op(row.name, *operands, shape=shape, dtype="float32", **settings))


def accepted(make, seeds):
    for seed in seeds:
        try:
            yield read_description(make(random.Random(seed)))
        except FusewrightError as error:
            assert str(error).isprintable()


def test_a_damaged_file_is_read_or_refused():
    assert 0 < len(list(accepted(mutated_example, range(1000)))) < 1000


def test_whatever_is_accepted_stays_inside_its_tensors():
    count = 0
    for description in accepted(random_operator, range(3000)):
        try:
            inputs = description_inputs(description, size=3)
        except FusewrightError:  # no sizes meet its requirements
            continue
        if all(x.dtype.kind != "c" for x in inputs):
            count += len(interpret(description.graph, inputs).outputs)
    assert count > 500
