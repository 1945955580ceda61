"""Fits the polynomials of the math functions, and rewrites their `coefficients.py`.

Run `python tools/fit_polynomials.py`. It prints each fit's weighted error, in units of the
format's rounding error (2**-24 or 2**-53), of which one is worth between a half and one ULP.
"""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import mpmath as mp
import numpy as np

mp.mp.dps = 70

TARGET = Path(__file__).parents[1] / "src/fusewright/llvm/math/coefficients.py"
FORMATS = {32: np.float32, 64: np.float64}
GRID_POINTS_PER_TERM = 16
EXCHANGES = 16
ROUNDED_ONE_BY_ONE = 3  # the terms after these are too small for their rounding to matter

Real = Callable[[mp.mpf], mp.mpf]


@dataclass(frozen=True)
class Fit:
    """A polynomial P that minimises the greatest |weight * (P - function)| over an interval."""

    meaning: str
    function: Real
    weight: Real
    interval: tuple[float, float] | dict[int, tuple[float, float]]
    terms: tuple[int, int]  # for float32 and float64
    fixed: tuple[float, ...] = ()  # leading coefficients that must be exactly these


def remez(points, values, weights, powers: Sequence[int]):
    """The minimax coefficients of these powers, by exchange over a grid."""
    # A common factor moves into the weight, so that the error alternates across zero too.
    weights = [abs(w * x ** powers[0]) for x, w in zip(points, weights, strict=True)]
    values = [y / x ** powers[0] for x, y in zip(points, values, strict=True)]
    count = len(powers)
    reference = [int((k + 0.5) * len(points) / (count + 1)) for k in range(count + 1)]
    for _ in range(EXCHANGES):
        rows = [
            [points[i] ** power for power in range(count)] + [(-1) ** k / weights[i]]
            for k, i in enumerate(reference)
        ]
        *solution, _ = mp.lu_solve(rows, [values[i] for i in reference])
        errors = residuals(solution, points, values, weights)
        runs = itertools.groupby(enumerate(errors), lambda entry: entry[1] > 0)
        peaks = [max(run, key=lambda entry: abs(entry[1]))[0] for _, run in runs]
        while len(peaks) > count + 1:
            peaks.pop(0 if abs(errors[peaks[0]]) < abs(errors[peaks[-1]]) else -1)
        if peaks == reference or len(peaks) <= count:
            break
        reference = peaks
    return solution


def residuals(coefficients, points, values, weights):
    def evaluate(x):
        total = mp.mpf(0)
        for coefficient in reversed(coefficients):
            total = total * x + coefficient
        return total

    return [w * (y - evaluate(x)) for x, y, w in zip(points, values, weights, strict=True)]


def solve(fit: Fit, bits: int) -> tuple[list[np.floating], float]:
    """Coefficients and their error. When a leading one is rounded, the rest may make up for it."""
    scalar, terms = FORMATS[bits], fit.terms[bits == 64]
    low, high = fit.interval[bits] if isinstance(fit.interval, dict) else fit.interval
    size = GRID_POINTS_PER_TERM * terms
    points = [low + (high - low) * mp.sinpi(mp.mpf(k + 0.5) / size / 2) ** 2 for k in range(size)]
    values, weights = [*map(fit.function, points)], [*map(fit.weight, points)]
    done = [float(scalar(coefficient)) for coefficient in fit.fixed]
    candidates = []
    while len(done) < min(terms, ROUNDED_ONE_BY_ONE):
        left = residuals(done, points, values, [1] * size)
        rest = [float(scalar(c)) for c in remez(points, left, weights, range(len(done), terms))]
        candidates.append(
            (max(map(abs, residuals(done + rest, points, values, weights))), done + rest)
        )
        done.append(rest[0])
    error, best = min(candidates)
    return [*map(scalar, best)], float(error / float(np.finfo(scalar).epsneg))


def relative(meaning: str, function: Real, interval, terms, fixed=()) -> Fit:
    return Fit(meaning, function, lambda x: 1 / function(x), interval, terms, fixed)


def odd_tail(name: str, function: Real, limit: float, terms, slope: float = 1) -> Fit:
    """The terms from x**3 on of an odd function, as a polynomial in z = x**2."""
    return Fit(
        f"({name} - {'x' if slope == 1 else f'{slope}x'}) / x**3, in x**2",
        lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - slope) / z,
        lambda z: z * mp.sqrt(z) / function(mp.sqrt(z)),
        (0, limit**2),
        terms,
    )


def even_tail(name: str, function: Real, limit: float, terms, fixed) -> Fit:
    return Fit(
        f"({name} - 1) / x**2, in x**2",
        lambda z: (function(mp.sqrt(z)) - 1) / z,
        lambda z: z / function(mp.sqrt(z)),
        (0, limit**2),
        terms,
        fixed,
    )


# The reduced ranges, with room for a quotient that was rounded before it was made whole.
HALF_LN2, QUARTER_PI, LOG_RATIO = 0.3467, 0.81, 0.2
ERF_SATURATED = {32: 4.0, 64: 6.0}
ERF_STEP = {32: 17 / 64, 64: 13 / 32}  # fifteen steps reach the point where erf rounds to 1
ERF_TABLE_TERMS = (6, 14)
ERFC_VANISHED = {32: 10.25, 64: 27.5}
ERFC_POLE, ERFC_CENTRE = 2.5, 0.25


def erfc_offset(t):
    x = 1 / t - ERFC_POLE
    return mp.exp(-x * x) / mp.erfc(x) / mp.sqrt(mp.pi) - x


FITS = {
    "EXP": relative("exp(x)", mp.exp, (-HALF_LN2, HALF_LN2), (6, 12), fixed=(1,)),
    "EXP2": relative("2**x", lambda x: 2**x, (-0.5, 0.5), (6, 12), fixed=(1,)),
    "EXPM1": Fit(
        "(expm1(x) - x) / x**2",
        lambda x: (mp.expm1(x) - x) / x**2,
        lambda x: x**2 / mp.expm1(x),
        (-HALF_LN2, HALF_LN2),
        (5, 11),
    ),
    "SINH": odd_tail("sinh(x)", mp.sinh, HALF_LN2, (2, 5)),
    "COSH": even_tail("cosh(x)", mp.cosh, HALF_LN2, (3, 5), fixed=(0.5,)),
    "TANH": relative(
        "tanh(x) / x, in x**2",
        lambda z: mp.tanh(mp.sqrt(z)) / mp.sqrt(z),
        (0, (HALF_LN2 / 2) ** 2),
        (3, 7),
        fixed=(1,),
    ),
    "LOG": odd_tail("2 atanh(x)", lambda s: 2 * mp.atanh(s), LOG_RATIO, (3, 7), slope=2),
    "LOG_TAIL": Fit(
        "(2 atanh(x) - 2x - 2x**3 / 3) / x**5, in x**2",
        lambda z: (2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 2 - 2 * z / 3) / z**2,
        lambda z: z**2 / 2,
        (0, LOG_RATIO**2),
        (3, 8),
    ),
    "SIN": odd_tail("sin(x)", mp.sin, QUARTER_PI, (3, 6)),
    "COS": even_tail("cos(x)", mp.cos, QUARTER_PI, (4, 7), fixed=(-0.5,)),
    "ASIN": odd_tail("asin(x)", mp.asin, 0.5, (5, 12)),
    "ATAN": odd_tail("atan(x)", mp.atan, 1, (8, 20)),
    "ERF": Fit(
        "erf(x) / x - 1, in x**2, up to 1",
        lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1,
        lambda z: mp.sqrt(z) / mp.erf(mp.sqrt(z)),
        (0, 1),
        (6, 12),
    ),
    "ERF_TAIL": Fit(
        "log2(erfc(1 + x)), up to ERF_SATURATED - 1",
        lambda x: mp.log(mp.erfc(1 + x), 2),
        lambda x: mp.erfc(1 + x) + 1e-12,
        {bits: (0, end - 1) for bits, end in ERF_SATURATED.items()},
        (7, 19),
    ),
    "ERFC": Fit(
        "exp(-x**2) / (erfc(x) sqrt(pi)) - x from 0.5 on, in 1 / (x + ERFC_POLE) - ERFC_CENTRE",
        lambda u: erfc_offset(u + ERFC_CENTRE),
        lambda u: 1 / (1 / (u + ERFC_CENTRE) - ERFC_POLE + erfc_offset(u + ERFC_CENTRE)),
        {
            bits: (1 / (end + ERFC_POLE) - ERFC_CENTRE, 1 / (0.5 + ERFC_POLE) - ERFC_CENTRE)
            for bits, end in ERFC_VANISHED.items()
        },
        (9, 23),
    ),
}


def erf_piece(centre: float, step: float) -> Fit:
    interval = (-step / 2 if centre else 0, step / 2)
    fixed = () if centre else (0,)
    return relative("", lambda t: mp.erf(centre + t), interval, ERF_TABLE_TERMS, fixed)


def spell(numbers, indent: int) -> str:
    text = f"({', '.join(map(str, numbers))}),"
    return "\n".join(textwrap.wrap(text, 92 - indent, subsequent_indent=" " * (indent + 1)))


def polynomial_source(name: str, fit: Fit) -> str:
    lines = [f"# {fit.meaning}", f"{name} = {{"]
    for bits in FORMATS:
        coefficients, error = solve(fit, bits)
        print(f"{name:10} float{bits} {error:.3f}")
        lines.append(f"    {bits}: {spell(coefficients, 8)}")
    return "\n".join([*lines, "}"])


def erf_table_source() -> str:
    lines = ["# erf(k * ERF_STEP + x): a row for each power of x, a column for each k"]
    lines.append("ERF_TABLE = {")
    for bits, step in ERF_STEP.items():
        columns, errors = zip(
            *(solve(erf_piece(k * step, step), bits) for k in range(16)), strict=True
        )
        print(f"ERF_TABLE  float{bits} {max(errors):.3f}")
        rows = [" " * 8 + spell(row, 8) for row in zip(*columns, strict=True)]
        lines += [f"    {bits}: (", *rows, "    ),"]
    return "\n".join([*lines, "}"])


def constants_source() -> str:
    named = {"PI": mp.pi, "LN2": mp.ln2, "LN10": mp.ln10, "LN_SQRT_PI": mp.log(mp.pi) / 2}
    lines = [f'{name} = Fraction("{mp.nstr(+value, 60)}")' for name, value in named.items()]
    words = 20  # enough for the largest float64
    with mp.workprec(64 * words + 64):
        digits = int(mp.ldexp(2 / mp.pi, 64 * words))
    fraction = [f"0x{digits >> 64 * k & 2**64 - 1:016X}" for k in reversed(range(words))]
    return "\n".join(
        [
            *lines,
            "# The fraction of 2 / pi, in 64-bit words",
            f"TWO_OVER_PI = (\n    {spell(fraction, 3)[1:-2]},\n)",
            f"ERF_SATURATED = {ERF_SATURATED}",
            f"ERF_STEP = {ERF_STEP}",
            f"ERFC_VANISHED = {ERFC_VANISHED}",
            f"ERFC_POLE, ERFC_CENTRE = {ERFC_POLE}, {ERFC_CENTRE}",
        ]
    )


def main() -> None:
    sections = [
        '"""Written by tools/fit_polynomials.py. Keys are float widths; x**0 comes first."""',
        "from fractions import Fraction",
        "# fmt: off\n" + constants_source(),
        *(polynomial_source(name, fit) for name, fit in FITS.items()),
        erf_table_source(),
    ]
    TARGET.write_text("\n\n".join(sections) + "\n")


if __name__ == "__main__":
    main()
