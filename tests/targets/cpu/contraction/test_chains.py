"""Attention and its like run block by block, and give what the whole would."""

from dataclasses import replace

import numpy as np
import pytest

from fusewright.compiler.frozen import compile_frozen
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Symbol, evaluate
from fusewright.graph.nodes import Contract, Graph, apply, constant, iota, parameter, where
from fusewright.graph.reductions import reduce
from fusewright.graph.views import transpose
from fusewright.operators.attention import Attention
from fusewright.operators.products import matmul
from fusewright.reference.interpreter import interpret
from fusewright.runtime.kernel import Kernel
from fusewright.runtime.system import host_processor
from fusewright.runtime.threads import num_threads
from fusewright.targets.cpu.compilation import CpuCompilation
from fusewright.targets.cpu.schedule.scheduled import NestSchedule
from fusewright.targets.options import Options
from tests.support.random_graphs import guarded, signature_of

SCALE = constant(0.25, DType.float32)


@pytest.fixture(autouse=True)
def small_cache(monkeypatch):
    processor = replace(host_processor(), l2=256 << 10)
    monkeypatch.setattr("fusewright.targets.cpu.compilation.host_processor", lambda: processor)


def parameters(*shapes):
    return tuple(parameter(shape, DType.float32) for shape in shapes)


def arrays_for(graph, sizes=None):
    rng = np.random.default_rng(0)
    shapes = [[evaluate(n, sizes or {}) for n in x.shape] for x in graph.inputs]
    return [guarded(rng.standard_normal(shape, np.float32)) for shape in shapes]


def compiled(graph):
    compilation = CpuCompilation(graph, signature_of(graph), Options())
    chains = [
        x for x in compilation.scheduled.schedules if isinstance(x, NestSchedule) and x.is_shared
    ]
    return Kernel(compilation.artefact()), chains


def assert_right(graph, results, arrays):
    for found, wanted in zip(results, interpret(graph, arrays, wide=True).outputs, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-4)


def attention(batch, heads, groups, queries, keys, is_causal=False):
    keyed = batch, heads, keys, 8
    q, k, v = inputs = parameters((batch, heads * groups, queries, 8), keyed, keyed)
    return Graph(inputs, Attention(q, k, SCALE, is_causal=is_causal).mix(v))


@pytest.mark.parametrize(
    "shape", [(4, 6, 1, 96, 96), (1, 3, 2, 251, 120, True), (1, 1, 1, 2003, 77), (9, 11, 1, 40, 50)]
)
def test_attention_runs_in_blocks(shape):
    graph = attention(*shape)
    (kernel, chains), arrays = compiled(graph), arrays_for(graph)
    assert len(chains) == 1
    results = kernel(*arrays)
    assert_right(graph, results, arrays)
    for count in (1, 5):
        with num_threads(count):
            np.testing.assert_array_equal(kernel(*arrays)[0], results[0])


def test_scratch_memory_grows_with_the_keys_alone():
    kernel, _ = compiled(attention(1, 8, 1, 8192, 8192))
    assert kernel.binary.scratch < 8 * 8192 * 8192 * 4 // 2


def test_sizes_known_at_launch():
    batch, length = Symbol(0, hint=2), Symbol(1, hint=20)
    graph = attention(batch, 2, 1, length, length, is_causal=True)
    kernel, chains = compiled(graph)
    assert len(chains) == 1
    for sizes in ((2, 20), (1, 1), (3, 211)):
        arrays = arrays_for(graph, dict(zip((batch, length), sizes, strict=True)))
        assert_right(graph, kernel(*arrays), arrays)
    assert kernel(*arrays_for(graph, {batch: 0, length: 5}))[0].shape == (0, 2, 5, 8)


def test_gradients_run_a_head_at_a_time():
    q, k, v, gradient, mixed, log_total = inputs = parameters(*[(4, 5, 90, 8)] * 5, (4, 5, 90))
    graph = Graph(inputs, Attention(q, k, SCALE).gradients(gradient, v, mixed, log_total + 6))
    (kernel, chains), arrays = compiled(graph), arrays_for(graph)
    assert [len([*chain.bodies[0].all_pairs()]) > 5 for chain in chains] == [True]
    assert_right(graph, kernel(*arrays), arrays)


@pytest.mark.parametrize(("queries", "keys"), [(515, 515), (520, 300), (512, 600)])
def test_a_causal_mask_skips_scores_and_changes_no_result(queries, keys):
    asked, keyed = (1, 2, queries, 8), (1, 1, keys, 8)
    q, k, v, gradient = inputs = parameters(asked, keyed, keyed, asked)
    is_seen = iota((queries, keys), 1) <= iota((queries, keys), 0)
    bias = where(is_seen, constant(0, DType.float32), -np.inf)

    def graph(attention):
        results = attention.mix(v)
        return Graph(inputs, (*results, *attention.gradients(gradient, v, *results)))

    def products(graph):
        return sum(x.operands[0].size for x in graph.nodes() if isinstance(x, Contract))

    causal, masked = (
        graph(Attention(q, k, SCALE, is_causal=True)),
        graph(Attention(q, k, SCALE, bias)),
    )
    assert products(causal) < products(masked)
    arrays = arrays_for(causal)
    assert_right(masked, compiled(causal)[0](*arrays), arrays)


def widening(x, up, down):
    hidden = apply("tanh", matmul(x, transpose(up, (1, 0))))
    return hidden, matmul(hidden, transpose(down, (1, 0)))


def test_weights_are_packed_before_the_chain():
    inputs = parameters((2100, 16), (100, 16), (16, 100))
    graph = Graph(inputs, widening(*inputs)[1:])
    assert len(compiled(graph)[1]) == 1
    arrays = arrays_for(graph)
    prepare, kernel = compile_frozen(graph, signature_of(graph), Options(), {1, 2})
    constants = prepare(*arrays[1:])
    assert len(constants) == 2
    assert_right(graph, kernel(*arrays, *constants), arrays)


def test_rows_counted_at_launch_may_be_too_few_to_share_out_in_blocks():
    inputs = parameters((Symbol(0, hint=2100), 16), (100, 16), (16, 100))
    assert not compiled(Graph(inputs, widening(*inputs)[1:]))[1]


@pytest.mark.parametrize("other_use", [lambda x: x, lambda x: reduce("add", x, [0])])
def test_a_value_that_is_needed_whole_stays_whole(other_use):
    inputs = parameters((2100, 16), (100, 16), (16, 100))
    hidden, result = widening(*inputs)
    graph = Graph(inputs, (result, other_use(hidden)))
    (kernel, chains), arrays = compiled(graph), arrays_for(graph)
    assert not chains
    assert_right(graph, kernel(*arrays), arrays)


def test_equal_chains_share_their_code():
    def functions(layers):
        x, *keyed = inputs = parameters(*[(4, 6, 96, 8)] * (1 + 2 * layers))
        for k, v in zip(keyed[::2], keyed[1::2], strict=True):
            x, _ = Attention(x, k, SCALE).mix(v)
        graph = Graph(inputs, (x + 1,))
        ir = CpuCompilation(graph, signature_of(graph), Options()).module.ir
        return sum(name.startswith("nested") for name in ir.functions)

    assert functions(3) == functions(5) > 0
