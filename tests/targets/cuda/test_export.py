"""What an exported kernel must do for itself, since no host code of ours surrounds it."""

import dataclasses

import numpy as np
import pytest

from fusewright.graph.dtypes import DType
from fusewright.graph.index import Symbol
from fusewright.graph.nodes import parameter
from fusewright.graph.reductions import reduce
from fusewright.graph.signature import Failure
from fusewright.graph.views import transpose
from fusewright.runtime.system import host_processor
from fusewright.targets.cuda.codegen.simulated import translate
from fusewright.targets.cuda.runtime.launcher import Launcher
from fusewright.targets.cuda.runtime.simulator import SimulatedModule
from tests.support.gpus import assemble, compilation, graph_of
from tests.support.ptx_interpreter import PtxModule
from tests.support.random_graphs import signature_of

F32 = DType.float32


@pytest.fixture(params=["simulator", "ptx"])
def launch(request):
    """Launches an export on the very arrays that it is given, and returns the workspace."""

    def run(compiled, *arrays, workspace=None):
        code, launches = compiled.single_launch
        if request.param == "ptx":
            module = PtxModule(compiled.export()[".ptx"].decode())
        else:
            module = SimulatedModule(translate(code, host_processor()))
        launcher = Launcher(module, launches, compiled.signature)
        sized = launcher.sized(compiled.signature.sizes(arrays), None)
        workspace = np.full(sized.workspace, 0xFF, np.uint8) if workspace is None else workspace
        arrays = [*arrays, workspace]
        wholes = [x if x.base is None else x.base for x in arrays]
        module.memory = [(x.ctypes.data, x.nbytes) for x in wholes]
        launcher.run(sized, arrays, [x.ctypes.data for x in arrays], 0)
        return workspace

    return run


@pytest.mark.parametrize("distance", [0, 4, -64, 6400])
@pytest.mark.parametrize("kind", ["transposed", "two phases", "symbolic"])
def test_an_input_may_overlap_one_that_is_assigned_to(launch, kind, distance):
    side = Symbol(0) if kind == "symbolic" else 80
    x, w = parameter([side, side], F32), parameter([side, side], F32)
    new = w + transpose(x, [1, 0]) + (reduce("max", w, [0, 1]) if kind == "two phases" else 0.0)
    graph = dataclasses.replace(graph_of(-x, updates=((w, new),)), inputs=(x, w))
    memory = np.arange(13_000, dtype=np.float32)
    read, assigned = (memory[k : k + 6400].reshape(80, 80) for k in (64 + distance, 64))
    expected = -read, assigned + read.T + (assigned.max() if kind == "two phases" else 0)
    result = np.empty_like(read)
    launch(compilation(graph, sm_count=1, bind_thread="32"), read, assigned, result)
    np.testing.assert_array_equal([result, assigned], expected)


@pytest.mark.parametrize("threads", ["1", "32"])
def test_any_of_many_inputs_may_be_the_assigned_one(launch, threads, tmp_path):
    *others, w = inputs = [parameter([4, 4], F32) for _ in range(35)]
    new = sum((transpose(x, [1, 0]) for x in others), w)
    graph = dataclasses.replace(graph_of(updates=((w, new),)), inputs=tuple(inputs))
    compiled = compilation(graph, bind_thread=threads)
    assemble(compiled.export()[".ptx"].decode(), "sm_80", tmp_path)
    for position in (5, 33):
        arrays = [np.zeros((4, 4), np.float32) for _ in inputs]
        arrays[position] = arrays[-1] = values = np.arange(16, dtype=np.float32).reshape(4, 4)
        expected = values + values.T
        launch(compiled, *arrays)
        np.testing.assert_array_equal(values, expected)


def test_launches_share_nothing_but_may_reuse_a_workspace(launch):
    x = parameter([20_000], F32)
    compiled = compilation(graph_of(x - reduce("add", x, [0])), bind_thread="32", sm_count=1)
    assert b"\n.global" not in compiled.export()[".ptx"]
    workspace, result = None, np.empty(20_000, np.float32)
    for value in (1, 2):
        values = np.full(20_000, value, np.float32)
        workspace = launch(compiled, values, result, workspace=workspace)
        assert (result == value * -19_999).all()


def test_a_failed_check_ends_the_launch_with_an_error(launch, tmp_path):
    x = parameter([300], F32)
    graph = dataclasses.replace(graph_of(-x), checks=(reduce("max", x < 0, [0]),))
    signature = dataclasses.replace(signature_of(graph), failures=(Failure(IndexError, "low"),))
    compiled, (values, result) = compilation(graph, "cuda", signature), np.ones((2, 300), "f")
    assemble(compiled.export()[".ptx"].decode(), "sm_80", tmp_path)
    launch(compiled, values, result)
    assert (result == -1).all()
    values[77] = -1
    with pytest.raises(RuntimeError, match="trap"):
        launch(compiled, values, result)
