"""Instructions that compute one register from others. Each takes a `Step`, and gives the result."""

import ctypes
import operator

import ml_dtypes
import numpy as np

TYPES = {
    f"{letter}{8 * size}": np.dtype(f"{kind}{size}")
    for letter, kind in zip("busf", "uuif", strict=True)
    for size in (1, 2, 4, 8)
    if (letter, size) != ("f", 1)
}
TYPES["bf16"] = np.dtype(ml_dtypes.bfloat16)
_ROUNDINGS = {"rzi": np.trunc, "rni": np.rint, "rmi": np.floor, "rpi": np.ceil}


def _library_fma(name, type):
    function = ctypes.CFUNCTYPE(type, type, type, type)((name, ctypes.CDLL("libm.so.6")))
    return np.frompyfunc(function, 3, 1)


_FMA = {"f32": _library_fma("fmaf", ctypes.c_float), "f64": _library_fma("fma", ctypes.c_double)}


def _plain(function):
    def execute(step):
        assert set(step.modifiers[:-1]) <= {"rn", "lo", "NaN"}
        if step.type.endswith("16x2"):
            pairs = [step.get(x, "u32").view(TYPES[step.type[:-2]]) for x in step.sources]
            return function(*pairs).view(np.uint32)
        return _canonical(function(*step.values()))

    return execute


def _canonical(x):
    """Arithmetic gives one NaN, whatever the sign and payload of its operands."""
    if x.dtype in (np.float16, np.float32):
        return np.where(np.isnan(x), np.abs(np.array(-1, f"i{x.itemsize}").view(x.dtype)), x)
    return x


def _multiply(step):
    kind, (a, b), bits = step.modifiers[0], map(step.get, step.sources[:2]), step.bits
    wide = f"{step.type[0]}{2 * bits}"
    if kind == "wide":
        product = a.astype(TYPES[wide]) * b
    elif kind == "hi":
        product = (a.astype(object) * b.astype(object) >> bits).astype(a.dtype)
    else:
        assert kind in ("lo", "rn"), "ptxas may contract a product with no rounding mode"
        product = _canonical(a * b)
    if step.name == "mad":
        product += step.get(step.sources[2], wide if kind == "wide" else step.type)
    return product


def _add(step):
    sign = operator.add if step.name.startswith("add") else operator.sub
    takes_carry = step.name.endswith("c")
    if "cc" not in step.modifiers and not takes_carry:
        return _plain(sign)(step)
    a, b = (step.get(x, f"u{step.bits}").astype(object) for x in step.sources)
    exact = sign(a, b + step.get("%carry", "u8").astype(object) if takes_carry else b)
    step.put("%carry", (exact >> step.bits & 1).astype(np.uint8))
    return (exact % (1 << step.bits)).astype(np.uint64)


def _divide(a, b):
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _extremum(step):
    passing, ignoring = {"min": (np.minimum, np.fmin), "max": (np.maximum, np.fmax)}[step.name]
    result = _plain(passing if "NaN" in step.modifiers else ignoring)(step)
    if step.type[0] != "f":
        return result
    a, b = step.values()
    return np.where((a == 0) & (b == 0), -(-a + -b) if step.name == "min" else a + b, result)


def _shift(step):
    """The count has 32 bits, and is clamped to the width."""
    x, count = step.get(step.sources[0]), step.get(step.sources[1], "u32")
    count = np.minimum(count, step.bits).astype(x.dtype)
    return x << count if step.name == "shl" else x >> count


def _funnel_shift(step):
    direction, mode, _ = step.modifiers
    low, high, count = (x.astype(np.uint64) for x in step.values())
    both, count = high << 32 | low, count % 32 if mode == "wrap" else np.minimum(count, 32)
    return (both << count >> 32 if direction == "l" else both >> count).astype(np.uint32)


def _extract_bits(step):
    x, start, length = step.values()
    return x << step.bits - start - length >> step.bits - length


def _permute(step):
    assert step.modifiers == ["b32"]
    a, b, selectors = step.values()
    nibbles = selectors[:, None] >> np.arange(0, 16, 4)
    chosen = np.take_along_axis(np.stack([a, b], 1).view(np.int8), nibbles & 7, 1)
    return np.where(nibbles & 8, chosen >> 7, chosen).view(np.uint32).ravel()


def _compare(step):
    (test, _), (a, b) = step.modifiers, step.values()
    unordered = (a != a) | (b != b)
    if test in ("nan", "num"):
        return unordered == (test == "nan")
    return np.where(unordered, test.endswith("u"), getattr(operator, test[:2])(a, b))


def _select(step):
    *sides, condition = step.sources
    return np.where(step.get(condition, "pred"), *map(step.get, sides))


def _convert(step):
    *rounding, target, _ = step.modifiers
    values = step.values()
    if target.endswith("x2"):
        halves = [_canonical(x.astype(TYPES[target[:-2]])) for x in values[::-1]]
        return np.stack(halves, 1).view(np.uint32).ravel()
    (x,), dtype = values, TYPES[target]
    if rounding not in ([], ["rn"]):
        x = _ROUNDINGS[".".join(rounding)](x)
    if x.dtype.kind != "f" or dtype.kind == "f":
        return _canonical(x.astype(dtype))
    least, most = (dtype.type(end) for end in (np.iinfo(dtype).min, np.iinfo(dtype).max))
    return np.select([x != x, x <= least, x >= most], [dtype.type(0), least, most], x.astype(dtype))


ARITHMETIC = {
    **dict.fromkeys(["add", "addc", "sub", "subc"], _add),
    **dict.fromkeys(["mul", "mad"], _multiply),
    **dict.fromkeys(["min", "max"], _extremum),
    **dict.fromkeys(["shl", "shr"], _shift),
    "fma": lambda step: _canonical(_FMA[step.type](*step.values()).astype(TYPES[step.type])),
    "div": _plain(_divide),
    "rem": _plain(np.fmod),
    "rcp": _plain(np.reciprocal),
    "sqrt": _plain(np.sqrt),
    "neg": _plain(np.negative),
    "abs": _plain(np.abs),
    "copysign": lambda step: np.copysign(*step.values()[::-1]),
    "and": _plain(np.bitwise_and),
    "or": _plain(np.bitwise_or),
    "xor": _plain(np.bitwise_xor),
    "not": _plain(np.invert),
    "popc": _plain(lambda x: np.unpackbits(x[:, None].view(np.uint8), axis=1).sum(1)),
    "shf": _funnel_shift,
    "bfe": _extract_bits,
    "prmt": _permute,
    "setp": _compare,
    "selp": _select,
    "cvt": _convert,
}
