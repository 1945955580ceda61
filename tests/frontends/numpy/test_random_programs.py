"""Seeded random programs over views and writes, run at several shapes and layouts.

The values are small whole numbers, so that every order of summing gives the same bits.
"""

import random

import numpy as np
import pytest

import fusewright as fw
from tests.support.jitting import assert_same, outcome
from tests.support.random_graphs import guarded

PROGRAMS = 15
DTYPES = [
    *("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"),
    *("float16", "float32", "float32", "float64", "float64"),
]
ERRORS = (TypeError, ValueError, IndexError, OverflowError)
# What one dimension is set to in the later rounds: short, empty, and beyond one or many vectors.
ODD_SIDES = {3: [1, 2], 4: [0], 5: [9, 17, 19, 33], 6: [67, 131]}
EXPRESSIONS = [
    *("{a} + {b}", "{a} - {b}", "{a} * {n}", "{a} // {n}", "{a} % {n}", "{a} > {b}", "{a} / 2"),
    *("np.maximum({a}, {b})", "np.where({a} > {n}, {a}, {b})", "abs({a})", "{a}.clip(-{n}, {n})"),
    *("{a}.sum({axis})", "{a}.max({axis}, keepdims=True)", "{a}.argmin({axis})", "{a}.sum()"),
    *("{a}.cumsum({axis})", "{a}.astype('{wide}')", "{a}.copy()", "np.zeros_like({a})"),
    *("{a}.T", "{a}[{key}]", "{a}[{key}]", "{a}[{key}]", "{a}.reshape(-1)", "{a}.ravel()"),
    *("{a}.reshape({a}.shape[::-1])", "{a}.swapaxes(0, {axis})", "np.ones({a}.shape, '{wide}')"),
    *("np.concatenate([{a}, {b}], {axis})", "np.stack([{a}, {b}], {axis})", "np.pad({a}, 1)"),
    *("np.roll({a}, {n}, {axis})", "np.diff({a}, axis={axis})", "{a}[[0, -1, 0]].copy()"),
    *("{a} @ {b}.T", "np.sort({a})", "{a} * len({b})", "{a} * k", "{a}[{a} > 0] + 1"),
]
STATEMENTS = [
    *("{a} += {b}", "{a} *= 2", "{a}[{key}] = {n}", "{a}[{key}] = {b}[{key}]", "{a}[{key}] -= k"),
    *("{a}[1:] = {a}[:-1]", "{a}[{a} > {n}] = 0", "{a}[[0, -1]] = {n}", "{a}[...] = {b}"),
    *("np.minimum({a}, {b}, out={a})", "{a}[{b} > 0] -= k", "{a}[{b} < {n}] = {b}[{b} < {n}] * 2"),
    *("{a} += 1 if {b}.sum() > {n} else 2", "for _ in range(3): {a} -= {b} // 2"),
]
PARTS = ["0", "-1", "1:", ":-1", "::2", "::-1", "1:3", ":", "None", "..."]


def arguments(seed, round):
    """Each array ends at a page that may not be touched."""
    choose, rng = random.Random(seed), np.random.default_rng([seed, round])
    rank = choose.randint(1, 3)
    shape = rng.integers(3, 7 if round else 5, rank)
    if round in ODD_SIDES:
        shape[rng.integers(rank)] = rng.choice(ODD_SIDES[round])
    arrays = []
    for _ in range(2):
        dtype, layout = choose.choice(DTYPES), choose.choice("CCFSO")
        whole = rng.integers(0 if dtype == "uint64" else -4, 5, 2 * shape).astype(dtype)
        spaced = guarded(whole)[(slice(None, None, -2),) * rank]
        if layout == "O" and arrays:
            arrays.append(arrays[0][::-1])
        else:
            arrays.append({"C": guarded(spaced), "F": guarded(spaced.T).T}.get(layout, spaced))
    return *arrays, round % 3 + 1


def scope_of(args):
    return dict(zip(("v0", "v1", "k"), args, strict=True), np=np)


def program(seed):
    """Lines are drawn until enough of them have worked on the first arguments."""
    choose, lines = random.Random(-seed), []
    scope = scope_of(arguments(seed, 0))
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
        except ERRORS:
            continue
        lines.append(line)
        names += [] if is_write else [f"v{len(names)}"]
    return lines, f"return {', '.join(choose.choices(names, k=3))}, {names[-1]}"


def is_exact(lines, args):
    """Whether all values stay few, and small enough to be summed without rounding."""
    scope = scope_of(args)
    for line in lines:
        try:
            with np.errstate(all="ignore"):
                exec(line, scope)
        except ERRORS:
            break
        for x in scope.values():
            if isinstance(x, np.ndarray | np.generic):
                limit = 2 ** (np.finfo(x.dtype).nmant - 3) if x.dtype.kind == "f" else None
                if x.size > 50_000 or (limit and not np.all(abs(x) <= limit)):
                    return False
    return True


def check_program(seed):
    """Raises if the compiled program differs from the plain one in any round."""
    lines, last = program(seed)
    source, scope = "\n    ".join(["def function(v0, v1, k):", *lines, last]), {"np": np}
    exec(source, scope)
    compiled = fw.jit(scope["function"])
    for round in (0, 0, 1, 2, 3, 5, 4, 6, 1):
        if not is_exact(lines, arguments(seed, round)):
            continue
        expected = outcome(scope["function"], arguments(seed, round))
        try:
            assert_same(outcome(compiled, arguments(seed, round)), expected)
        except Exception as error:
            error.add_note(f"In round {round} of seed {seed}:\n{source}")
            raise


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_program(seed):
    check_program(seed)
