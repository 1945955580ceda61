"""Times common PyTorch layers alone beside eager, forward and then forward with backward.

    python benchmarks/layers.py [--layers A,B] [--seconds S]

The two take turns in one process, and each result is checked against eager's.
"""

import argparse
import time

import torch
from harness import machine, markdown_table
from torch import nn
from torch.nn import functional as F

TOKENS, IMAGES, VOLUMES = (8, 128, 512), (8, 64, 56, 56), (2, 16, 16, 32, 32)
WORDS, LABELS = torch.randint(8000, (8, 128)), torch.randint(2000, (1024,))
GRID = torch.rand(8, 56, 56, 2) * 2 - 1


def self_attention():
    layer = nn.MultiheadAttention(512, 8, batch_first=True).eval()
    return lambda x: layer(x, x, x, need_weights=False)[0]


def lstm_cell():
    cell = nn.LSTMCell(512, 512)
    return lambda x: cell(x, (x, x))[0]


def paired(layer):
    return lambda x: layer(x, x)


# What makes the layer, and the shape of its input.
LAYERS = {
    "linear": (lambda: nn.Linear(512, 512), TOKENS),
    "bilinear": (lambda: paired(nn.Bilinear(64, 64, 32)), (512, 64)),
    "embedding": (lambda: lambda x: F.embedding(WORDS, x), (8000, 512)),
    "embedding-bag": (lambda: lambda x: F.embedding_bag(WORDS, x), (8000, 512)),
    "attention": (self_attention, TOKENS),
    "encoder": (lambda: nn.TransformerEncoderLayer(512, 8, 1024, batch_first=True).eval(), TOKENS),
    "lstm-cell": (lstm_cell, (64, 512)),
    "gru-cell": (lambda: paired(nn.GRUCell(512, 512)), (64, 512)),
    "conv1d": (lambda: nn.Conv1d(128, 128, 5, padding=2), TOKENS),
    "conv2d": (lambda: nn.Conv2d(64, 64, 3, padding=1), IMAGES),
    "conv2d-1x1": (lambda: nn.Conv2d(64, 128, 1), IMAGES),
    "conv2d-stem": (lambda: nn.Conv2d(3, 64, 7, 2, 3), (4, 3, 224, 224)),
    "depthwise": (lambda: nn.Conv2d(64, 64, 3, padding=1, groups=64), IMAGES),
    "conv3d": (lambda: nn.Conv3d(16, 16, 3, padding=1), VOLUMES),
    "transposed": (lambda: nn.ConvTranspose2d(64, 32, 4, 2, 1), IMAGES),
    "batch-norm": (lambda: nn.BatchNorm2d(64), IMAGES),
    "group-norm": (lambda: nn.GroupNorm(8, 64), IMAGES),
    "instance-norm": (lambda: nn.InstanceNorm2d(64), IMAGES),
    "layer-norm": (lambda: nn.LayerNorm(512), TOKENS),
    "rms-norm": (lambda: nn.RMSNorm(512), TOKENS),
    "local-response": (lambda: nn.LocalResponseNorm(5), IMAGES),
    "max-pool": (lambda: nn.MaxPool2d(3, 2, 1), IMAGES),
    "max-pool3d": (lambda: nn.MaxPool3d(2), VOLUMES),
    "avg-pool": (lambda: nn.AvgPool2d(2), IMAGES),
    "adaptive-avg": (lambda: nn.AdaptiveAvgPool2d(5), IMAGES),
    "adaptive-max": (lambda: nn.AdaptiveMaxPool2d(1), IMAGES),
    "nearest": (lambda: nn.Upsample(scale_factor=2), IMAGES),
    "bilinear-resize": (lambda: nn.Upsample(scale_factor=2, mode="bilinear"), IMAGES),
    "grid-sample": (lambda: lambda x: F.grid_sample(x, GRID, align_corners=False), IMAGES),
    "pixel-shuffle": (lambda: nn.PixelShuffle(2), IMAGES),
    "reflection-pad": (lambda: nn.ReflectionPad2d(2), IMAGES),
    "replication-pad": (lambda: nn.ReplicationPad2d(2), IMAGES),
    "unfold": (lambda: nn.Unfold(3, padding=1), (8, 16, 56, 56)),
    "fold": (lambda: nn.Fold((56, 56), 3, padding=1), (8, 144, 56 * 56)),
    "gelu": (nn.GELU, TOKENS),
    "prelu": (lambda: nn.PReLU(64), IMAGES),
    "glu": (nn.GLU, TOKENS),
    "softmax": (lambda: nn.Softmax(-1), TOKENS),
    "channel-softmax": (lambda: nn.LogSoftmax(1), IMAGES),
    "cross-entropy": (lambda: lambda x: F.cross_entropy(x, LABELS), (1024, 2000)),
    "binary-entropy": (
        lambda: lambda x: F.binary_cross_entropy_with_logits(x, x.sigmoid()),
        TOKENS,
    ),
    "cosine": (lambda: lambda x: F.cosine_similarity(x, x.flip(0), -1), TOKENS),
    "cumsum": (lambda: lambda x: x.cumsum(-1), TOKENS),
    "gather": (
        lambda: lambda x: x.gather(1, LABELS[:512].view(1, -1).expand(1024, -1)),
        (1024, 2000),
    ),
    "index-add": (lambda: lambda x: x.new_zeros(2000, 512).index_add(0, LABELS, x), (1024, 512)),
    "roll": (lambda: lambda x: x.roll((3, 3), (1, 2)), (8, 56, 56, 64)),
}


def stepper(layer, x, is_training):
    gradient = torch.randn_like(layer(x)) if is_training else None

    def step():
        x.grad = None
        y = layer(x)
        if is_training:
            y.backward(gradient)
        return y

    return step


def speedup(name, is_training, seconds):
    make, shape = LAYERS[name]
    layer, x = make(), torch.randn(shape, requires_grad=is_training)
    torch.compiler.reset()
    fast = torch.compile(lambda x: layer(x), backend="fusewright")
    with torch.set_grad_enabled(is_training):
        steps, best = [stepper(f, x, is_training) for f in (layer, fast)], [float("inf")] * 2
        torch.testing.assert_close(*(step() for step in steps), rtol=1e-3, atol=1e-3)
        end = time.perf_counter() + seconds
        while time.perf_counter() < end:
            for k in (0, 0, 1, 1):
                start = time.perf_counter()
                steps[k]()
                best[k] = min(best[k], time.perf_counter() - start)
    return f"{best[0] / best[1]:.2f} ({best[0] * 1e3:.2f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", default=",".join(LAYERS))
    parser.add_argument("--seconds", type=float, default=0.5)
    options = parser.parse_args()
    rows = [
        [name, *(speedup(name, is_training, options.seconds) for is_training in (False, True))]
        for name in options.layers.split(",")
    ]
    header = ["times eager's speed (eager's ms)", "forward", "with backward"]
    print(f"{machine()}\n\n{markdown_table(header, rows)}")


if __name__ == "__main__":
    main()
