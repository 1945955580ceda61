"""Times training steps in MindSpore: unfused, on AKG and on fusewright.

    python benchmarks/mindspore_steps.py [mlp] [transformer] [--rounds 3]

Run it with a Python that has MindSpore, NumPy 1.26 and `decorator`, which AKG imports.
Each run is a new process with empty caches, and the compilers take turns. Kernel compilation lasts
from the first description that MindSpore writes to the last kernel that it gets, so it includes
starting the build server.
"""

import functools
import os
import time
from pathlib import Path

import click
import harness
import numpy as np

from fusewright.mindspore.environment import variables

# What each sets in the environment.
COMPILERS = {
    "unfused": dict,
    "AKG": lambda: {"MS_DEV_GRAPH_KERNEL_FLAGS": "--opt_level=2"},
    "fusewright": variables,
}
COLUMNS = ("Median, ms", "10th percentile, ms", "Kernels", "Compiling, s", "First step, s", "Loss")
WARM_UP_STEPS = 3


def mlp(rng):
    """A classifier of 28 x 28 images, with 2.9 million weights, on a batch of 256."""
    from mindspore import nn

    layers = [nn.Dense(784, 1024), nn.GELU()]
    for _ in range(2):
        layers += [nn.Dense(1024, 1024), nn.GELU()]
    network = nn.SequentialCell(*layers, nn.Dense(1024, 10))
    loss = nn.SoftmaxCrossEntropyWithLogits(sparse=True, reduction="mean")
    return network, loss, rng.standard_normal((256, 784), "f"), rng.integers(0, 10, 256, "i")


def transformer(rng):
    """One block of width 512 with 8 heads, on 8 sequences of 128."""
    from mindspore import nn, ops

    batch, length, width, heads = 8, 128, 512, 8

    class Block(nn.Cell):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.LayerNorm((width,)), nn.LayerNorm((width,))
            self.query, self.key, self.value, self.mix = (nn.Dense(width, width) for _ in range(4))
            self.feed = nn.SequentialCell(
                nn.Dense(width, 4 * width), nn.GELU(), nn.Dense(4 * width, width)
            )
            self.scores, self.weigh = ops.BatchMatMul(transpose_b=True), ops.BatchMatMul()
            self.scale = (width // heads) ** -0.5

        def by_head(self, x):
            return x.reshape(batch, length, heads, width // heads).transpose(0, 2, 1, 3)

        def construct(self, x):
            normal = self.first(x)
            scores = self.scores(self.by_head(self.query(normal)), self.by_head(self.key(normal)))
            seen = self.weigh(ops.softmax(scores * self.scale), self.by_head(self.value(normal)))
            x = x + self.mix(seen.transpose(0, 2, 1, 3).reshape(batch, length, width))
            return x + self.feed(self.second(x))

    return Block(), nn.MSELoss(), *rng.standard_normal((2, batch, length, width), "f")


NETWORKS = {"mlp": mlp, "transformer": transformer}


@functools.cache
def import_mindspore(compiler):
    os.environ.update(COMPILERS[compiler](), GLOG_v="3")
    import mindspore as ms

    ms.set_context(mode=ms.GRAPH_MODE)
    ms.set_device("CPU")
    return ms


def train(name, compiler, seconds):
    ms = import_mindspore(compiler)
    from mindspore import nn

    rng = np.random.default_rng(0)
    network, loss, *data = NETWORKS[name](rng)
    weights = network.trainable_params()
    for weight in weights:
        if weight.name.endswith(("weight", "bias")):
            weight.set_data(ms.Tensor(0.03 * rng.standard_normal(weight.shape, "f")))
    optimizer = nn.AdamWeightDecay(weights, 1e-4, weight_decay=0.01)
    step = nn.TrainOneStepCell(nn.WithLossCell(network, loss), optimizer).set_train()
    data, times, losses = [ms.Tensor(array) for array in data], [], []
    while len(times) < WARM_UP_STEPS + 5 or sum(times[WARM_UP_STEPS:]) < seconds:
        start = time.perf_counter()
        losses.append(float(step(*data).asnumpy()))
        times.append(time.perf_counter() - start)
    return {"steps": times[WARM_UP_STEPS:], "first": times[0], "loss": losses[WARM_UP_STEPS]}


def compilation():
    """Read from the files that MindSpore and its build server have left in this folder."""
    asked, made = (
        [path.stat().st_mtime for path in Path().glob(f"**/akg_kernel_meta/*.{suffix}")]
        for suffix in ("info", "json")
    )
    assert len(asked) == len(made), f"compiled {len(made)} of {len(asked)} kernels"
    return {"kernels": len(made), "compile": max(made) - min(asked) if made else 0}


def figures(reports):
    """MindSpore's steps vary by a factor of two within one run, so two quantiles are shown."""
    steps = np.concatenate([report["steps"] for report in reports])
    yield from (f"{1e3 * step:.1f}" for step in np.quantile(steps, [0.5, 0.1]))
    for key, digits in (("kernels", 0), ("compile", 2), ("first", 2), ("loss", 5)):
        yield f"{np.median([report[key] for report in reports]):.{digits}f}"


@click.command()
@click.argument("networks", nargs=-1, type=click.Choice(NETWORKS))
@click.option("--rounds", default=3, help="Processes for each compiler.")
@click.option("--seconds", default=2.0, help="Of timed steps in each.")
@click.option("--worker", hidden=True)
def main(networks, rounds, seconds, worker):
    if worker:
        harness.hand_back(train(*networks, worker, seconds) | compilation())
        return
    rows = []
    for name in networks or NETWORKS:
        runs = {compiler: [] for compiler in COMPILERS}
        for compiler in [*COMPILERS] * rounds:
            arguments = name, f"--worker={compiler}", f"--seconds={seconds}"
            runs[compiler] += harness.in_own_process(__file__, *arguments)
        rows += [
            [name, compiler, *figures(reports)] for compiler, reports in runs.items() if reports
        ]
    print(harness.markdown_table(["Network", "Compiler", *COLUMNS], rows))


if __name__ == "__main__":
    main()
