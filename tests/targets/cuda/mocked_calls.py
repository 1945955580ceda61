"""Run by test_driver.py, in a process whose CUDA driver is the one in mock_driver.py."""

import json
import pickle
import sys

import numpy as np
import pytest

import fusewright as fw
from fusewright.cli import app
from fusewright.graph.callees.external import ExternalCall
from tests.support.describing import Writer
from tests.targets.cuda.mock_driver import mock_cupy, mock_torch


def update(shape=(8, 4096), process="cuda"):
    """Returns w, which becomes w + x, and the sums of x's rows."""
    d = Writer(process=process)
    x, w = d.input(shape), d.input(shape)
    sums = d.op("ReduceSum", x, shape=shape[:1], axis=[1])
    return d.finish(d.op("Assign", w, d.op("Add", w, x)), sums)


def numbers(*shape):
    return np.random.default_rng(0).integers(0, 9, shape).astype(np.float32)


def test_arrays_are_used_in_place_on_the_callers_stream(driver, on_device):
    kernel, x, w = fw.build(update(), target="cuda"), numbers(8, 4096), numbers(8, 4096)
    arguments = on_device(x), on_device(w)
    for _ in range(2):
        echo, sums = kernel(*arguments)
    given = on_device(np.zeros(8, np.float32))
    for _ in range(2):
        assert kernel(*arguments, out=(None, given))[1] is given
    assert echo is arguments[1]
    np.testing.assert_array_equal([np.asarray(sums), np.asarray(given)], [x.sum(1)] * 2)
    np.testing.assert_array_equal(w, 5 * x)
    assert driver.launches == [(0, 7)] * 4
    assert b".target sm_86" in kernel.ptx  # the older of the two devices


@pytest.mark.parametrize("current", [0, 100])
def test_the_arrays_device_is_made_current_for_the_call(driver, on_device, current):
    driver.contexts = [current]
    x = numbers(8, 4096)
    _, sums = fw.build(update(), target="cuda")(on_device(x, 1), on_device(x.copy(), 1))
    np.testing.assert_array_equal(np.asarray(sums), x.sum(1))
    assert (driver.launches, driver.contexts) == ([(1, 8)], [current])


def test_symbolic_sizes_and_a_workspace(on_device):
    kernel = pickle.loads(pickle.dumps(fw.build(update((2, "s0")), target="cuda")))
    for length in (50_000, 7, 0, 50_000):
        x = numbers(2, length)
        _, sums = kernel(on_device(x), on_device(x.copy()))
        np.testing.assert_array_equal(np.asarray(sums), x.sum(1))


@pytest.mark.parametrize("fault", ["misaligned", "strided", "overlapping"])
def test_arrays_that_do_not_fit_go_through_copies(on_device, fault):
    kernel, memory = fw.build(update((4, 64)), target="cuda"), numbers(1024)
    kernel(on_device(numbers(4, 64)), on_device(numbers(4, 64)))
    x, w = {
        "misaligned": (memory[1:257], memory[513:769]),
        "strided": (memory[:512:2], memory[512::2]),
        "overlapping": (memory[:256], memory[8:264]),
    }[fault]
    x, w = x.reshape(4, 64), w.reshape(4, 64)
    expected = x.sum(1), w + x
    _, sums = kernel(on_device(x), on_device(w))
    np.testing.assert_array_equal(np.asarray(sums), expected[0])
    np.testing.assert_array_equal(w, expected[1])


def test_wrong_arguments_are_refused_before_any_launch(driver, on_device):
    kernel, x = fw.build(update((4, 64)), target="cuda"), numbers(4, 64)
    good = on_device(x)
    for arguments, out, message in [
        ([good], None, "takes 2 inputs"),
        ([good, x], None, "input 1 must be a .* on a CUDA device"),
        ([good, on_device(x, 1)], None, "input 1 is on cuda:1, not on cuda:0"),
        ([good, on_device(x[:2])], None, "must have shape"),
        ([good, on_device(x.astype(np.float64))], None, "must be an array of float32"),
        ([good, good], [good], "out must hold 2"),
        ([good, good], [None, good], r"out\[1\]"),
    ]:
        with pytest.raises(fw.FusewrightError, match=message):
            kernel(*arguments, out=out)
    assert not driver.launches


def test_a_failed_launch_is_reported(driver, on_device):
    driver.failure = 2
    with pytest.raises(fw.FusewrightError, match=r"cuLaunchKernel failed with .*OUT_OF_MEMORY"):
        fw.build(update((4, 64)), target="cuda")(*(on_device(numbers(4, 64)) for _ in range(2)))


def test_without_a_target_the_arrays_decide(driver, on_device):
    kernel, x = pickle.loads(pickle.dumps(fw.build(update((4, 64))))), numbers(4, 64)
    np.testing.assert_array_equal(kernel(x, x.copy())[1], x.sum(1))
    assert not driver.launches
    np.testing.assert_array_equal(
        np.asarray(kernel(on_device(x), on_device(x.copy()))[1]), x.sum(1)
    )
    assert driver.launches
    with pytest.raises(fw.FusewrightError, match="not a CUDA description"):
        fw.build(update((4, 64), "cpu"))(on_device(x), on_device(x.copy()))


def test_the_arrays_library_multiplies_matrices(driver, on_device):
    d = Writer(process="cuda")
    a, b = d.input([20, 32]), d.input([24, 32])
    product = d.op("MatMul", a, b, shape=[20, 24], transpose_a=False, transpose_b=True)
    x, y = numbers(21, 32)[1:], numbers(24, 32)
    (result,) = fw.build(d.finish(d.op("Neg", product)), target="cuda")(on_device(x), on_device(y))
    np.testing.assert_array_equal(np.asarray(result), -(x @ y.T))
    assert len(driver.launches) == 1


def test_each_kernel_with_a_seed_starts_its_own_sequence(on_device):
    d = Writer(process="cuda")
    noise = d.op("StandardNormal", shape=[64], dtype="float32", seed=7)
    description, x = d.finish(d.op("Add", noise, d.input([64]))), on_device(numbers(64))
    first, second = (
        [np.asarray(kernel(x)[0]) for _ in range(2)]
        for kernel in (fw.build(description, target="cuda") for _ in range(2))
    )
    np.testing.assert_array_equal(first, second)
    assert (first[0] != first[1]).all()


def test_an_external_function_runs_on_the_arrays_device(driver, on_device, monkeypatch):
    contexts = []
    monkeypatch.setattr(ExternalCall, "invoke", lambda *_: contexts.append(driver.contexts[-1]))
    record = {"op_name": "Outside", "imply_type": "AKG", "dtype_format": [[["float32", ""]] * 2]}
    record |= {"inputs": [{"index": 0, "name": "x"}], "outputs": [{"index": 0, "name": "y"}]}
    fw.register_op(record, fw.External("libm.so.6", "sin", "cuda"), replace=True)
    d = Writer(process="cuda")
    fw.build(d.finish(d.op("Outside", d.input([4]))), target="cuda")(on_device(numbers(4), 1))
    assert (contexts, driver.contexts) == ([101], [100])


def test_a_tensor_without_memory_is_not_read(monkeypatch):
    on_device, torch = mock_torch(monkeypatch), pytest.importorskip("torch")
    kernel, w = fw.build(update((4, 64)), target="cuda"), on_device(numbers(4, 64))
    kernel(on_device(numbers(4, 64)), w)
    zeros = torch._efficientzerotensor((4, 64)).as_subclass(type(w))
    assert not kernel(zeros, w)[1].any()


@pytest.mark.parametrize("command", ["run", "check", "bench"])
def test_the_commands_carry_their_arrays_to_the_device(command, driver, monkeypatch, tmp_path):
    mock_torch(monkeypatch)
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.synchronize", lambda: None)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "k.info").write_text(json.dumps(update((4, 64))))
    np.savez("in.npz", x := numbers(4, 64), x.astype(">f4", order="F"))
    more = {"run": ["-i", "in.npz", "-o", "out.npz"], "check": [], "bench": ["--seconds", "0"]}
    app([command, "k.info", "--target", "cuda", *more[command]], standalone_mode=False)
    assert driver.launches
    if command == "run":
        w, sums = np.load("out.npz").values()
        np.testing.assert_array_equal(w, 2 * x)
        np.testing.assert_array_equal(sums, x.sum(1))


def test_a_check_is_read_back_but_cannot_be_captured(driver, on_device):
    d = Writer(process="cuda", dynamic_input_index="0")
    kernel = fw.build(d.finish(d.op("Neg", d.input([4, 8]))), target="cuda")
    x = on_device(numbers(12, 8))
    assert np.asarray(kernel(x, on_device(np.int32([3])))[0]).shape == (12, 8)
    with pytest.raises(fw.FusewrightError):
        kernel(x, on_device(np.int32([5])))
    driver.capturing = 1
    with pytest.raises(fw.FusewrightError, match="CUDA graph"):
        kernel(x, on_device(np.int32([3])))


@pytest.mark.parametrize("capturing", [0, 1])
def test_a_captured_graph_owns_the_temporaries_that_cupy_makes(driver, monkeypatch, capturing):
    on_device, memory = mock_cupy(monkeypatch), numbers(2, 200_001)
    kernel, driver.capturing = fw.build(update((2, "s0")), target="cuda"), capturing
    strided, misaligned = memory[:, :100_000:2], numbers(100_001)[1:].reshape(2, -1)
    _, sums = kernel(on_device(strided), on_device(misaligned))
    np.testing.assert_array_equal(np.asarray(sums), strided.sum(1))
    temporary = "graph" if capturing else "pool"  # two copies and the workspace; not the result
    assert sys.modules["cupy"].made == [temporary, "pool", temporary, temporary]


def test_cublas_may_not_round_partial_sums(monkeypatch):
    on_device, torch = mock_torch(monkeypatch), pytest.importorskip("torch")
    settings, seen = torch.backends.cuda.matmul, []
    monkeypatch.setattr(
        torch, "bmm", lambda *_, out: seen.append(settings.allow_fp16_reduced_precision_reduction)
    )
    d = Writer(process="cuda")
    a = d.input([32, 32], "float16")
    product = d.op("MatMul", a, a, shape=[32, 32], transpose_a=False, transpose_b=False)
    fw.build(d.finish(product), target="cuda")(on_device(np.ones((32, 32), np.float16)))
    assert seen == [False]
    assert settings.allow_fp16_reduced_precision_reduction
