"""Seeded random loop nests agree with plain Python to the bit, on one thread and on two."""

import random

import numpy as np
import pytest

import fusewright as fw
from tests.support.jitting import outcome
from tests.support.random_graphs import guarded

PROGRAMS = 8
RANGES = ["n", "1, n", "n - 1", "n - 1, -1, -1", "0, n, 2", "{i}", "{i} + 1, n", "p[{i}], n", "6"]
INDICES = [*["{i}"] * 6, "{i} - 1", "n - 1 - {i}", "0", "-1", "p[{i}]", "{i} // 2", "({i} + c) % n"]
SCALARS = [
    *("a[{x}, {y}]", "b[{x}, {y}]", "v[{x}]", "a[{x}, {y}]", "s", "t", "{i}", "c", "0.5", "3"),
    *("({e} + {f})", "({e} - {f})", "({e} * {f})", "({e} / 3)", "max({e}, {f})", "abs({e})"),
    *("({e} if {test} else {f})", "float({e})", "a[{x}, :{i} + 1].max()", "min({e}, 2)"),
]
SCALARS += ["sum(a[{x}, q] * q for q in range({i}, n) if v[q] > 0)", "max(b[{x}, :: {i} + 1])"]
TESTS = ["{e} > {f}", "{i} % 2", "{i} > 2", "{e} < 1 and {i} != 3", "c > 4 or {e} > 0"]
STATEMENTS = [
    *("a[{x}, {y}] = {e}", "b[{x}, {y}] += {e}", "v[{x}] -= {e}", "s += {e}", "t = {e}", "c += 1"),
    *("a[{x}, {y}] = {e}", "v[{x}] = {e}", "a[{x}] = b[{y}] * {e}", "v[:{i}] += a[:{i}, {x}]"),
    *("b[1:, {x}] = b[:-1, {y}]", "v = v * 0.5 + a[{x}]", "a, b = b, a", "s, t = t, s"),
    *("a[{x}, {i}:] -= v[{i}:]", "c = (c * 5 + {i}) % 11", "v[{i}:{i} + 3] = {e}"),
    "v[{i} :: {i} + 1] += {e}",
    *("if {test}: break", "if {test}: continue", "if {test} and {i} > 4: return s, c"),
]


def filled(choose, text, counters, depth=0):
    kinds = {"x": INDICES, "y": INDICES, "test": TESTS}
    kinds |= dict.fromkeys("ef", SCALARS if depth < 2 else SCALARS[:10])
    parts = {
        name: filled(choose, choose.choice(options), counters, depth + 1)
        for name, options in kinds.items()
        if f"{{{name}}}" in text
    }
    return text.format(i=choose.choice(counters or ["0"]), **parts)


def lines_of(choose, counters, depth):
    for _ in range(choose.randint(1, 3 if depth else 2)):
        draw = choose.random()
        if not depth or (depth < 3 and draw < 0.3):
            name = "ijk"[len(counters)]
            yield f"for {name} in range({filled(choose, choose.choice(RANGES), counters)}):"
            yield from (f"    {x}" for x in lines_of(choose, [*counters, name], depth + 1))
        elif depth < 3 and draw < 0.45:
            headers = [f"if {filled(choose, choose.choice(TESTS), counters)}:", "else:"]
            for header in headers[: choose.randint(1, 2)]:
                yield header
                yield from (f"    {x}" for x in lines_of(choose, counters, depth + 1))
        else:
            yield filled(choose, choose.choice(STATEMENTS), counters)


def source_of(seed):
    lines = ["n, s, t, c = len(v), 0, 0.0, 0", *lines_of(random.Random(seed), [], 0)]
    return "\n    ".join(["def function(a, b, v, p):", *lines, "return s, t, c, v"])


def bits(value):
    if isinstance(value, tuple | list):
        return [bits(item) for item in value]
    if isinstance(value, np.ndarray | np.generic | float):  # NaNs may differ in their signs
        return type(value), np.where(value != value, np.nan, value).tobytes()
    return type(value), value


def check_program(seed):
    source, scope, before = source_of(seed), {}, fw.get_num_threads()
    exec(source, scope)
    compiled = fw.jit(scope["function"])

    def arguments(n):
        rng, dtype = np.random.default_rng([seed, n]), np.float32 if seed % 3 == 2 else np.float64
        arrays = [rng.standard_normal(shape).astype(dtype) for shape in ((n, n), (n, n), n)]
        return [guarded(x) for x in (*arrays, rng.integers(0, n, n))]

    try:
        for n, threads in ((9, 1), (19, 2), (5, 1)):
            fw.set_num_threads(threads)
            got, expected = (outcome(f, arguments(n)) for f in (compiled, scope["function"]))
            assert bits(got) == bits(expected)
    except Exception as error:
        error.add_note(f"Seed {seed}:\n{source}")
        raise
    finally:
        fw.set_num_threads(before)
    return compiled


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_program(seed):
    check_program(seed)
