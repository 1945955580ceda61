"""Times training steps in MindSpore: unfused, on AKG and on fusewright.

    python benchmarks/mindspore_steps.py [mlp] [transformer] [--rounds 3]

Run it with a Python that has MindSpore, NumPy 1.26 and `decorator`, which AKG imports.
Each run is a new process with empty caches, and the compilers take turns. Kernel compilation lasts
from the first description that MindSpore writes to the last kernel that it gets, so it includes
starting the build server.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from fusewright.mindspore.environment import variables

OURS, SETTINGS = variables(), ("MS_DEV_GRAPH_KERNEL_FLAGS", "GOMP_SPINCOUNT")
COMPILERS = {
    "unfused": [],
    "AKG": ["env", "MS_DEV_GRAPH_KERNEL_FLAGS=--opt_level=2"],
    "AKG, our settings": ["env", *(f"{key}={OURS[key]}" for key in SETTINGS if key in OURS)],
    "fusewright": [sys.executable, "-m", "fusewright", "mindspore", "--"],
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


def train(name, seconds):
    """Runs in the child, which reports through a file."""
    import mindspore as ms
    from mindspore import nn

    ms.set_context(mode=ms.GRAPH_MODE)
    ms.set_device("CPU")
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
    report = {"steps": times[WARM_UP_STEPS:], "first": times[0]}
    Path("report.json").write_text(json.dumps(report | {"loss": losses[WARM_UP_STEPS]}))


def measure(name, compiler, seconds):
    with tempfile.TemporaryDirectory() as folder:
        child = [sys.executable, __file__, name, "--child", "--seconds", str(seconds)]
        caches = {"MS_COMPILER_CACHE_PATH": folder, "FUSEWRIGHT_CACHE_DIR": f"{folder}/cache"}
        environment = os.environ | caches | {"GLOG_v": "3"}
        command = [*COMPILERS[compiler], *child]
        subprocess.run(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL, check=True)
        report = json.loads(Path(folder, "report.json").read_text())
        asked, made = (
            [path.stat().st_mtime for path in Path(folder).glob(f"**/akg_kernel_meta/*.{suffix}")]
            for suffix in ("info", "json")
        )
    assert len(asked) == len(made), f"{compiler} compiled {len(made)} of {len(asked)} kernels"
    return report | {"kernels": len(made), "compile": max(made) - min(asked) if made else 0}


def figures(reports):
    """MindSpore's steps vary by a factor of two within one run, so two quantiles are shown."""
    steps = np.concatenate([report["steps"] for report in reports])
    yield from (f"{1e3 * step:.1f}" for step in np.quantile(steps, [0.5, 0.1]))
    for key, digits in (("kernels", 0), ("compile", 2), ("first", 2), ("loss", 5)):
        yield f"{np.median([report[key] for report in reports]):.{digits}f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("networks", nargs="*", metavar="|".join(NETWORKS))
    parser.add_argument("--rounds", type=int, default=3, help="processes for each compiler")
    parser.add_argument("--seconds", type=float, default=2, help="of timed steps in each")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        train(*arguments.networks, arguments.seconds)
        return
    print("| Network | Compiler |", " | ".join(COLUMNS), "|")
    print("|---" * (2 + len(COLUMNS)) + "|")
    for name in arguments.networks or NETWORKS:
        runs = {compiler: [] for compiler in COMPILERS}
        for compiler in [*COMPILERS] * arguments.rounds:
            runs[compiler].append(measure(name, compiler, arguments.seconds))
        for compiler, reports in runs.items():
            print(f"| {name} | {compiler} |", " | ".join(figures(reports)), "|", flush=True)


if __name__ == "__main__":
    main()
