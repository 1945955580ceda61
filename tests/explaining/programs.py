"""Graphs to explain that need no front end."""

import numpy as np

from fusewright.compiler.unit import Unit
from fusewright.explaining.outline import Outline, Subject
from fusewright.explaining.report import Report
from fusewright.graph.control import Block, branch, counter, loop
from fusewright.graph.dtypes import DType
from fusewright.graph.nodes import Graph, apply, constant, parameter
from fusewright.graph.reductions import reduce
from fusewright.operators.products import matmul
from fusewright.targets.options import Options
from tests.support.building import tensor
from tests.support.random_graphs import signature_of


def report_on(graph, weights=()):
    unit = Unit(graph, signature_of(graph), weights)
    subject = Subject(unit.compilation(Options()), lambda: [*unit.sample(), *unit.weights])
    return Report.of("program", [Outline("program", [subject])])


def iteration():
    """A loop that ends by its condition, and holds a product and a branch."""
    x, w, state, going = tensor(64, 64), tensor(64, 64), tensor(64, 64), parameter((), DType.bool)
    product = matmul(state, w)
    largest = reduce("max", apply("abs", product), [0, 1])
    scaled = product / largest
    shrunk = Block([scaled], origins={scaled: "shrink"})
    (following,) = branch(largest > 1, shrunk, [apply("tanh", product)], [product, largest])
    body = Block([largest > 0, following], origins={product: "multiply"})
    _, last = loop(counter(0, 200), [going, state], [constant(True, DType.bool), x], body, (), True)
    return report_on(Graph((x, w), (apply("exp", last),)))


def deep_model(count):
    """Its weights are frozen."""
    x = y = tensor(48, 64)
    weights, origins = [tensor(64, 64) for _ in range(count)], {}
    for k, w in enumerate(weights):
        origins[product := matmul(y, w)] = f"MatMul /layer.{k}/dense"
        y = apply("tanh", product) + y
    weights.append(tensor(64, 512))
    origins[y := matmul(y, weights[-1])] = "MatMul /head"
    values = tuple(np.full(w.shape, 0.01, np.float32) for w in weights)
    return report_on(Graph((x, *weights), (y,), origins=origins), values)
