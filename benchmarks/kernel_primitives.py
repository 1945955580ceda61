"""Times single operations at which NumPy is hard to beat, since nothing can be fused."""

import click
import harness
import numpy as np

import fusewright as fw
from fusewright.system.timing import format_seconds, time_calls


def any_true(mask):
    return mask.any()


def argmax(x):
    return x.argmax()


def sine(x):
    return np.sin(x)


def cumsum(x):
    return x.cumsum()


def mask_with_true_at(place, length=20_000_000):
    mask = np.full(length, False)
    mask[place : place + 1] = True
    return mask


def cases():
    random = np.random.default_rng(0)
    yield "`any` of 20 million, the first true", any_true, mask_with_true_at(0)
    yield "`any` of 20 million, true after a tenth", any_true, mask_with_true_at(2_000_000)
    yield "`any` of 20 million, none true", any_true, mask_with_true_at(20_000_000)
    yield "`argmax` of 3 million float32", argmax, random.random(3_000_000, np.float32)
    angles = np.linspace(2e5, 4e5, 1_000_000, dtype=np.float32)
    yield "`sin` of a million float32 above 200,000", sine, angles
    yield "`cumsum` of 4 million float32", cumsum, random.random(4_000_000, np.float32)
    yield "`cumsum` of 4 million int64", cumsum, random.integers(0, 100, 4_000_000)


def row(name, function, array):
    compiled = fw.jit(function, strict=True)
    np.testing.assert_allclose(compiled(array), function(array), rtol=1e-3, atol=1e-6)
    ours, theirs = (time_calls(lambda f=f: f(array), 0.1).median for f in (compiled, function))
    return [name, format_seconds(ours), format_seconds(theirs), f"{theirs / ours:.1f}"]


@click.command(help=__doc__)
def main():
    header = ["Operation", "fusewright", "NumPy", "NumPy's time over ours"]
    table = harness.markdown_table(header, [row(*case) for case in cases()])
    text = f"{table}\n\nMeasured on {harness.machine()}."
    click.echo(text)


if __name__ == "__main__":
    main()
