"""Arguments that are hard for the math functions, and the error of their results in ULP."""

import mpmath
import numpy as np
from scipy import special

from fusewright.graph.dtypes import DType
from fusewright.graph.primitives import PRIMITIVES

from .harness import all_pairs, extremes, random_bits

# The bounds that docs/numbers.md promises, in ULP.
_BY_BOUND = {
    1.0: ("cbrt",),
    1.5: ("hypot", "log10", "acos"),
    2.0: ("pow", "expm1", "log", "log1p", "sin", "cos", "atan", "atan2", "sinh"),
    2.5: ("exp", "exp2", "asin", "cosh", "asinh", "acosh", "atanh", "erf"),
    3.0: ("log2", "tan", "tanh", "erfc"),
}
BOUNDS = {name: bound for bound, names in _BY_BOUND.items() for name in names}


def _spread(rng, dtype, count):
    """Every magnitude, the everyday ones more densely, the neighbours of 1, and overflow's edge."""
    info = np.finfo(dtype.numpy)
    signs = rng.choice([-1, 1], count)
    edges = np.log(float(info.max)), np.log(float(info.tiny)), info.maxexp, info.minexp
    return [
        random_bits(rng, dtype, count),
        signs * 2 ** rng.uniform(-30, 45, count),
        *(rng.uniform(-limit, limit, count) for limit in (1, 2, 6, 30, 1.1 * info.maxexp)),
        signs * (1 + rng.choice([-1, 1], count) * 2 ** rng.uniform(-info.nmant, -1, count)),
        signs * rng.choice(edges, count) * rng.uniform(0.999, 1.001, count),
        np.rint(2 ** rng.uniform(0, 42, count)) * (np.pi / 2),
    ]


def arguments(name, dtype, count, seed=0):
    rng = np.random.default_rng(seed)
    with np.errstate(all="ignore"):
        x = np.concatenate([part.astype(dtype.numpy) for part in _spread(rng, dtype, count)])
        if PRIMITIVES[name].arity == 1:
            return [np.concatenate([extremes(dtype), x])]
        if name == "pow":  # exponents that take the result anywhere in range, and whole ones
            y = rng.uniform(-1.1, 1.1, len(x)) * np.finfo(dtype.numpy).maxexp / np.log2(abs(x))
            y = np.where(x < 0, np.rint(y), y)
        else:
            y = x * rng.uniform(-3, 3, len(x))
        y = np.where(rng.random(len(x)) < 0.3, rng.permutation(x), y).astype(dtype.numpy)
    return [np.concatenate(parts) for parts in zip(all_pairs(extremes(dtype)), (x, y), strict=True)]


def _long_erf(name, x):
    """NumPy has no error function, and SciPy's has no long double."""
    values = getattr(special, name)(x).astype(np.longdouble)
    with mpmath.workprec(80):
        for k in np.flatnonzero((abs(x) < 28) & (x != 0)):
            values[k] = np.longdouble(mpmath.nstr(getattr(mpmath, name)(float(x[k])), 24))
    return values


def reference(name, operands):
    """The result in a wider type: float64 for float32, and long double for float64."""
    single = DType.of(operands[0].dtype) is DType.float32
    with np.errstate(all="ignore"):
        wide = [x.astype(np.float64 if single else np.longdouble) * 1 for x in operands]
        if name in ("erf", "erfc"):
            return getattr(special, name)(*wide) if single else _long_erf(name, *operands)
        return PRIMITIVES[name].meaning(*wide)


def ulp_errors(actual, exact):
    """Infinite where a NaN, an infinity or a sign is wrong, that of a zero included."""
    info = np.finfo(actual.dtype)
    with np.errstate(all="ignore"):
        rounded = exact.astype(actual.dtype)
        exponent = np.frexp(np.maximum(abs(exact), info.tiny))[1]
        errors = abs(actual - exact) / np.ldexp(exact.dtype.type(1), exponent - 1 - info.nmant)
        errors[(actual == rounded) & np.isinf(actual)] = 0
        errors[np.isnan(errors) | (np.signbit(actual) != np.signbit(exact))] = np.inf
        errors[np.isnan(actual) & np.isnan(exact)] = 0
    return errors.astype(np.float64)
