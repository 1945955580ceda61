"""Measures whole PyTorch models: time a call, time to the first result, and peak memory.

    python benchmarks/models.py [--models A,B] [--engines A,B] [--memory]

Each engine has its own process and empty caches, and its results are checked against eager's.
`--memory` gives the peak of resident memory during a warm step, above that of the idle process.
"""

import argparse
import copy
import ctypes
import gc
import re
import time
from pathlib import Path

from harness import hand_back, in_own_process, machine, markdown_table

from fusewright.system.timing import time_calls

SMALL_BERT = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
SMALL_LLAMA = {"hidden_size": 512, "num_hidden_layers": 4, "intermediate_size": 1408}
BASIC_RESNET = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
# An architecture of Hugging Face's, its settings, and the shape of its tokens or images.
MODELS = {
    "bert": ("bert", SMALL_BERT, (8, 128)),
    "gpt2": ("gpt2", {"n_layer": 3}, (1, 512)),
    "llama": ("llama", SMALL_LLAMA | {"num_attention_heads": 8}, (2, 128)),
    "vit": ("vit", SMALL_BERT | {"num_attention_heads": 6}, (2, 3, 224, 224)),
    "resnet50": ("resnet", {}, (1, 3, 224, 224)),
    "mobilenet": ("mobilenet_v2", {}, (1, 3, 224, 224)),
    "train-bert": ("bert", SMALL_BERT, (8, 128)),
    "train-gpt2": ("gpt2", {"n_layer": 3}, (2, 128)),
    "train-resnet18": ("resnet", BASIC_RESNET, (8, 3, 128, 128)),
}
ENGINES = ("eager", "fusewright", "fusewright-frozen", "inductor")
_TOLERANCE = 1e-3
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # of glibc's mallopt


def prepared(name):
    import torch
    import transformers

    torch.manual_seed(0)
    kind, settings, shape = MODELS[name]
    config = transformers.AutoConfig.for_model(kind, vocab_size=4096, use_cache=False, **settings)
    model = transformers.AutoModel.from_config(config).eval()
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):  # fresh statistics would let values vanish
            layer.train().momentum = None
    x = torch.randint(4096, shape) if len(shape) == 2 else torch.randn(shape)
    with torch.no_grad():
        model(x)
    return model.eval(), x


def stepper(name, engine, model, x):
    """A function that runs one step, and gives its results or gradients."""
    import torch

    is_training = name.startswith("train")
    torch.set_grad_enabled(is_training)

    def call(x):
        return model(x).last_hidden_state

    if engine == "inductor":
        call = torch.compile(call, options={"freezing": not is_training})
    elif engine != "eager":
        call = torch.compile(call, backend="fusewright", options={"freeze": "frozen" in engine})

    def step():
        model.zero_grad()
        states = call(x)
        if not is_training:
            return [states]
        states.sin().mean().backward()
        return [weight.grad for weight in model.parameters() if weight.grad is not None]

    return step


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def peak_memory(model, step):
    """Scratch memory that fusewright keeps between calls is released first, so that it counts."""
    from fusewright.runtime.results import release_memory

    model.zero_grad()
    gc.collect()
    release_memory()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    idle = megabytes("VmRSS")
    step()
    step()
    return megabytes("VmHWM") - idle


def error(got, expected):
    differences = sum((a - b).square().sum() for a, b in zip(got, expected, strict=True))
    return (differences / sum(b.square().sum() for b in expected)).sqrt()


def measure(name, engine, is_memory):
    if is_memory:  # freed tensors leave at once, so that resident memory is live memory
        for setting in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX):
            ctypes.CDLL(None).mallopt(setting, 1 << 16)
    model, x = prepared(name)
    start = time.perf_counter()
    step = stepper(name, engine, model, x)
    results = step()
    first = time.perf_counter() - start
    if error(results, stepper(name, "eager", model, x)()) > _TOLERANCE:
        # Rounding can flip a ReLU or a maximum in eager too, so float64 decides.
        exact = stepper(
            name, "eager", copy.deepcopy(model).double(), x.double() if x.ndim > 2 else x
        )
        assert error(results, exact()) <= _TOLERANCE, f"{engine} is wrong on {name}"
    del results
    if is_memory:
        hand_back(f"{peak_memory(model, step):.0f}")
    else:
        hand_back(f"{time_calls(step, 2).median * 1e3:.1f} ({first:.1f})")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", default=",".join(MODELS))
    parser.add_argument("--engines", default=",".join(ENGINES))
    parser.add_argument("--memory", action="store_true")
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        measure(*options.one, options.memory)
        return
    engines, flags, rows = options.engines.split(","), ["--memory"] * options.memory, []
    for name in options.models.split(","):
        rows.append([name])
        for engine in engines:
            applies = not (name.startswith("train") and "frozen" in engine)
            results = in_own_process(__file__, "--one", name, engine, *flags) if applies else []
            rows[-1].append(results[0] if results else "-")
    unit = "peak MiB" if options.memory else "ms a step (s to the first)"
    print(f"{machine()}\n\n{markdown_table([unit, *engines], rows)}")


if __name__ == "__main__":
    main()
