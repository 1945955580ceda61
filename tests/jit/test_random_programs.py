"""Seeded random programs over views and writes, run at several shapes and layouts.

The values are small whole numbers, so that every order of summing gives the same bits.
"""

import os
import random

import numpy as np
import pytest
from tracing import assert_same, outcome

import fusewright as fw

PROGRAMS = int(os.environ.get("FUSEWRIGHT_TEST_PROGRAMS", "15"))
DTYPES = ["bool", "int8", "uint8", "int32", "int64", "float32", "float64"]
EXPRESSIONS = [
    *("{a} + {b}", "{a} - {b}", "{a} * {n}", "{a} // {n}", "{a} % {n}", "{a} > {b}", "{a} / 2"),
    *("np.maximum({a}, {b})", "np.where({a} > {n}, {a}, {b})", "abs({a})", "{a}.clip(-{n}, {n})"),
    *("{a}.sum({axis})", "{a}.max({axis}, keepdims=True)", "{a}.argmin({axis})", "{a}.sum()"),
    *("{a}.cumsum({axis})", "{a}.astype('{wide}')", "{a}.copy()", "np.zeros_like({a})"),
    *("{a}.T", "{a}[{key}]", "{a}[{key}]", "{a}[{key}]", "{a}.reshape(-1)", "{a}.ravel()"),
    *("{a}.reshape({a}.shape[::-1])", "{a}.swapaxes(0, {axis})", "np.ones({a}.shape, '{wide}')"),
    *("np.concatenate([{a}, {b}], {axis})", "np.stack([{a}, {b}], {axis})", "np.pad({a}, 1)"),
    *("np.roll({a}, {n}, {axis})", "np.diff({a}, axis={axis})", "{a}[[0, -1, 0]].copy()"),
    *("{a} @ {b}.T", "np.sort({a})", "{a} * len({b})", "{a} * k"),
]
STATEMENTS = [
    *("{a} += {b}", "{a} *= 2", "{a}[{key}] = {n}", "{a}[{key}] = {b}[{key}]", "{a}[{key}] -= k"),
    *("{a}[1:] = {a}[:-1]", "{a}[{a} > {n}] = 0", "{a}[[0, -1]] = {n}", "{a}[...] = {b}"),
    "np.minimum({a}, {b}, out={a})",
]
PARTS = ["0", "-1", "1:", ":-1", "::2", "::-1", "1:3", ":", "None", "..."]


def arguments(seed, round):
    choose, rng = random.Random(seed), np.random.default_rng([seed, round])
    rank = choose.randint(1, 3)
    shape = (
        rng.integers(3 if round < 3 else 1, 7, rank) if round else choose.choices([3, 4], k=rank)
    )
    arrays = []
    for _ in range(2):
        dtype, layout = choose.choice(DTYPES), choose.choice("CCFSO")
        whole = rng.integers(-4, 5, [2 * n for n in shape]).astype(dtype)
        spaced = whole[(slice(None, None, -2),) * rank]
        if layout == "O" and arrays:
            arrays.append(arrays[0][::-1])
        else:
            arrays.append(spaced if layout in "SO" else spaced.copy(layout))
    return *arrays, round % 3 + 1


def program(seed):
    """Lines are drawn until enough of them have worked on the first arguments."""
    choose, lines = random.Random(-seed), []
    scope = dict(zip(("v0", "v1", "k"), arguments(seed, 0), strict=True), np=np)
    names = ["v0", "v1"]
    while len(lines) < 9:
        is_write = choose.random() < 0.3
        line = choose.choice(STATEMENTS if is_write else EXPRESSIONS).format(
            a=choose.choice(names),
            b=choose.choice(names),
            n=choose.randint(1, 3),
            axis=choose.choice([0, -1, 1]),
            key=", ".join(choose.choices(PARTS, k=choose.randint(1, 2))),
            wide=choose.choice(["int64", "float64"]),
        )
        line = line if is_write else f"v{len(names)} = {line}"
        try:
            with np.errstate(all="ignore"):
                exec(line, scope)
        except (TypeError, ValueError, IndexError, OverflowError):
            continue
        lines.append(line)
        names += [] if is_write else [f"v{len(names)}"]
    lines.append(f"return {', '.join(choose.choices(names, k=3))}, {names[-1]}")
    return "\n    ".join(["def function(v0, v1, k):", *lines])


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_program(seed):
    source, scope = program(seed), {"np": np}
    print(source)
    exec(source, scope)
    compiled = fw.jit(scope["function"])
    for round in (0, 0, 1, 2, 3, 1):
        expected = outcome(scope["function"], arguments(seed, round))
        assert_same(outcome(compiled, arguments(seed, round)), expected)
