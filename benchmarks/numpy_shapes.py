"""Times `fw.jit` over 200 shapes, beside code for each shape alone, and the cost of a call."""

import statistics

import click
import numpy as np
from harness import markdown_table
from numpy_cases import gelu, heat_step, layer_norm, softmax, standardise_columns

import fusewright as fw
from fusewright.frontends.numpy import launch
from fusewright.system.timing import format_seconds, time_calls

COMPARED = 8  # of the shapes, since each needs a compilation of its own
RANDOM = np.random.default_rng(0)


def arguments(program, rows, columns):
    table = RANDOM.random((rows, columns), np.float32)
    return (table, table[0].copy(), table[1].copy()) if program is layer_norm else (table,)


def seconds(function, values):
    return time_calls(lambda: function(*values), 0.005).best


def over_shapes(program, shapes):
    launch._loaded.clear()
    general = fw.jit(program, strict=True)
    for shape in shapes:
        general(*arguments(program, *shape))
    compiles, ratios = len(launch._loaded), []
    for shape in shapes[-COMPARED:]:
        values, special = arguments(program, *shape), fw.jit(program, strict=True)
        rounds = [(seconds(general, values), seconds(special, values)) for _ in range(3)]
        ours, theirs = map(min, zip(*rounds, strict=True))
        ratios.append(ours / theirs)
    mean = statistics.geometric_mean(ratios)
    return f"{mean:.2f} (at most {max(ratios):.2f}), {compiles} compiles"


def call_costs():
    x, weights, rates = np.ones(16, np.float32), np.ones(16, np.float32), iter(range(1 << 60))

    class Layer:
        def __init__(self):
            self.weights, self.bias = weights, weights + 1

        @fw.jit
        def forward(self, x):
            return np.maximum(x * self.weights + self.bias, 0)

    layer, soft, scale = Layer(), fw.jit(softmax), fw.jit(lambda x, rate: x * (1 - rate))
    scale(x, -1.0)  # the second value compiles again, which must not fall into the timing
    calls = {
        "Softmax": lambda: soft(x),
        "A method that reads two arrays of its object": lambda: layer.forward(x),
        "A number that is new on each call": lambda: scale(x, next(rates) / 7),
    }
    rows = [[name, format_seconds(time_calls(call, 0.05).median)] for name, call in calls.items()]
    return markdown_table(["Warm call on 16 elements", "Time"], rows)


@click.command()
def main():
    rows = [
        [
            program.__name__,
            over_shapes(program, [(n, 256) for n in RANDOM.integers(64, 1024, 200)]),
            over_shapes(program, RANDOM.integers(64, 1024, (200, 2)).tolist()),
        ]
        for program in (gelu, softmax, layer_norm, heat_step, standardise_columns)
    ]
    shapes = markdown_table(["Program", "Rows change", "Rows and columns change"], rows)
    print(f"{shapes}\n\n{call_costs()}")


if __name__ == "__main__":
    main()
