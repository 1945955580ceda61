"""What gets fused: kernel counts, memory between kernels, and the reasons for refusals."""

import numpy as np
import pytest

from fusewright.compiler import compile_graph
from fusewright.fuse.memory import allocate, phases
from fusewright.fuse.merge import Refusal
from fusewright.graph import views
from fusewright.graph.index import Symbol
from fusewright.graph.nodes import apply
from fusewright.graph.reductions import contract, reduce
from fusewright.kernel.sweeps import sweeps
from fusewright.operators.products import matmul
from fusewright.targets.options import Options
from tests.support.building import compiled, tensor
from tests.support.random_graphs import Case


def row_sum(x):
    return reduce("add", x, [-1], keepdims=True)


def softmax(x):
    e = apply("exp", x - reduce("max", x, [-1], keepdims=True))
    return e / row_sum(e)


def assert_right(compilation):
    graph, rng = compilation.graph, np.random.default_rng(0)
    inputs = [rng.integers(-3, 4, x.shape).astype(np.float32) for x in graph.inputs]
    Case(graph, compilation.signature, inputs).check(
        compile_graph(graph, compilation.signature, Options())
    )


@pytest.mark.parametrize("rows", [64, 4096, 1 << 18])
def test_softmax_is_one_kernel_without_scratch(rows):
    x = tensor(rows, 512)
    compilation = compiled([x], [softmax(x)])
    (kernel,) = compilation.scheduled.program.steps
    assert len(sweeps(kernel)) == 3
    assert len(compilation.scheduled.schedules[0].kept) == 1
    assert compilation.module.scratch == 0


def test_reshapes_between_reductions_do_not_split_a_kernel():
    x, gain = tensor(8, 12, 96), tensor(96)
    rows = views.reshape(x, [96, 96])
    centred = views.reshape(rows - row_sum(rows), [8, 12, 96])
    compilation = compiled([x, gain], [centred * row_sum(centred * centred) * gain])
    assert len(compilation.plan.program.steps) == 1


def test_row_and_column_sums_share_one_pass():
    x, dy, gain = tensor(2048, 256), tensor(2048, 256), tensor(256)
    columns = [reduce("add", dy * x, [0]), reduce("add", dy, [0])]
    dx = dy * gain - row_sum(dy * gain) - x * row_sum(dy * gain * x)
    compilation = compiled([x, dy, gain], [*columns, dx])
    (kernel,) = compilation.plan.program.steps
    assert [store.reducer for store in kernel.stores].count("add") == 2
    assert_right(compilation)


def test_a_contraction_takes_its_epilogue():
    a, b, bias = tensor(32, 48, 1), tensor(48, 64), tensor(64)
    compilation = compiled([a, b, bias], [apply("max", contract(a, b, [1]) + bias, 0)])
    (kernel,) = compilation.plan.program.steps
    assert kernel.is_contraction


def test_independent_parts_share_a_launch():
    inputs = [tensor(10_000 + 7 * k) for k in range(7)]
    compilation = compiled(inputs, [x * 2 for x in inputs])
    assert len(phases(compilation.scheduled.program)) == 1
    assert_right(compilation)


def test_a_refusal_has_a_reason_that_explain_prints():
    x = tensor(64, 64)
    e = apply("exp", x)
    compilation = compiled([x], [e + views.transpose(e, [1, 0])])
    assert list(compilation.plan.refusals.values()) == [Refusal.ELSEWHERE]
    assert Refusal.ELSEWHERE.value in dict(compilation.stages())["kernels"]


def test_scratch_buffers_are_reused():
    x = y = tensor(128, 128)
    for _ in range(10):
        e = apply("exp", y)
        y = e - views.transpose(e, [1, 0])
    assert compiled([x], [y]).module.scratch == 2 * 128 * 128 * 4


def test_an_update_at_the_same_place_needs_no_scratch():
    weight, gradient = tensor(100, 30), tensor(100, 30)
    new = weight - gradient * row_sum(weight * weight)
    compilation = compiled([weight, gradient], [weight * 2], [(weight, new)])
    assert len(compilation.plan.program.steps) == 1
    assert compilation.module.scratch == 0
    assert_right(compilation)


def test_updates_that_read_elsewhere_see_old_values():
    a, b = tensor(40, 40), tensor(40, 40)
    assert_right(compiled([a, b], updates=[(a, a + views.transpose(a, [1, 0]))]))
    assert_right(compiled([a, b], updates=[(a, b), (b, a)]))


def test_writing_a_slice_touches_only_that_slice():
    grid = tensor(200, 200)
    shifted = views.window(grid, [0, 1], [8, 198], [1, 1])
    compilation = compiled([grid], updates=[(grid, views.overwrite(grid, shifted, [1, 1], [1, 1]))])
    assert [step.points for step in compilation.plan.program.steps] == [8 * 198] * 2
    assert_right(compilation)


def test_equal_kernels_share_their_code():
    inputs = [tensor(64, 100) for _ in range(6)]
    functions = compiled(inputs, map(softmax, inputs)).module.ir.functions
    assert sum(name.startswith("kernel") for name in functions) == 1


def test_values_used_twice_do_not_multiply():
    x = y = tensor(1000)
    for _ in range(1000):
        y = apply("min", y * y + y, 2)
    compilation = compiled([x], [y])
    assert sum(len(step.values) for step in compilation.plan.program.steps) < 3100
    assert_right(compilation)


def test_the_formula_for_symbolic_scratch_does_not_grow_with_the_layers():
    def scratch(layers):
        rows, middle, columns = (Symbol(k, 1) for k in range(3))
        x = tensor(rows, columns)
        inputs = [x, tensor(columns, middle), tensor(middle, 7), tensor(7, columns)]
        for weights in inputs[1:] * layers:
            x = matmul(x, weights)
        program = compiled(inputs, [x]).plan.program
        return allocate(program, phases(program)).size

    assert scratch(4) == scratch(8)
