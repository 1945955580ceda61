"""Products that share a matrix read it once, and symmetric ones do about half the work."""

import numpy as np
import pytest

from fusewright.graph.dtypes import DType
from fusewright.graph.index import Symbol, estimate, evaluate
from fusewright.graph.nodes import Graph, parameter
from fusewright.graph.reductions import contract
from fusewright.graph.views import reshape
from fusewright.targets.cpu.compilation import CpuCompilation
from fusewright.targets.options import Options
from tests.support.random_graphs import Case, signature_of


def steps(inputs, outputs, sizes=None):
    graph, rng = Graph(tuple(inputs), tuple(outputs)), np.random.default_rng(0)
    shapes = [[evaluate(n, sizes or {}) for n in x.shape] for x in inputs]
    case = Case(graph, signature_of(graph), [rng.integers(-4, 5, x) * 1.0 for x in shapes])
    compilation = CpuCompilation(graph, case.signature, Options())
    case.check(compilation.load(compilation.artefact()))
    return compilation.plan.program.steps


def column(x):
    return reshape(x, [x.size, 1])


def test_a_matrix_is_read_once_for_a_row_product_and_a_column_product():
    a, x, y = (parameter(shape, DType.float64) for shape in ([300, 130], [130], [300]))
    assert len(steps([a, x], [contract(column(contract(a, x, [1])), a, [0])])) == 1
    assert len(steps([a, x, y], [contract(column(y), a, [0]), contract(a, x, [1])])) == 1


def test_products_that_cannot_share_a_pass_stay_contractions():
    a, y = (parameter(shape, DType.float64) for shape in ([300, 130], [300]))
    found = steps([a, y], [contract(a, contract(column(y), a, [0]), [1])])
    assert [step.is_contraction for step in found] == [True, True]


@pytest.mark.parametrize(("is_dynamic", "n"), [(False, 270), (True, 270), (True, 5)])
def test_a_symmetric_product_skips_most_of_one_triangle(is_dynamic, n):
    size = Symbol(0, least=2, hint=270) if is_dynamic else n
    x = parameter([200, size], DType.float64)
    product = contract(reshape(x, [200, size, 1]), reshape(x, [200, 1, size]), [0])
    found = steps([x], [product * 2], {size: n})
    assert sum(estimate(step.points) for step in found if step.is_contraction) < 0.65 * 200 * 270**2
