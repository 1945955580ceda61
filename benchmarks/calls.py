"""What a call costs, and how two Python threads that call kernels at once share the cores.

python benchmarks/calls.py
"""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import fusewright as fw
from fusewright.system.timing import format_seconds, time_calls

ROUNDS = 15


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def built(function, *shapes):
    """A call of the function's kernel, on arrays of its own."""
    arrays = [np.random.default_rng(0).random(shape, np.float32) for shape in shapes]
    kernel = fw.build(fw.describe(function, *arrays))
    out = kernel(*arrays)
    return lambda: kernel(*arrays, out=out)


def report(label, call):
    print(f"{label:<44}{format_seconds(time_calls(call).median):>10}")


def costs():
    x = np.ones((4, 3), np.float32)
    add, out, strided = fw.build(fw.describe(lambda x, y: x + y, x, x)), (x.copy(),), x[::-1]
    report("np.add of 4 x 3, with out", lambda: np.add(x, x, out=out))
    report("the kernel, with out", lambda: add(x, x, out=out))
    report("the kernel, with a new result", lambda: add(x, x))
    report("the kernel, with an input to copy", lambda: add(x, strided))
    small = built(softmax, (32, 512))
    report("softmax of 32 x 512", small)
    with fw.num_threads(1):
        report("the same on one thread", small)


def sharing(label, first, second, calls):
    def repeat(kernels):
        for call in kernels * calls:
            call()

    def seconds(*lists):
        start = time.perf_counter()
        list(executor.map(repeat, lists))
        return time.perf_counter() - start

    with ThreadPoolExecutor(2) as executor:
        rounds = [(seconds([first, second]), seconds([first], [second])) for _ in range(ROUNDS)]
    in_turn, at_once = map(statistics.median, zip(*rounds, strict=True))
    print(f"{label:<44}{format_seconds(in_turn):>10} in turn; at once {at_once / in_turn:.2f}")


def main():
    costs()
    products = [built(lambda a, b: a @ b, (n, n), (n, n)) for n in (1536, 1536, 512)]
    sharing("two products of 1536", *products[:2], calls=1)
    sharing("a product of 512 and one of 1536", products[2], products[0], calls=1)
    for rows, calls in ((8192, 5), (256, 200)):
        pair = [built(softmax, (rows, 1024)) for _ in range(2)]
        sharing(f"{calls} softmaxes each of {rows} x 1024", *pair, calls)


if __name__ == "__main__":
    main()
