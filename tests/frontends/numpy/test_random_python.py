"""Seeded random Python, which mixes array code with objects, exceptions, generators and aliasing.

The compiled function must give the same results, and have the same effects in the same order.
"""

import random
import types

import numpy as np
import pytest

import fusewright as fw
from tests.support.jitting import assert_same, outcome

PROGRAMS = 30
PRELUDE = """
class Box:
    gain = 2
    def __init__(self, item): self.item = item
    @property
    def twice(self): return self.item * self.gain
    def grow(self, by): self.item = self.item + by; return self
class Watched:
    def __setattr__(self, name, value): note(name, value); object.__setattr__(self, name, value)
class Span:
    def __enter__(self): note("enter"); return self
    def __exit__(self, kind, *_): note("exit", kind); return kind is KeyError
def pure(x, by=1): return x * by - 1
def noisy(x): y = x + 1; note("noisy", y); return y * 2
def writes(x): x[1:] += 1; return x[::-1]
def fails(x, limit):
    if x.sum() > limit: raise KeyError(limit)
    return x - 1
def rows(x):
    for k in range(3): note("row", k); yield x * k
def pieces(x):
    yield x + 1
    yield x * 2
COUNT = 0
"""
VALUES = [
    *("{a} + {b}", "{a} * {n} % 7", "{a}", "{a}[::-1]", "{a}.copy()", "np.sort({a}) + {b}"),
    *("np.maximum({a}, k)", "pure({a})", "pure({a}, by=k)", "noisy({a} - 1) + {b}", "writes({a})"),
    *("fails({a}, {n}0)", "box.item", "box.twice", "Box({a}).grow({b}).twice", "other.item - {a}"),
    *("table['x']", "table.get('y', {a})", "items[-1]", "sum(rows({a}))", "sum(pieces({a}))"),
    *("{a} if {test} else {b}", "(lambda y: y - {b})({a})"),
    "[y + {a} for y in ({a}, {b})][{n} % 2]",
    *("{a} + COUNT", "{a} - len(items)", "np.where({a} > {n}, {a}, np.sort({b}))", "{a}[picks]"),
    *("{a} + float({b}[0])", "{a} * max(k, {b}[1] % 3)", "({test}) * {a}", "next(iter(items))"),
]
STATEMENTS = [
    *(
        "{a}[np.nonzero({b} > {n})] += 1",
        "k = len({a}[{a} > {n}]) % 3",
        "table['k' + str({n})] = {a}",
    ),
    *["{a} = {value}"] * 8,
    *("{a} += {b} % 5", "{a}[{n}] = k", "{a}[k * 2] -= 1", "{a}, {b} = {b}, {a}", "k += 1"),
    *("box.item = {value}", "other.grow({a})", "box.gain = {n}", "watched.x = {value}"),
    *("table['y'] = {value}", "items.append({value})", "items[0] = {a}", "note({value})"),
    *("COUNT += 1", "note({a} is {b}, box is other)", "{a}[{a} > {n}] %= 4", "box = Box({a})"),
    *("assert {test}", "if {test}: return {a}, k", "k = int({a}[0]) % 3", "note(f'{{k}}')"),
]
IN_LOOPS = ["if {test}: break", "if {test}: continue"]
TESTS = ["k > {n}", "{a}.sum() > {n}0", "{a}[0] < {b}[1]", "k and {a}[2] > 1", "not items or k"]
BLOCKS = [
    *("if {test}:", "if {test}:|else:", "for _ in range({n}):", "for k in range(k, 6):|else:"),
    *("for {a} in pieces({b}):", "for {a} in items[:2]:", "with Span():", "try:|finally:"),
    *("try:|except (KeyError, IndexError, AssertionError):", "with np.errstate(all='ignore'):"),
    "while (fuel := fuel - 1) > 0 and ({test}):",
]


def lines_of(choose, depth, is_in_loop):
    def filled(text):
        names = dict(zip("ab", choose.sample("uvw", 2), strict=True), n=choose.randint(1, 3))
        parts = {"test": TESTS, "value": VALUES}
        chosen = {k: filled(choose.choice(x)) for k, x in parts.items() if f"{{{k}}}" in text}
        return text.format(**names, **chosen)

    for _ in range(choose.randint(1, 3) if depth else 5):
        if depth < 2 and choose.random() < 0.35:
            for k, header in enumerate(filled(choose.choice(BLOCKS)).split("|")):
                loops = is_in_loop or (not k and header.startswith(("for", "while")))
                yield header
                yield from (f"    {x}" for x in lines_of(choose, depth + 1, loops))
        else:
            yield filled(choose.choice(STATEMENTS + IN_LOOPS * 3 * is_in_loop))


def source_of(seed):
    first = ["global COUNT", "w, fuel = u + v, 7"]
    lines = [*first, *lines_of(random.Random(seed), 0, False), "return u, v, w, k"]
    head = "def function(u, v, k, picks, box, other, watched, table, items):"
    return "\n    ".join([head, *lines])


def observed(source, wrap):
    """All that can be seen of some calls."""
    notes, seen = [], []
    module = types.ModuleType("program")
    scope = vars(module)
    # A bound method of a built-in type is opaque, and the text shows the values at that time.
    scope.update(np=np, note=lambda *values: notes.insert(len(notes), repr(values)))
    exec(PRELUDE + source, scope)
    function = wrap(scope["function"])

    def call(*args):
        try:
            return function(*args[:4], box, other, watched, *args[4:])
        except (KeyError, AssertionError) as error:
            return repr(type(error))

    for round in (0, 0, 1, 2, 3):
        rng = np.random.default_rng(round)
        u, v, x = rng.integers(0, 6, (3, 6)).astype(np.int64)
        box, watched = scope["Box"](x), scope["Watched"]()
        other = box if round == 2 else scope["Box"](u)
        picks = rng.integers(-6, 6 + 3 * (round == 3), 6)
        found = outcome(call, (u, u if round == 3 else v, round % 3, picks, {"x": v}, [x, u + 1]))
        seen.append((found, vars(box), vars(other), vars(watched), scope["COUNT"], notes.copy()))
    return seen


def check_program(seed):
    source = source_of(seed)
    try:
        assert_same(observed(source, fw.jit), observed(source, lambda function: function))
    except Exception as error:
        error.add_note(f"Seed {seed}:\n{source}")
        raise


@pytest.mark.filterwarnings("ignore::SyntaxWarning", "error::UserWarning")
@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_program(seed):
    check_program(seed)
