"""Random integer programs, whose loops often depend on one another, against plain Python."""

import random

import numpy as np
import pytest

from tests.support.hybrid_functions import described, in_python
from tests.support.random_graphs import guarded

SIZE = 11


class Program:
    """Loops stop short of `SIZE`, so that every index is in range."""

    def __init__(self, seed):
        self.rng, self.names = random.Random(seed), iter(range(1000))
        lines = ["def f(a, b, v):", " c = output_tensor(a.shape, a.dtype)", " s = 1"]
        for _ in range(self.rng.randint(1, 2)):
            lines += self.loop([], ["s"], " ")
        self.source = "\n".join([*lines, " v[0] += s", " return c"])

    def index(self, counters, usual):
        i, j = self.rng.choices(counters, k=2)
        odd = [i, f"{i} + 1", f"9 - {i}", "2", f"({i} + {j}) // 2", f"b[{i}, {j}] % {SIZE}"]
        return counters[usual % len(counters)] if self.rng.random() < 0.8 else self.rng.choice(odd)

    def place(self, counters, tensors):
        name = self.rng.choice(tensors)
        indices = [self.index(counters, k) for k in ((0,) if name == "v" else (0, -1))]
        return f"{name}[{', '.join(indices)}]"

    def value(self, counters, variables, depth=2):
        if not depth or self.rng.random() < 0.3:
            places = [self.place(counters, "bbbbbacv") for _ in range(6)]
            return self.rng.choice([*places, "3", counters[-1], self.rng.choice(variables)])
        a, b = (self.value(counters, variables, depth - 1) for _ in range(2))
        forms = ["({} + {})", "({} - {})", "({} % 7 * ({} % 5))", "max({}, {})", "({} & {})"]
        return self.rng.choice(forms).format(a, b)

    def loop(self, counters, variables, indent):
        name = f"i{next(self.names)}"
        spans = ["10", "10", "10", "len(v) - 1", "1, 4", "9, 0, -2", "1"]
        spans += [f"{i}" for i in counters[-1:]] + [f"b[{i}, 0] % 4" for i in counters[:1]]
        body = self.block([*counters, name], list(variables), indent + " ")
        return [f"{indent}for {name} in range({self.rng.choice(spans)}):", *body]

    def block(self, counters, variables, indent):
        lines = []
        for _ in range(self.rng.choice([1, 1, 2, 3])):
            choice, value = self.rng.random(), self.value(counters, variables)
            if choice < 0.4 and len(counters) < 3:
                lines += self.loop(counters, variables, indent)
            elif choice < 0.5 and len(indent) < 5:
                for head in (f"if {value} % 3 > 0:", "else:")[: self.rng.randint(1, 2)]:
                    lines += [indent + head, *self.block(counters, list(variables), indent + " ")]
            elif choice < 0.6:
                variables.append(f"t{next(self.names)}")
                lines.append(f"{indent}{variables[-1]} = {value}")
            else:
                target = self.rng.choice([self.place(counters, "ccav")] * 3 + variables[-1:])
                forms = ["{0} = {1} % 99", "{0} += {1} % 99", "{0} = max({0}, {1} % 99)"]
                lines.append(indent + self.rng.choice(forms).format(target, value))
        return lines


def check(build, seed):
    source, rng = Program(seed).source, np.random.default_rng(seed)
    arrays = [rng.integers(0, 50, shape) for shape in ((SIZE, SIZE), (SIZE, SIZE), SIZE)]
    inputs = list(map(guarded, arrays))
    expected = in_python(source, *arrays)
    results = build(described(source, inputs, expected, dynamic=seed % 3 == 0))(*inputs)
    for found, wanted in zip((*results, *inputs), (*expected, *arrays), strict=True):
        np.testing.assert_array_equal(found, wanted, source)


@pytest.mark.parametrize("seed", range(25))
def test_random_program(build, seed):
    check(build, seed)
