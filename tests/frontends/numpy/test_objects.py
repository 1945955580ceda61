"""Nothing that a function reads is served stale, and nothing that it does is skipped."""

import collections
import dataclasses
import enum
import functools
import inspect
import json
import math
import pickle
import random
import sys
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fusewright as fw
from tests.support.jitting import agree, assert_same, is_whole, normal

SCALE, CALLS, TABLE = 2.0, 0, np.ones(5)
Pair = collections.namedtuple("Pair", "low high")


def scaled(x):
    return x * SCALE + TABLE


@fw.jit
def doubled(x, by=2):
    """Doubles."""
    return x * by


class Layer:
    offset = 1.0

    def __init__(self):
        self.weights, self.options = normal(5), {"gains": [1, 2]}

    @property
    def gain(self):
        return self.options["gains"][1]

    def shifted(self, x):
        return x + self.offset

    def __call__(self, x):
        return self.shifted(x * self.weights) * self.gain

    @fw.jit(strict=True)
    def forward(self, x):
        return doubled(self(x))


def follows(function, changes, *args):
    """After each change, the compiled function gives what the plain one does."""
    compiled = fw.jit(function, strict=True)
    for change in (lambda: None, *changes):
        change()
        for _ in range(2):
            assert_same(compiled(*args), function(*args))
    assert is_whole(compiled)


def test_globals_of_a_helper(monkeypatch):
    def assign(name, value):
        return lambda: monkeypatch.setattr(sys.modules[__name__], name, value)

    changes = [assign("SCALE", value) for value in (3.0, 3, 0.0, -0.0, np.float64(4), normal(5))]
    changes += [assign("TABLE", np.zeros(5)), lambda: TABLE.fill(3), assign("scaled", np.abs)]
    follows(lambda x: 1 / (scaled(x) + 100), changes, normal(5))


def test_closures_defaults_and_modules():
    config, weights, shape = types.ModuleType("config"), normal(5), np.sin
    config.level = 1

    def function(x, extra=[1.0]):  # noqa: B006
        return shape(x) * (weights + 1) * math.sqrt(config.level) + extra[0] + weights.sum()

    def rebind():
        nonlocal shape
        shape = functools.partial(np.maximum, 0.5)

    changes = [rebind, lambda: weights.fill(2), lambda: setattr(config, "level", 9)]
    follows(function, [*changes, lambda: function.__defaults__[0].insert(0, 5)], normal(5))


def test_a_function_inside_a_librarys_decorator(monkeypatch):
    quiet, module = np.errstate(all="ignore")(scaled), sys.modules[__name__]
    follows(
        lambda x: quiet(x),
        [lambda: monkeypatch.setattr(module, "SCALE", 5)],
        normal(5),
    )


def test_a_setting_of_a_library(monkeypatch):
    def change():
        monkeypatch.setattr(random, "BPF", 7)

    follows(lambda x: x * random.BPF, [change], normal(5))


def test_attributes(monkeypatch):
    layer = Layer()
    changes = [
        lambda: layer.weights.fill(3),
        lambda: setattr(layer, "weights", normal(2, 5)),
        lambda: layer.options["gains"].reverse(),
        lambda: monkeypatch.setattr(Layer, "offset", 4.0),
        lambda: setattr(layer, "offset", 7.0),
        lambda: monkeypatch.setattr(Layer, "shifted", lambda self, x: -x),
    ]
    follows(lambda x: layer(x), changes, normal(5))


def test_an_attribute_that_comes_and_goes():
    options = types.SimpleNamespace(slow=1)
    changes = [lambda: vars(options).update(fast=vars(options).pop("slow"))]
    follows(lambda x: x * 2 if hasattr(options, "fast") else x + 1, changes, normal(5))


def test_a_method_serves_every_instance(readings):
    layers = [Layer(), Layer()]
    layers[1].weights *= 3
    for layer in layers * 2:
        assert_same(layer.forward(normal(5)), layer(normal(5)) * 2)
    assert len(readings) == 1


def test_state_in_objects_and_dicts_is_replayed(readings):
    class Momentum:
        def __init__(self):
            self.velocity, self.steps = np.zeros(5), 0

        def step(self, parameters, gradient):
            self.steps += 1
            self.velocity = 0.9 * self.velocity + gradient
            parameters["w"] -= self.velocity / (1 - 0.9**self.steps)
            return parameters

    ours, theirs, step = Momentum(), Momentum(), fw.jit(Momentum.step, strict=True)
    mine, plain = {"w": np.ones(5)}, {"w": np.ones(5)}
    for seed in range(8):
        assert step(ours, mine, normal(5, seed=seed)) is mine
        assert_same((mine, vars(ours)), (theirs.step(plain, normal(5, seed=seed)), vars(theirs)))
    assert len(readings) == 2


@pytest.mark.parametrize(
    "source",
    [
        lambda rng: lambda x: x + rng.normal(size=x.shape),
        lambda rng: lambda x: x * rng.random(),
        lambda rng: lambda x: x * (np.random.rand(*x.shape) > 0.5),
        lambda rng: lambda x: x + np.random.default_rng().random(),
        lambda rng: lambda x: x + random.random(),
        lambda rng: lambda x, draws=iter(range(99)): x + next(draws),  # noqa: B008
    ],
)
def test_a_draw_is_never_frozen(source, compiles):
    compiled = fw.jit(source(np.random.default_rng(0)), strict=True)
    assert len({compiled(np.ones(64)).tobytes() for _ in range(6)}) == 6
    assert 1 <= len(compiles) <= 2


def test_a_generator_shuffles_a_traced_array():
    def shuffled(x):
        y = x * 2
        np.random.default_rng(3).shuffle(y)
        return y + x

    agree(shuffled, normal(9), strict=False)


def test_side_effects_happen_on_every_call(capsys):
    log, seen, count = [], collections.deque(), 0

    def printing(x):
        print(f"{x.max():.1f}", x[:1])
        return x + 1

    def appending(x):
        log.append(x.sum())

    def counting(x):
        global CALLS
        nonlocal count
        CALLS, count = CALLS + 1, count + 1
        seen.append((x * count, x))
        return x * count

    before, x = CALLS, np.ones(3)
    for function in (printing, appending, counting):
        compiled = fw.jit(function)
        for _ in range(3):
            compiled(x)
    assert capsys.readouterr().out == "1.0 [1.]\n" * 3
    assert_same(log, [np.float64(3)] * 3)
    assert_same(list(seen), [(x * k, x) for k in (1, 2, 3)])
    assert (CALLS - before, count) == (3, 3)


def test_untraced_code_may_write_to_an_argument():
    shared, count = np.ones(4), 0

    def function(x):
        nonlocal count
        count += 1
        first = x * 2
        shared[:] = 10
        x += 1
        return first, x * 2, shared.sum()

    assert_same(fw.jit(function)(shared), (np.full(4, 2.0), np.full(4, 22.0), np.float64(44)))


def test_a_captured_array_that_is_also_an_argument():
    def function(x):
        TABLE[:2] = x[2:4] + 1
        return x.sum()

    compiled = fw.jit(function, strict=True)
    assert compiled(np.zeros(5)) == 0
    TABLE.fill(1)
    assert compiled(TABLE[:]) == 7


def test_freeze_reads_once_but_notices_another_array():
    weights = normal(8, 8)
    compiled = fw.jit(lambda x: np.tanh(x @ (weights.T * 2)), strict=True, freeze=True)
    expected = np.tanh(normal(3, 8) @ (weights.T * 2))
    assert_same(compiled(normal(3, 8)), expected)
    weights.fill(0)
    assert_same(compiled(normal(3, 8)), expected)
    weights = np.zeros_like(weights)
    assert not compiled(normal(3, 8)).any()


def test_nested_arguments_and_results():
    class Mode(enum.Enum):
        UP, DOWN = 1, 2

    @dataclasses.dataclass
    class Summary:
        total: object
        name: str

    def function(tree, mode, *, name):
        low, high = tree["pair"]
        sign = 1 if mode is Mode.UP else -1
        return {"pair": Pair(high * sign, [low + tree["shift"], None])}, Summary(low.sum(), name)

    compiled, tree = fw.jit(function, strict=True), {"pair": Pair(normal(3), normal(4)), "shift": 1}
    for mode, name in [(Mode.UP, "a"), (Mode.UP, "a"), (Mode.DOWN, "a"), (Mode.DOWN, "')\n")]:
        (got, summary), (expected, plain) = (f(tree, mode, name=name) for f in (compiled, function))
        assert_same((got, vars(summary)), (expected, vars(plain)))
    assert is_whole(compiled)


def test_a_function_cannot_tell_that_it_is_traced():
    def probe(x, n):
        kinds = isinstance(x, np.ndarray), type(x) is np.ndarray, np.isscalar(x.sum())
        return kinds, isinstance(n, int), type(n), x.dtype, np.ndim(x), x.nbytes

    compiled = fw.jit(probe, strict=True)
    for n in (1, 2, 3):
        assert compiled(normal(3), n) == probe(normal(3), n)


def test_code_that_is_handed_out_works():
    def outer(x):
        y = x * 2
        return lambda: y + SCALE, (row for row in y)

    later, rows = fw.jit(outer)(np.ones((2, 2)))
    assert_same((later(), list(rows)), (np.full((2, 2), 4.0), [np.full(2, 2.0)] * 2))


def test_it_looks_and_pickles_like_the_function():
    assert (doubled.__name__, doubled.__doc__) == ("doubled", "Doubles.")
    assert str(inspect.signature(doubled)) == "(x, by=2)"
    assert pickle.loads(pickle.dumps(doubled)) is doubled
    copied = pickle.loads(pickle.dumps(fw.jit(scaled, strict=True)))
    assert copied.strict
    assert_same(copied(normal(5)), scaled(normal(5)))
    assert_same(fw.jit(np.exp)(normal(3)), np.exp(normal(3)))


def test_no_array_is_kept():
    compiled, x = fw.jit(lambda x: x + 1), normal(5)
    references = [weakref.ref(x), weakref.ref(compiled(x)), weakref.ref(compiled(x))]
    del x
    assert [reference() for reference in references] == [None] * 3


def test_errstate_that_raises():
    compiled = agree(lambda x: 1 / x, np.zeros(3))
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        fw.jit(compiled.__wrapped__)(np.zeros(3))
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        compiled(np.zeros(3))


def test_threads():
    calls = []

    def function(x, k):
        return (x * k).sum(1)

    def counting(x):
        calls.append(len(x))
        return x + 1

    compiled, counted = fw.jit(function, strict=True), fw.jit(counting)

    def work(k):
        x = normal(2 + k % 7, 30, seed=k)
        assert_same(compiled(x, k), function(x, k))
        assert_same(counted(x), x + 1)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(60)))
    assert len(calls) == 60


def test_a_function_may_wait_for_threads_that_call_another():
    inner = fw.jit(lambda x: x + 1)
    with ThreadPoolExecutor(1) as pool:
        outer = fw.jit(lambda x: pool.submit(inner, x).result(timeout=20))
        assert_same(outer(normal(3)), normal(3) + 1)


def test_a_file_is_written_on_every_call(tmp_path):
    path = str(tmp_path / "table")
    compiled = fw.jit(lambda x: (np.linspace(0, 1, 3).tofile(path), x + 1))
    for _ in range(2):
        compiled(normal(3))
        assert len(np.fromfile(path)) == 3
        (tmp_path / "table").unlink()


@pytest.mark.parametrize("effect", [int, random.random])
def test_an_error_that_holds_an_array(effect):
    def function(x):
        x += 1
        effect()
        raise ValueError(x.sum())

    x = np.zeros(3)
    with pytest.raises(ValueError, match="3") as raised:
        fw.jit(function)(x)
    assert_same((x, raised.value.args), (np.ones(3), (np.float64(3),)))


def test_libraries_get_real_numbers_and_arrays_inside_containers():
    def function(x, n):
        parts = [x * n, x + n, x]
        random.Random(n).shuffle(parts)
        ragged = np.empty(1, object)
        ragged[0] = x - n
        return json.dumps({"n": n, "largest": [x.max()]}), parts, ragged

    compiled, x = fw.jit(function), np.arange(3.0)
    for n in (1, 2, 3):
        (*got, ragged), (*expected, _) = compiled(x, n), function(x, n)
        assert_same((got, ragged[0]), (expected, x - n))


def test_a_subclass_that_comes_to_override_an_attribute():
    class Base:
        scale = 2.0

    class Derived(Base):
        pass

    model, x = Derived(), normal(5)
    compiled = agree(lambda x: x * model.scale, x)
    Derived.scale = 3.0
    assert_same(compiled(x), x * 3)


def test_what_an_enumeration_holds_and_reads():
    gain, x = 2.0, normal(5)

    class Mode(enum.Enum):
        LOUD = 1

        def apply(self, x):
            return x * gain * self.volume * self.value

    Mode.LOUD.volume = 1.0
    compiled = agree(lambda x: Mode.LOUD.apply(x), x)
    gain = 3.0
    assert_same(compiled(x), x * 3)
    Mode.LOUD.volume = 2.0
    assert_same(compiled(x), x * 6)


def test_equal_keys_of_different_types():
    compiled, x = fw.jit(lambda x, table: x * next(iter(table))), np.arange(4)
    for key in (1, 1.0):
        assert_same(compiled(x, {key: None}), x * key)
