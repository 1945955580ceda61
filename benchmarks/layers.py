"""Times common PyTorch layers alone beside eager, forward and then forward with backward.

    python benchmarks/layers.py [--layers A,B] [--seconds S] [--dtype bfloat16] [--channels-last]
                                [--dynamic] [--backend eager]

The two take turns in one process, and each result and gradient is checked against eager's.
`--backend eager` shows what Dynamo's own work on each call costs.
"""

import argparse
import ctypes
import platform
import statistics
import time
from functools import partial

import torch
from harness import machine, markdown_table
from torch import nn
from torch.nn import functional as F

torch.manual_seed(0)
TOKENS, IMAGES, VOLUMES = (8, 128, 512), (8, 64, 56, 56), (2, 16, 16, 32, 32)
HEADS, TABLE, ROWS, SCORES = (8, 8, 128, 64), (8000, 512), (1024, 512), (1024, 2000)
WORDS, LABELS = torch.randint(8000, (8, 128)), torch.randint(2000, (1024,))
PICKS, COLUMNS = torch.randint(2000, ROWS), torch.randint(512, (1024,))
EDGES, OFFSETS = torch.randint(10000, (2, 50000)), torch.randint(8192, (256,)).sort().values
OFFSETS[0] = 0
ITEMS, SHARES = torch.randint(50000, (8192,)), torch.rand(8192)
GRID, MASK = torch.rand(8, 56, 56, 2) * 2 - 1, torch.rand(8, 1, 128, 128) < 0.8
STILL = torch.stack(torch.meshgrid(*[torch.linspace(-1, 1, 224)] * 2, indexing="xy"), -1)
PIXEL_LABELS = torch.randint(21, (8, 64, 64))


class Calling(nn.Module):
    """`function(layer, x)`, as a module whose type and layout can be changed."""

    def __init__(self, layer, function):
        super().__init__()
        self.layer, self.function = layer, function

    def forward(self, x):
        return self.function(self.layer, x)


def self_attention():
    layer = nn.MultiheadAttention(512, 8, batch_first=True).eval()
    return Calling(layer, lambda layer, x: layer(x, x, x, need_weights=False)[0])


def encoder():
    """With a ReLU, an input that rounds to the other side of 0 would change a whole gradient."""
    return nn.TransformerEncoderLayer(512, 8, 1024, activation="gelu", batch_first=True).eval()


def lstm_cell():
    return Calling(nn.LSTMCell(512, 512), lambda cell, x: cell(x, (x, x))[0])


def paired(layer):
    return Calling(layer, lambda layer, x: layer(x, x))


def attend(x, **options):
    return F.scaled_dot_product_attention(x, x, x, **options)


def ragged_bags(x):
    return F.embedding_bag(ITEMS, x, OFFSETS, mode="sum", per_sample_weights=SHARES.to(x.dtype))


def messages(x):
    """A step of a graph network."""
    return torch.zeros_like(x).index_add(0, EDGES[1], x[EDGES[0]])


def segments(x, reducer):
    """As graph libraries spell it, with an index for each element."""
    index = LABELS[:, None].expand_as(x)
    return x.new_zeros(2000, 512).scatter_reduce(0, index, x, reducer, include_self=False)


def sample_grid(x):
    return F.grid_sample(x, GRID.to(x.dtype), align_corners=False)


def warp(x):
    """A colour image, moved by a flow that needs a gradient too."""
    return F.grid_sample(x, STILL + 0.03 * x[:, :2].permute(0, 2, 3, 1), align_corners=True)


# What makes the layer, and the shape of its input.
LAYERS = {
    "linear": (lambda: nn.Linear(512, 512), TOKENS),
    "bilinear": (lambda: paired(nn.Bilinear(64, 64, 32)), (512, 64)),
    "embedding": (lambda: lambda x: F.embedding(WORDS, x), TABLE),
    "embedding-bag": (lambda: lambda x: F.embedding_bag(WORDS, x), TABLE),
    "attention": (self_attention, TOKENS),
    "encoder": (encoder, TOKENS),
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
    "grid-sample": (lambda: sample_grid, IMAGES),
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
    "cross-entropy": (lambda: lambda x: F.cross_entropy(x, LABELS), SCORES),
    "binary-entropy": (
        lambda: lambda x: F.binary_cross_entropy_with_logits(x, x.sigmoid()),
        TOKENS,
    ),
    "cosine": (lambda: lambda x: F.cosine_similarity(x, x.flip(0), -1), TOKENS),
    "cumsum": (lambda: lambda x: x.cumsum(-1), TOKENS),
    "gather": (
        lambda: lambda x: x.gather(1, LABELS[:512].view(1, -1).expand(1024, -1)),
        SCORES,
    ),
    "index-add": (lambda: lambda x: x.new_zeros(2000, 512).index_add(0, LABELS, x), ROWS),
    "roll": (lambda: lambda x: x.roll((3, 3), (1, 2)), (8, 56, 56, 64)),
    "ragged-bags": (lambda: ragged_bags, (50000, 64)),
    "max-bags": (lambda: lambda x: F.embedding_bag(WORDS, x, mode="max"), TABLE),
    "masked-attention": (lambda: partial(attend, attn_mask=MASK), HEADS),
    "causal-attention": (lambda: partial(attend, is_causal=True), HEADS),
    "grouped": (lambda: nn.Conv2d(64, 64, 3, padding=1, groups=8), IMAGES),
    "dilated": (lambda: nn.Conv2d(64, 64, 3, padding=2, dilation=2), IMAGES),
    "strided": (lambda: nn.Conv2d(64, 128, 3, 2, 1), IMAGES),
    "patches": (lambda: nn.Conv2d(3, 384, 16, 16), (4, 3, 224, 224)),
    "depthwise-7x7": (lambda: nn.Conv2d(64, 64, 7, padding=3, groups=64), IMAGES),
    "depthwise1d": (lambda: nn.Conv1d(128, 128, 31, padding=15, groups=128), TOKENS),
    "depthwise-strided": (lambda: nn.Conv2d(64, 64, 3, 2, 1, groups=64), IMAGES),
    "transposed1d": (lambda: nn.ConvTranspose1d(128, 64, 8, 4, 2), TOKENS),
    "batch-norm1d": (lambda: nn.BatchNorm1d(512), ROWS),
    "normalise": (lambda: partial(F.normalize, dim=1), IMAGES),
    "max-pool1d": (lambda: nn.MaxPool1d(2), TOKENS),
    "avg-pool-3x3": (lambda: nn.AvgPool2d(3, 1, 1), IMAGES),
    "wide-max-pool": (lambda: nn.MaxPool2d(5, 1, 2), (8, 256, 20, 20)),
    "global-avg": (lambda: nn.AdaptiveAvgPool2d(1), IMAGES),
    "bicubic": (lambda: nn.Upsample(scale_factor=2, mode="bicubic"), IMAGES),
    "trilinear": (lambda: nn.Upsample(scale_factor=2, mode="trilinear"), VOLUMES),
    "odd-resize": (lambda: nn.Upsample((75, 75), mode="bilinear", align_corners=True), IMAGES),
    "odd-nearest": (lambda: nn.Upsample((75, 75)), IMAGES),
    "warp": (lambda: warp, (4, 3, 224, 224)),
    "pixel-unshuffle": (lambda: nn.PixelUnshuffle(2), IMAGES),
    "channel-shuffle": (lambda: nn.ChannelShuffle(4), IMAGES),
    "zero-pad": (lambda: nn.ZeroPad2d(2), IMAGES),
    "circular-pad": (lambda: nn.CircularPad2d(2), IMAGES),
    "relu": (nn.ReLU, IMAGES),
    "mish": (nn.Mish, IMAGES),
    "dropout": (lambda: nn.Dropout(0.1), TOKENS),
    "masked-fill": (lambda: lambda x: x.masked_fill(MASK, -1e4), (8, 8, 128, 128)),
    "triangle": (lambda: torch.tril, (8, 8, 128, 128)),
    "concatenate": (lambda: lambda x: torch.cat([x, x[:, :32]], 1), IMAGES),
    "stack": (lambda: lambda x: torch.stack(x.chunk(2, -1), -1), IMAGES),
    "repeat-heads": (lambda: lambda x: x.repeat_interleave(4, 1), HEADS),
    "index-rows": (lambda: lambda x: x.index_select(0, WORDS.flatten()), TABLE),
    "index-columns": (lambda: lambda x: x[:, LABELS], SCORES),
    "gather-each": (lambda: lambda x: x.gather(1, PICKS), SCORES),
    "scatter-add": (lambda: lambda x: x.new_zeros(SCORES).scatter_add(1, PICKS, x), ROWS),
    "index-put": (lambda: lambda x: x.index_put((COLUMNS,), x, accumulate=True), ROWS),
    "messages": (lambda: messages, (10000, 64)),
    "segment-sum": (lambda: partial(segments, reducer="sum"), ROWS),
    "segment-max": (lambda: partial(segments, reducer="amax"), ROWS),
    "smoothed-entropy": (lambda: lambda x: F.cross_entropy(x, LABELS, label_smoothing=0.1), SCORES),
    "pixel-entropy": (lambda: lambda x: F.cross_entropy(x, PIXEL_LABELS), (8, 21, 64, 64)),
    "huber": (lambda: lambda x: F.smooth_l1_loss(x[:4], x[4:]), IMAGES),
    "variance": (lambda: lambda x: x.var((0, 2, 3)), IMAGES),
    "row-max": (lambda: lambda x: x.max(-1).values, SCORES),
    "top-k": (lambda: lambda x: x.topk(5).values, SCORES),
}
RANDOM = {"dropout"}  # whose numbers differ from eager's
NO_HALVES = {"local-response", "grid-sample", "warp"}  # eager refuses them, or gets them wrong


def stepper(layer, x, gradient):
    def step():
        x.grad = None
        y = layer(x)
        if gradient is not None:
            y.backward(gradient)
        return y, x.grad

    return step


def check(ours, eager):
    for actual, expected in zip(ours, eager, strict=True):
        if expected is not None:
            share = 1e-4 if expected.dtype.itemsize >= 4 else 5e-2
            most = share * expected.abs().max().item()
            torch.testing.assert_close(actual, expected, rtol=0, atol=most)


def measure(name, is_training, options):
    """The best seconds of eager and of the compiled layer."""
    make, shape = LAYERS[name]
    layer, dtype = make(), getattr(torch, options.dtype)
    x = torch.randn(shape, dtype=dtype)
    if isinstance(layer, nn.Module):
        layer.to(dtype)
    if options.channels_last and x.ndim in (4, 5):
        layout = torch.channels_last if x.ndim == 4 else torch.channels_last_3d
        x = x.contiguous(memory_format=layout)
    x.requires_grad_(is_training)
    torch.compiler.reset()
    fast = torch.compile(lambda x: layer(x), backend=options.backend, dynamic=options.dynamic)
    with torch.set_grad_enabled(is_training):
        gradient = torch.randn_like(layer(x)) if is_training else None
        steps, best = [stepper(f, x, gradient) for f in (layer, fast)], [float("inf")] * 2
        if name not in RANDOM:
            check(steps[1](), steps[0]())
        steps[1]()
        end = time.perf_counter() + options.seconds
        while time.perf_counter() < end or float("inf") in best:
            for k in (0, 0, 1, 1):
                start = time.perf_counter()
                steps[k]()
                best[k] = min(best[k], time.perf_counter() - start)
    return best


def keep_freed_pages():
    """Otherwise glibc now and then returns a result's pages, and faulting them in again takes
    many times as long as the layer, for either side."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def main():
    keep_freed_pages()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", default=",".join(LAYERS))
    parser.add_argument("--seconds", type=float, default=0.5)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--channels-last", action="store_true")
    parser.add_argument("--dynamic", action="store_true")
    parser.add_argument("--backend", default="fusewright")
    options = parser.parse_args()
    times = {
        name: [measure(name, is_training, options) for is_training in (False, True)]
        for name in options.layers.split(",")
        if name not in NO_HALVES or getattr(torch, options.dtype).itemsize >= 4
    }
    rows = [
        [name, *(f"{eager / ours:.2f} ({eager * 1e3:.2f})" for eager, ours in pairs)]
        for name, pairs in times.items()
    ]
    columns = zip(*times.values(), strict=True)
    means = [statistics.geometric_mean(eager / ours for eager, ours in x) for x in columns]
    rows.append(["geometric mean", *(f"{mean:.2f}" for mean in means)])
    header = ["times eager's speed (eager's ms)", "forward", "with backward"]
    print(f"{machine()}\n\n{markdown_table(header, rows)}")


if __name__ == "__main__":
    main()
