import math
import tracemalloc

import numpy as np

from fusewright.graph.dtypes import DType
from fusewright.graph.index import Symbol
from fusewright.graph.nodes import Graph, cast, constant, iota, parameter
from fusewright.graph.printing import format_graph
from fusewright.graph.reductions import reduce, scan, scatter
from fusewright.graph.views import flip, pad, take, transpose
from fusewright.operators.products import matmul
from fusewright.reference.interpreter import interpret


def test_each_operator_rounds_unless_wide():
    x = parameter([1], DType.float16)
    graph = Graph((x,), (x + 1 - x, cast(cast(x + 1, DType.float32), DType.float16)))
    given = [np.float16([2048])]
    assert [y.item() for y in interpret(graph, given).outputs] == [0, 2048]
    assert [y.item() for y in interpret(graph, given, wide=True).outputs] == [1, 2048]


def test_column_sums_do_not_drift():
    x = parameter([100_000, 2], DType.float32)
    given = np.full((100_000, 2), 0.1, np.float32)
    (total,) = interpret(Graph((x,), (reduce("add", x, [0]),)), [given]).outputs
    assert total.tolist() == [10000, 10000]


def test_updates_and_checks_leave_the_inputs_alone():
    x = parameter([Symbol(0)], DType.int32)
    graph = Graph((x,), (x,), ((x, flip(x, 0)),), (reduce("max", x < 0, [0]),))
    given = np.int32([1, -2])
    (output,), (update,), checks = interpret(graph, [given])
    assert (given.tolist(), update.tolist(), checks) == ([1, -2], [-2, 1], [True])
    assert not np.shares_memory(output, given)


def test_memory_follows_the_live_tensors():
    x = parameter([200, 200], DType.float32)
    y = matmul(x, x)
    for _ in range(100):
        y = y + x
    given = np.ones((200, 200), np.float32)
    tracemalloc.start()
    (found,) = interpret(Graph((x,), (y,)), [given]).outputs
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (found == 300).all() and peak < 20 * given.nbytes


def variants():
    x, y = parameter([3, 3], DType.float32), parameter([3, 3], DType.float32)
    at = iota([3], 0)
    results = [x, y, x - y, y - x, transpose(x, [1, 0]), flip(x, 0), flip(x, 1), matmul(x, y)]
    results += [x + number for number in (0.0, -0.0, math.nan, -math.nan, 1, 1 + 2**-23)]
    results += [pad(x, [1, 0], [0, 0]), pad(x, [0, 0], [1, 0]), constant(1, DType.int8)]
    for axis in (0, 1):
        results += [take(x, at, axis), iota([3, 3], axis), scatter(None, x, at, y, axis)]
        for reducer in ("add", "max"):
            results += [reduce(reducer, x, [axis]), scan(reducer, x, axis)]
            results += [scatter(reducer, x, at, y, axis)]
    graphs = [Graph((x, y), (result,)) for result in results]
    graphs += [Graph((x, y), (), ((x, y),)), Graph((x, y), (), ((y, x),))]
    return graphs + [Graph((parameter([Symbol(0, n)], DType.bool),), ()) for n in (0, 2)]


def test_graphs_print_alike_only_if_they_are_alike():
    texts = [format_graph(graph) for graph in variants()]
    assert len(set(texts)) == len(texts)
    assert texts == [format_graph(graph) for graph in variants()]


def test_origins_are_printed_on_request_and_stay_on_their_line():
    x = parameter([2], DType.int8)
    graph = Graph((x,), (x,), origins={x: "a\nb"})
    assert format_graph(graph) == "%0: int8[2] = input\nreturn %0"
    assert format_graph(graph, origins=True) == "%0: int8[2] = input  # a\\nb\nreturn %0"
