"""Assignments, odd argument lists, and the spellings of a file."""

import codecs
import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fusewright.frontends.description import read_description
from fusewright.graph.printing import format_graph
from tests.support.describing import Writer, tensor

f32 = np.float32


def test_reads_follow_program_order(build):
    d = Writer()
    x = d.input([2, 2])
    before = d.op("Neg", x)
    flipped = d.op("Transpose", x, [1, 0])
    echo = d.op("Assign", x, flipped, shape=[1])
    after = d.op("Add", x, echo)
    given = f32([[1, 2], [3, 4]])
    found = build(d.finish(before, echo, after, flipped))(given)
    assert found[1] is given
    assert_array_equal(found, [[[-1, -2], [-3, -4]], [[1, 3], [2, 4]], [[2, 6], [4, 8]], given])


def test_inplace_assignments_chain_and_need_not_be_outputs(build):
    d = Writer()
    x, y = d.input([2]), d.input([2])
    total = d.op("Add", x, y)
    first = d.op("InplaceAssign", x, y, total, fake_output=True)
    second = d.op("InplaceAssign", y, 7.0, first, fake_output=False)
    a, b = f32([1, 2]), f32([10, 20])
    assert_array_equal(build(d.finish(second))(a, b), [[11, 22]])
    assert_array_equal([a, b], [[10, 20], [7, 7]])


def test_an_atomic_sum_replaces_its_destination(build):
    d = Writer()
    x, total = d.input([3]), d.input([1])
    echo = d.op("Assign", total, d.op("ReduceSum", x, shape=[1], axis=[0], enable_atomic_add=True))
    assert read_description(d.finish(echo)).enable_atomic_add
    assert_array_equal(build(d.finish(echo))(f32([1, 2, 3]), f32([100])), [[6]])


def test_odd_argument_lists(build):
    d = Writer()
    x, _ = d.input([2]), d.input([5], "int8")
    y = d.op("Neg", x)
    given = f32([1, 2])
    found = build(d.finish(y, x, y))(given, np.zeros(5, np.int8))
    assert_array_equal(found, [-given, given, -given])
    assert found[1] is not given and not np.shares_memory(found[0], found[2])


def test_a_scalar_has_two_spellings(build):
    d = Writer()
    total = d.op("ReduceSum", d.input([3]), shape=[], axis=[])
    negated = d.op("Neg", total | {"shape": [1]})
    reshaped = d.op("Reshape", negated, tensor("garbage", [0], "int64") | {"value": 77}, shape=[])
    found = build(d.finish(negated, reshaped))(f32([1, 2, 3]))
    assert [(x.shape, x.item()) for x in found] == [((1,), -6), ((), -6)]


def test_single_operator_form(build):
    description = {
        "composite": False,
        "op": "sum_0",
        "name": "ReduceSum",
        "impl_path": "/never/loaded.py",
        "attr": [{"name": "axis", "value": [1]}],
        "input_desc": [[tensor("x", [2, 2], "float32")]],
        "output_desc": [tensor("y", [2], "float32")],
    }
    assert_array_equal(build(description)(f32([[1, 2], [3, 4]])), [[3, 7]])


def negation(name="x"):
    d = Writer(name)
    return d.finish(d.op("Neg", d.input([2], name=name)))


@pytest.mark.parametrize("name", ['"}\n; ret void', "[red]\x1b[2J\0", "../张\ud800"])
def test_any_text_is_a_name(build, name):
    assert_array_equal(build(negation(name))(f32([1, 2])), [[-1, -2]])


def test_every_kind_of_source_reads_the_same(tmp_path):
    description = negation("é")
    text = json.dumps(description, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    path = tmp_path / "kernel.info"
    path.write_bytes(text.encode("utf-16"))
    sources = [text, "\ufeff" + text, codecs.BOM_UTF8 + text.encode(), path, str(path)]
    expected = read_description(description)
    for read in map(read_description, sources):
        assert format_graph(read.graph) == format_graph(expected.graph)
        assert read.signature == expected.signature


def test_each_node_names_its_operator():
    d = Writer()
    graph = read_description(d.finish(d.op("Rsqrt", d.input([2])))).graph
    assert {graph.origins[node] for node in graph.nodes()} == {"input_0", "Rsqrt output_0"}
