import copy
import pickle
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import fusewright as fw
from fusewright.frontends.description.table import OPERATORS
from fusewright.frontends.numpy import dispatch
from tests.support.describing import Writer

da = pytest.importorskip("dask.array")

X = np.random.default_rng(0).standard_normal((50, 24)).astype(np.float32)


def described(name, **attributes):
    d = Writer()
    return d.finish(d.op(name, d.input(["rows", 24]), **attributes))


def test_a_jitted_function_maps_over_blocks(client):
    shift = X[0] * 2

    @fw.jit(strict=True)
    def centred(x):
        return x - x.max(1, keepdims=True) + shift

    result = da.from_array(X, (16, 24)).map_blocks(centred)
    assert result.dtype == np.float32
    np.testing.assert_array_equal(result.compute(), centred.__wrapped__(X))


def test_blocks_may_lie_anywhere_in_a_message(monkeypatch):
    def received():
        return np.frombuffer(bytearray(b"?" + X.tobytes()), X.dtype, offset=1).reshape(X.shape)

    @fw.jit(strict=True)
    def halve(x):
        x *= 0.5

    doubled = fw.jit(lambda x: x.T + x.T, strict=True)
    for _ in range(2):
        halve(block := received())
        np.testing.assert_array_equal(block, X * 0.5)
        np.testing.assert_array_equal(doubled(received()), 2 * X.T)
    monkeypatch.delattr(dispatch, "read_call")  # no call is read from here on
    for block in (received(), X):
        np.testing.assert_array_equal(doubled(block), 2 * X.T)


@pytest.mark.parametrize("target", [None, "cuda-sim"])
def test_a_kernel_maps_over_blocks(client, target):
    kernel = fw.build(described("Neg"), target=target)
    result = da.from_array(X, (16, 24)).map_blocks(lambda x: kernel(x)[0], dtype=X.dtype)
    np.testing.assert_array_equal(result.compute(), -X)


def test_a_worker_compiles_for_its_own_processor(client):
    def on_an_older_processor(saved):
        import llvmlite.binding as llvm

        from fusewright.runtime.system import host_processor

        features = llvm.get_host_cpu_features()
        older = {name: has for name, has in features.items() if name.startswith("sse")}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(llvm, "get_host_cpu_features", lambda: older)
            patch.setattr(llvm, "get_host_cpu_name", lambda: "generic")
            host_processor.cache_clear()
            kernel = pickle.loads(saved)
        host_processor.cache_clear()
        return kernel.binary.processor.cpu, kernel.binary.code, kernel(X)[0]

    kernel = fw.build(described("Neg"))
    saved = pickle.dumps(kernel)
    assert kernel.binary.code[0] not in saved
    cpu, code, result = client.submit(on_an_older_processor, saved).result()
    assert cpu == "generic" and code != kernel.binary.code
    np.testing.assert_array_equal(result, -X)


def test_a_kernel_takes_its_operators_along_as_they_were(client, monkeypatch):
    record = {"op_name": "Own", "imply_type": "AKG"}
    record |= {"inputs": [{"name": "x"}], "outputs": [{"name": "y"}]}
    monkeypatch.setitem(OPERATORS, "Own", None)  # so that it is removed afterwards
    fw.register_op(record, lambda x: x * 2)
    doubling = fw.build(described("Own"))
    fw.register_op(record, lambda x: x * 3, replace=True)
    tripling = fw.build(described("Own"))
    for kernel, factor in ((doubling, 2), (tripling, 3)):
        (remote,) = client.submit(lambda kernel: kernel(X), kernel).result()
        np.testing.assert_array_equal(remote, X * factor)
        np.testing.assert_array_equal(copy.deepcopy(kernel)(X)[0], X * factor)
    assert client.submit(fw.find_op, "Own").result() is None


def test_a_script_sends_its_own_decorated_function(client):
    script = """
        import pickle, sys
        import dask.array as da, distributed, numpy as np, fusewright as fw

        @fw.jit
        def power(x, n=3):
            return x if n == 1 else x * power(x, n - 1)

        with distributed.Client(sys.argv[1]):
            print(da.arange(4.0, chunks=2).map_blocks(power).compute().sum())
        print(pickle.loads(pickle.dumps(power))(np.arange(4.0)).sum())
    """
    command = [sys.executable, "-c", textwrap.dedent(script), client.scheduler.address]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.stdout.split() == ["36.0", "36.0"], done.stderr
