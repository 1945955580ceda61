"""Times token generation with a language model from Hugging Face, and says where the time goes.

    python benchmarks/decoding.py HuggingFaceTB/SmolLM2-135M-Instruct --type bfloat16

The parts of a token's time are medians. The kernels' rate of reading weights is compared with that
of a plain sum over as many bytes, which runs between the generations.
"""

import argparse
import functools
import itertools
import statistics
import time
from collections import defaultdict

import torch
import transformers

from fusewright.frontends.torch.launch import Launches
from fusewright.frontends.torch.program import Program

PROMPTS, NEW_TOKENS, ROUNDS = (106, 50), 32, 5


def load(name, kind):
    dtype = torch.bfloat16 if kind == "bfloat16" else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    if kind == "int8":
        from torchao import quantization

        quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    return model


def weight_bytes(model):
    """Of the matrices that a step reads whole. It takes only one row of an embedding."""
    layers = (x for x in model.modules() if not isinstance(x, torch.nn.Embedding))
    weights = (x for layer in layers for x in layer.parameters(recurse=False) if x.ndim == 2)
    return sum(getattr(x, "qdata", x).nbytes for x in weights)


def record(owner, name, spans):
    """Makes each call of a method add its start and its length to `spans`."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def recorded(*args, **kwargs):
        start = time.perf_counter()
        result = method(*args, **kwargs)
        spans.append((start, time.perf_counter() - start))
        return result

    setattr(owner, name, recorded)


def seconds_of(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--type", choices=["float32", "bfloat16", "int8"], default="float32")
    options = parser.parse_args()
    torch.manual_seed(0)
    model = load(options.model, options.type)
    model.forward = torch.compile(model.forward, backend="fusewright")

    def generate():
        for length in PROMPTS:
            counts = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
            model.generate(torch.randint(1000, (1, length)), do_sample=False, **counts)

    generate()
    size, spans = weight_bytes(model), defaultdict(list)
    for owner, name in ((model, "forward"), (Program, "__call__"), (Launches, "__call__")):
        record(owner, name, spans[owner])
    # Two arrays take turns, so that no sum finds the end of its own in the cache.
    arrays, passes, sums = torch.ones(2, size // 4), [], []
    for _ in range(ROUNDS):
        passes.append(seconds_of(generate))
        sums += [seconds_of(arrays[k % 2].sum) for k in range(8)]

    starts = [start for start, _ in spans[model]]
    token = statistics.median(b - a for a, b in itertools.pairwise(starts))
    forward, program, kernels = (statistics.median(x for _, x in own) for own in spans.values())
    parts = {
        "generate()": token - forward,
        "Dynamo": forward - program,
        "our Python": program - kernels,
        "the native call": kernels,
    }
    print(", ".join(f"{name} {1e3 * seconds:.2f} ms" for name, seconds in parts.items()))
    whole = len(PROMPTS) * NEW_TOKENS / statistics.median(passes)
    print(f"{1 / token:.0f} tokens a second, or {whole:.0f} with the prompts")
    share = statistics.median(sums) / kernels
    print(f"{size / 1e6:.0f} MB at {size / kernels / 1e9:.0f} GB/s: {share:.2f} of a sum's rate")


if __name__ == "__main__":
    main()
