"""Seeded random descriptions, each evaluated in plain NumPy while it is written.

Values are small whole numbers, so any order of evaluation gives the same bits. Nothing here uses
the compiler's graph or its interpreter.
"""

import contextlib
import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tests.support.evaluating import DTYPES, FLOATS, LARGEST, PANELS, Builder, Unsuitable, need
from tests.support.random_graphs import EXTENTS


def truncated(x, y):
    return (x - np.fmod(x, y)) // y


BINARY = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply}
BINARY |= {"Maximum": np.maximum, "Minimum": np.minimum}
DIVISIONS = {"FloorDiv": np.floor_divide, "Mod": np.fmod, "FloorMod": np.mod}
UNARY = {"Abs": np.abs, "Neg": np.negative, "Sign": np.sign, "Square": np.square}
ORDERS = {"GT": np.greater, "GE": np.greater_equal, "LT": np.less, "LE": np.less_equal}
COMPARISONS = {"Equal": np.equal, "NotEqual": np.not_equal, "Less": np.less}
COMPARISONS |= {"GreaterEqual": np.greater_equal}


def binary(s, x):
    name, function = s.pick(BINARY)
    if s.chance(0.25):
        return s.op(name, function(x.value, x.value.dtype.type(2)), x, 2)
    a, b = s.random.sample([x, s.partner(x)], 2)
    return s.op(name, function(a.value, b.value), a, b)


def unary(s, x):
    name, function = s.pick(UNARY)
    return s.op(name, function(x.value), x)


def divide(s, x):
    if x.dtype in FLOATS:
        name, function = s.pick(DIVISIONS)
        y = s.given(s.rng.choice([-3, -2, 1, 2, 5], x.shape[-1:]), x.dtype)
    else:
        name, function = s.pick(DIVISIONS | {"Div": truncated, "RealDiv": truncated})
        y = s.partner(x)
    return s.op(name, function(x.value, y.value), x, y)  # NumPy too gives 0 for an integer over 0


def halve(s, x):
    need(x.dtype in FLOATS)
    half = s.op("RealDiv", x.value / 2, x, 2)
    name, function = s.pick({"Round": np.round, "Floor": np.floor, "Cast": np.trunc})
    return s.op(name, function(half.value), half, dtype="int32" if name == "Cast" else None)


def power(s, x):
    squared = s.op("Pow", x.value**2, x, 2)
    return s.op("Sqrt", np.abs(x.value), squared) if x.dtype in FLOATS else squared


def add_all(s, x):
    terms = [x, *(s.input(x.shape, x.dtype) for _ in range(s.pick([1, 2, 4])))]
    return s.op("AddN", sum(term.value for term in terms), *terms)


def cast(s, x):
    return s.converted(s.converted(x, bool) if s.chance(0.2) else x, s.pick(DTYPES))


def condition(s, x):
    (name, function), y = s.pick(COMPARISONS), s.partner(x)
    c = s.op(name, function(x.value, y.value), x, y, dtype=bool)
    if s.chance(0.3):
        name, function = s.pick({"LogicalAnd": np.logical_and, "LogicalOr": np.logical_or})
        d = s.input(x.shape[-1:], bool, 0, 2)
        c = s.op(name, function(c.value, d.value), c, d)
    if s.chance(0.2):
        s.pool.append(c)
    return s.op("LogicalNot", ~c.value, c) if s.chance(0.2) else c


def select(s, x):
    y, z = s.partner(x), s.partner(x)
    if s.chance(0.3):
        order, holds = s.pick(ORDERS)
        return s.op(f"Select{order}", np.where(holds(x.value, y.value), z.value, 0), x, y, z, 0)
    c = condition(s, x)
    return s.op("Select", np.where(c.value, y.value, z.value), c, y, z, dtype=x.dtype)


def reduce(s, x, keep=False):
    name, function = s.pick([("Sum", np.sum)] * 2 + [("Max", np.max), ("Min", np.min)])
    if s.chance(0.15):
        name, function = s.pick({"Any": np.any, "All": np.all})
        x = condition(s, x)
    elif s.chance(0.1):
        name, function, x = "Prod", np.prod, s.op("Sign", np.sign(x.value), x)
    axes = [k - s.pick([0, x.rank]) for k in range(x.rank) if s.chance(0.5)]
    keep = keep or s.chance(0.5)
    value = function(x.value, tuple(axes) or None, keepdims=keep)
    return s.op(f"Reduce{name}", value, x, stated={"axis": axes}, keep_dims=keep)


def normalise(s, x):
    s.pool.append(s.converted(s.tamed(reduce(s, x, keep=True)), x.dtype))
    return s.op("Sub", x.value - s.pool[-1].value, x, s.pool[-1])


def position(s, x):
    (name, function), axis = s.pick({"Argmax": np.argmax, "Argmin": np.argmin}), s.axis(x)
    return s.op(name, function(x.value, axis), x, dtype="int32", axis=axis)


def scan(s, x):
    axis, exclusive, reverse = s.axis(x), s.chance(0.5), s.chance(0.5)
    flip = (lambda a: np.flip(a, axis)) if reverse else np.asarray
    sums = flip(np.cumsum(flip(x.value), axis, x.value.dtype)) - x.value * exclusive
    return s.op("CumSum", sums, x, stated={"axis": axis}, exclusive=exclusive, reverse=reverse)


def transpose(s, x):
    order = s.random.sample(range(x.rank), x.rank)
    return s.op("Transpose", x.value.transpose(order), x, stated={"perm": order})


def reshape(s, x):
    start = s.pick(range(x.rank))
    stop = s.random.randint(start + 1, x.rank)
    size = math.prod(x.shape[start:stop])
    factor = s.pick(n for n in EXTENTS if size % n == 0)
    middle = s.pick([[size], [size // factor, factor], [factor, size // factor]])
    return s.reshaped(x, [*x.shape[:start], *middle, *x.shape[stop:]])


def broadcast(s, x):
    axis = s.pick(range(-x.rank - 1, x.rank + 1))
    x = s.op("ExpandDims", np.expand_dims(x.value, axis), x, stated={"axis": axis})
    shape = list(x.shape)
    shape[axis] = s.pick(EXTENTS[:14])
    return s.op("BroadcastTo", np.broadcast_to(x.value, shape), x, stated={"shape": shape})


def tile(s, x):
    counts = [s.pick([1, 1, 2, 3]) for _ in range(x.rank + s.chance(0.2))]
    return s.op("Tile", np.tile(x.value, counts), x, stated={"multiples": counts})


def concat(s, x):
    axis, shape = s.axis(x), list(x.shape)
    shape[axis] = s.pick(EXTENTS[:12])
    parts = s.random.sample([x, s.input(shape, x.dtype), s.tamed(unary(s, x))], s.pick([2, 3]))
    return s.op("Concat", np.concatenate([part.value for part in parts], axis), *parts, axis=axis)


def pad(s, x):
    head, tail = ([s.pick([0, 0, 1, 3]) for _ in x.shape] for _ in range(2))
    if s.chance(0.3):
        kept = tuple(slice(max(n - cut, 0)) for n, cut in zip(x.shape, tail, strict=True))
        return s.op("UnPadAkg", x.value[kept], x, tail=tail)
    fill = s.pick([0, 2])
    value = np.pad(x.value, list(zip(head, tail, strict=True)), constant_values=fill)
    return s.op("PadAkg", value, x, head=head, tail=tail, pad_val=fill)


def strided_slice(s, x):
    first = s.pick([0, 0, s.pick(range(x.rank))])
    key = [...] * (first > 0)
    for n in x.shape[first : x.rank if first else s.random.randint(1, x.rank)]:
        key += [None] * s.chance(0.1)
        bounds = [s.pick([None, s.random.randint(-n - 2, n + 2)]) for _ in range(2)]
        part = slice(*bounds, s.pick([1, 1, 1, 2, 3, -1, -2]))
        key.append(part if range(n)[part] and s.chance(0.85) else s.pick(range(-n, n)))
    parts = [k if isinstance(k, slice) else slice(k if isinstance(k, int) else 0, 0) for k in key]
    flags = {
        "begin_mask": [part.start is None for part in parts],
        "end_mask": [part.stop is None for part in parts],
        "ellipsis_mask": [k is ... for k in key],
        "new_axis_mask": [k is None for k in key],
        "shrink_axis_mask": [isinstance(k, int) for k in key],
    }
    masks = {name: sum(bit << k for k, bit in enumerate(bits)) for name, bits in flags.items()}
    rows = [(part.start or 0, part.stop or 0, part.step or 1) for part in parts]
    stated = dict(zip(("begin", "end", "strides"), np.transpose(rows).tolist(), strict=True))
    return s.op("StridedSlice", x.value[tuple(key)], x, stated=stated, **masks)


def indices(s, shape, size, fixed=False):
    """Some are out of range. Also gives them with `size` in place of those."""
    at = s.input(shape, s.pick(["int32", "int64"]), -1, np.add(size, 1), fixed)
    return at, np.where(at.value < 0, size, at.value)


def gather(s, x):
    axis = s.axis(x)
    at, safe = indices(s, s.random.choices(EXTENTS[:12], k=s.pick([1, 2])), x.shape[axis])
    value = np.insert(x.value, x.shape[axis], 0, axis).take(safe, axis)
    return s.op("Gather", value, x, at, stated={"axis": axis})


def address(s, x):
    depth = s.random.randint(1, x.rank)
    at, safe = indices(s, [s.pick(EXTENTS[:14]), depth], x.shape[:depth], fixed=True)
    wide = np.pad(x.value, [(0, int(k < depth)) for k in range(x.rank)])
    if s.chance(0.5):
        return s.op("GatherNd", wide[tuple(safe.T)], x, at)
    updates = s.input([len(safe), *x.shape[depth:]], x.dtype)
    np.add.at(wide, tuple(safe.T), updates.value)
    return s.op("TensorScatterAdd", wide[tuple(map(slice, x.shape))], x, at, updates)


def segment_sum(s, x):
    depth, count = s.random.randint(1, x.rank), s.pick(EXTENTS[:12])
    at, safe = indices(s, x.shape[:depth], count)
    sums = np.zeros((count + 1, *x.shape[depth:]), x.value.dtype)
    np.add.at(sums, safe, x.value)
    return s.op("UnsortedSegmentSum", sums[:-1], x, at, stated={"num_segments": count})


def one_hot(s, x):
    at, depth, axis = s.converted(x, "int32"), s.pick(EXTENTS[:12]), s.pick(range(-1, x.rank))
    value = np.moveaxis(np.where(at.value[..., None] == np.arange(depth), 3, 1), -1, axis)
    return s.op("OneHot", value, at, 3, 1, dtype=x.dtype, depth=depth, axis=axis)


def matmul(s, x):
    a, flips = s.with_rank(x, max(x.rank, 2)), [s.chance(0.4), s.chance(0.4)]
    left = a.value.swapaxes(-1, -2) if flips[0] else a.value
    batch, depth, width = s.pick([a.shape[:-2], ()]), left.shape[-1], s.pick(EXTENTS[:19])
    need(a.value.size * width <= 100 * LARGEST and math.prod(batch) * depth * width <= LARGEST)
    right, packs = s.rng.integers(-3, 4, (*batch, depth, width)), s.chance(0.25)
    stored = right.swapaxes(-1, -2) if flips[1] else right
    if packs:
        panels = np.split(right, range(PANELS[s.feature], width, PANELS[s.feature]), -1)
        stored = np.concatenate([p.reshape(*batch, -1) for p in panels], -1).reshape(stored.shape)
    bias = [s.input([width], x.dtype)] if s.chance(0.3) else []
    value = left @ right.astype(left.dtype) + (bias[0].value if bias else 0)
    settings = {"transpose_a": flips[0], "transpose_b": flips[1], "pack_b": packs}
    return s.op("BatchMatMul", value, a, s.given(stored, x.dtype), *bias, **settings)


def blocked(array, axis, size):
    """The axis is cut into blocks, whose inside becomes the last axis."""
    padded = np.pad(array, [(0, -n % size * (k == axis)) for k, n in enumerate(array.shape)])
    blocks = np.split(padded, padded.shape[axis] // size, axis)
    return np.moveaxis(np.stack(blocks, axis), axis + 1, -1)


def windows(image, kernel, widths, strides, dilations=(1, 1), fill=0):
    """Of NCHW, as N, C, OH, OW, KH, KW."""
    padded = np.pad(image, [(0, 0), (0, 0), *widths], constant_values=fill)
    spans = [(k - 1) * step + 1 for k, step in zip(kernel, dilations, strict=True)]
    need(all(np.less_equal(spans, padded.shape[2:])))
    steps = [slice(None, None, step) for step in (*strides, *dilations)]
    return sliding_window_view(padded, spans, (2, 3))[:, :, *steps]


def convolve(s, x):
    x, layout = s.with_rank(x, 4), s.pick(["NCHW", "NHWC"])
    order = [layout.index(letter) for letter in "NCHW"]
    image, back = x.value.transpose(order), np.argsort(order)
    groups = s.pick([1, *(n for n in (1, 2, 3, image.shape[1]) if image.shape[1] % n == 0)])
    kernel, strides, dilations = ([s.pick(n) for _ in "HW"] for n in ([1, 2, 3], [1, 2], [1, 1, 2]))
    widths = s.rng.integers(0, 2, (2, 2))
    shape = groups * s.pick([1, 2, 5, 16]), image.shape[1] // groups, *kernel
    need(image.size * shape[0] // groups <= 20 * LARGEST)
    w = s.input(np.take(shape, back), x.dtype)
    seen = np.split(windows(image, kernel, widths, strides, dilations), groups, 1)
    pairs = zip(seen, np.split(w.value.transpose(order), groups), strict=True)
    value = np.concatenate([np.einsum("nchwyx,ocyx->nohw", *pair) for pair in pairs], 1)
    settings = {"stride": [1, 1, *strides], "dilation": dilations, "groups": groups}
    settings |= {"pad_list": widths.ravel().tolist(), "data_format": layout}
    return s.op("Conv2D", value.transpose(back), x, w, **settings)


def pool(s, x):
    x = s.with_rank(s.converted(x, s.pick(FLOATS)), 4)
    kernel, strides = ([s.pick(n) for _ in "HW"] for n in ([2, 2, 4], [1, 2, 3]))
    widths = s.rng.integers(0, 2, (2, 2))
    settings = {"kernel_size": kernel, "strides": strides, "pad": widths.T.ravel().tolist()}
    if s.chance(0.5):
        value = windows(x.value, kernel, widths, strides, fill=-np.inf).max((4, 5))
        return s.op("Pool2D", value, x, pool_type="max", **settings)
    value = windows(x.value, kernel, widths, strides).mean((4, 5))
    mean = s.op("Pool2D", value, x, pool_type="avg", **settings)
    return s.op("Floor", np.floor(value), mean)


def layout(s, x):
    if s.chance(0.5):
        x, size = s.with_rank(x, 4), s.pick([2, 4, 8, 16])
        formats = {"src_format": "NCHW", "dst_format": f"NCHW{size}c"}
        return s.op("LayoutTransform", blocked(x.value, 1, size), x, **formats)
    x = s.with_rank(x, max(x.rank, 2))
    value = blocked(blocked(x.value, x.rank - 2, 16), x.rank - 1, 16).swapaxes(-3, -4)
    formats = {"src_format": "DefaultFormat", "dst_format": "FRACTAL_NZ"}
    return s.op("TransData", value, x, fixed=True, **formats)


def sparse(s, x):
    dense = s.with_rank(x, 2)
    height, width = dense.shape
    name = s.pick(["CSRMM", "CSRMul", "CSRGather", "CSRReduceSum"])
    shape = (s.pick(EXTENTS[:16]), height) if name == "CSRMM" else (height, width)
    rows, columns = np.nonzero(s.rng.random(shape) < s.pick([0.05, 0.5]))
    need(len(rows))
    pointers = s.given(np.searchsorted(rows, range(shape[0] + 1)), "int32")
    structure, values = (pointers, s.given(columns, "int32")), s.input([len(rows)], x.dtype)
    matrix = np.zeros(shape, x.value.dtype)
    matrix[rows, columns] = values.value
    if name == "CSRMM":
        return s.op(name, matrix @ dense.value, *structure, values, dense, dtype=x.dtype)
    if name == "CSRReduceSum":
        return s.op(name, matrix.sum(1, keepdims=True), *structure, values, dtype=x.dtype, axis=1)
    if name == "CSRGather":
        return s.op(name, dense.value[rows, columns], *structure, dense, dtype=x.dtype)
    scaled = (matrix * dense.value)[rows, columns]
    return s.op(name, scaled, *structure, values, dense, dtype=x.dtype)


def assign(s, x):
    alike = [y for y in s.inputs if y in s.pool and (y.shape, y.dtype) == (x.shape, x.dtype)]
    target = s.pick(alike) if alike else s.input(x.shape, x.dtype)
    if s.chance(0.5):
        passed = s.pick(s.pool)
        result = s.op("InplaceAssign", passed.value, target, x, passed, dtype=passed.dtype)
    else:
        result = target
        s.fakes[s.op("Assign", np.zeros(1), target, x)] = target
    target.value = x.value
    return result


MOVES = [binary] * 6 + [unary, reduce, normalise, transpose, reshape, assign, cast, select] * 2
MOVES += [divide, halve, power, add_all, position, scan, broadcast, tile, concat, pad]
MOVES += [strided_slice, gather, address, segment_sum, one_hot, matmul, convolve, pool]
MOVES += [layout, sparse]


def random_description(seed):
    """The description, its arguments, its results, and what the arguments hold afterwards.

    A fake result is the position of the argument that it stands for.
    """
    s, shape = Builder(seed), [LARGEST + 1]
    while math.prod(shape) > LARGEST:
        shape = s.random.choices(EXTENTS, k=s.pick([1, 2, 2, 2, 3, 3, 4, 4]))
    s.pool.append(s.input(shape, s.pick(DTYPES)))
    for _ in range(s.random.randint(1, 10)):
        x = s.pool[-1] if s.chance(0.7) else s.pick(s.pool)
        with contextlib.suppress(Unsuitable), np.errstate(all="ignore"):
            x = s.converted(x, s.pick(DTYPES)) if x.dtype == bool else s.tamed(x)
            s.pool.append(s.pick(MOVES)(s, x))
    outputs = [s.pool[-1], *(x for x in [*s.pool[1:], *s.fakes] if s.chance(0.25))]
    results = [
        s.inputs.index(s.fakes[x]) if x in s.fakes else x.value.astype(x.dtype) for x in outputs
    ]
    description = s.writer.finish(*(x.desc for x in outputs))
    return description, s.arguments, results, [x.value.astype(x.dtype) for x in s.inputs]
