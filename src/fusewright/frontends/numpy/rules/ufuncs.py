"""Ufuncs, Python's operators, and the other functions that work element by element."""

from __future__ import annotations

import builtins
import functools
import math
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusewright.frontends.numpy import scalars
from fusewright.frontends.numpy.lazy import Lazy, is_lazy
from fusewright.frontends.numpy.rules import common, formulas
from fusewright.frontends.numpy.rules.common import NO_VALUE, element_type, require, rule
from fusewright.frontends.numpy.rules.masks import on_selections
from fusewright.frontends.numpy.scalars import is_host_number
from fusewright.frontends.numpy.trace import RULES, TAKE_EMPTY_ARRAYS, Trace
from fusewright.graph.dtypes import DType
from fusewright.graph.nodes import Node, apply, cast, where
from fusewright.operators import arithmetic

OPERATORS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": np.power,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "neg": np.negative,
    "pos": np.positive,
    "abs": np.absolute,
    "invert": np.invert,
}


def elementwise(
    trace: Trace,
    formula: formulas.Formula,
    operands: Sequence[Any],
    dtypes: Sequence[DType],
) -> tuple[list[Node], Any]:
    """The formula's results, and their order. Their axes are in that order too."""
    order = common.order_of(trace, operands)
    nodes = [common.node(trace, x, dtype) for x, dtype in zip(operands, dtypes, strict=True)]
    results = formula(*(common.arranged(x, order) for x in trace.sizes.broadcast(nodes)))
    return list(results) if isinstance(results, tuple) else [results], order


@on_selections
def call_ufunc(
    ufunc: Any,
    formula: formulas.Formula,
    model: Callable[..., Any],
    trace: Trace,
    *inputs: Any,
    out: Any = None,
    where: Any = True,
    **options: Any,
) -> Any:
    """`model` is the ufunc, or the operator that stands for it and may treat some cases apart."""
    require(options.keys() <= {"dtype", "casting"}, "`order`, `subok` or `signature`")
    require(len(inputs) == ufunc.nin, "this number of operands")
    operands = [common.operand(trace, x) for x in inputs]
    outs = [None if x is None else trace.lazy(x) for x in out or [None] * ufunc.nout]
    require(where is True or all(map(is_lazy, outs)), "`where` without `out`")
    require(ufunc.nout == 1 or where is True, "`where` for two results")

    def on_samples(*samples: Any) -> Any:
        results = model(*samples, **options)
        return results[0] if ufunc.nout > 1 else results

    dtype = common.result_type(trace, on_samples, *operands)
    loop = _loop_types(trace, ufunc, operands, dtype)
    if dtype.kind == "b" and len(set(loop)) > 1:
        formula = formulas.of_mixed_signs(formula)
    if ufunc is np.power and is_host_number(operands[1]):
        formula = _power(model, operands[0], operands[1], dtype)
    elif ufunc is np.power and dtype.kind == "i":
        trace.refuse_if(common.node(trace, operands[1], loop[1]) < 0)
    values, order = elementwise(trace, formula, operands, loop)
    if ufunc.nout > 1:
        results = [trace.new(value, order, scalar=True) for value in values]
        return _delivered_both(trace, results, out or (None, None))
    value, target = _rounded(values[0], element_type(dtype)), outs[0]
    if target is None:
        return trace.new(value, order, scalar=True)
    require(np.can_cast(dtype, target.dtype, options.get("casting", "same_kind")), "this cast")
    common.assign(trace, target, common.restored(value, order), where)
    return out[0]


def _delivered_both(trace: Trace, results: list[Lazy], out: tuple[Any, Any]) -> tuple[Any, ...]:
    if out[1] is not None:  # it must not be refused once the first is written
        second = trace.lazy(out[1])
        fits = (second.dtype, second.shape) == (results[1].dtype, results[1].shape)
        require(fits and trace.place(second).is_writable and not second._is_scalar, "this `out`")
    return tuple(common.delivered(trace, *pair) for pair in zip(results, out, strict=True))


def _rounded(x: Node, dtype: DType) -> Node:
    """NumPy rounds to float16 after every step, which a kernel does only at a cast."""
    return cast(arithmetic.widen(x), dtype)


def _loop_types(trace: Trace, ufunc: Any, operands: list[Any], result: Any) -> list[DType]:
    name = ufunc.__name__
    if name.startswith("logical"):
        return [DType.bool] * ufunc.nin
    if name == "ldexp":
        return [element_type(result), DType.int64]
    if result.kind != "b" and name != "bitwise_count":
        return [element_type(result)] * ufunc.nin
    joint = common.result_type(trace, np.result_type, *operands)
    kinds = [np.asarray(common.sample(x)).dtype.kind for x in operands]
    is_outside = (type(scalars.current(x)) is int and not _fits(x, joint) for x in operands)
    is_computed = any(is_lazy(x) and x._kind is int for x in operands) and joint.kind != "f"
    if (joint.kind == "b" and name == "bitwise_count") or is_computed or any(is_outside):
        joint = np.promote_types(joint, np.int64)
    if joint.kind == "f" and "f" not in kinds:  # no type holds both, yet they compare exactly
        return [DType.uint64 if kind == "u" else DType.int64 for kind in kinds]
    return [element_type(joint)] * ufunc.nin


def _fits(number: Any, dtype: np.dtype[Any]) -> bool:
    return dtype.kind not in "iu" or bool(np.iinfo(dtype).min <= number <= np.iinfo(dtype).max)


def _power(model: Callable[..., Any], base: Any, exponent: Any, dtype: Any) -> formulas.Formula:
    """For an exponent that is a number."""
    require(dtype.kind == "f" or exponent >= 0, "a negative power of an integer")
    if exponent == 2:
        return lambda x, _: x * x
    if exponent == 0.5 and is_lazy(base) and base.dtype.kind == "f":
        # NumPy takes some of these as square roots, which differ at -0 and at -inf.
        probe = np.full((2,) * min(base.ndim, 1), -np.inf, base.dtype)
        with np.errstate(invalid="ignore"):
            found = model(probe[()] if base._is_scalar else probe, scalars.current(exponent))
        if np.isnan(found).all():
            return lambda x, _: apply("sqrt", x)
    return formulas.NUMPY["power"]


def _operator(ufunc: Any, model: Callable[..., Any], trace: Trace, *inputs: Any) -> Any:
    is_sequence = any(type(x) in (list, tuple) for x in inputs)
    require(not is_sequence or not any(is_lazy(x) and x._is_scalar for x in inputs), "a sequence")
    return call_ufunc(ufunc, formulas.NUMPY[ufunc.__name__], model, trace, *inputs)


def _in_place(ufunc: Any, model: Callable[..., Any], trace: Trace, x: Lazy, y: Any) -> Any:
    out = None if x._is_scalar else (x,)
    return call_ufunc(ufunc, formulas.NUMPY[ufunc.__name__], model, trace, x, y, out=out)


def _outer(ufunc: Any, trace: Trace, a: Any, b: Any, **options: Any) -> Any:
    a, b = trace.lazy(a), trace.lazy(b)
    return ufunc(a[(..., *[None] * b.ndim)], b, **options)


def register(ufunc: Any, formula: formulas.Formula) -> None:
    RULES[ufunc] = functools.partial(call_ufunc, ufunc, formula, ufunc)
    TAKE_EMPTY_ARRAYS.add(ufunc)
    RULES[ufunc.outer] = functools.partial(_outer, ufunc)


def register_scipy() -> None:
    """SciPy is never imported for this: a program that uses it has done so."""
    special = sys.modules.get("scipy.special")
    if special is not None and getattr(special, "erf", None) not in RULES:
        for name, formula in formulas.SCIPY.items():
            if isinstance(ufunc := getattr(special, name, None), np.ufunc):
                register(ufunc, formula)


def _register_numpy() -> None:
    core = sys.modules[np.empty.__self__.__name__]  # type: ignore[attr-defined]
    for name, formula in formulas.NUMPY.items():
        if hasattr(core, name):
            register(getattr(core, name), formula)
    for name, ufunc in OPERATORS.items():
        model = getattr(operator, f"__{name}__")
        RULES[model] = functools.partial(_operator, ufunc, model)
        TAKE_EMPTY_ARRAYS.add(model)
        if name in scalars.ARITHMETIC:
            in_place = getattr(operator, f"__i{name}__")
            rule(in_place, takes_empty=True)(functools.partial(_in_place, ufunc, model))
    RULES[divmod] = functools.partial(_operator, np.divmod, divmod)


_register_numpy()


@rule(np.where, takes_empty=True)
def _where(trace: Trace, *operands: Any) -> Any:
    return np.nonzero(*operands) if len(operands) == 1 else choose(trace, *operands)


@on_selections
def choose(trace: Trace, condition: Any, x: Any, y: Any, /) -> Lazy:
    operands = [common.operand(trace, value) for value in (condition, x, y)]
    dtype = element_type(common.result_type(trace, np.result_type, *operands[1:]))
    for k in (1, 2):
        if dtype.is_integer and type(scalars.current(operands[k])) is int:
            operands[k] = scalars.compute(_as_chosen, operands[k], dtype.numpy.type(0))
    (value,), order = elementwise(trace, where, operands, [DType.bool, dtype, dtype])
    return trace.new(value, order)


def _as_chosen(number: int, other: np.generic) -> Any:
    """Unlike a ufunc, `where` may wrap a number that the other operand's type cannot hold."""
    return np.where(True, number, other).astype(other.dtype)[()]


@rule(np.clip)
def clip_function(
    trace: Trace,
    a: Any,
    a_min: Any = NO_VALUE,
    a_max: Any = NO_VALUE,
    out: Any = None,
    **named: Any,
) -> Any:
    require((a_min is NO_VALUE) == (a_max is NO_VALUE), "only one of `a_min` and `a_max`")
    bounds = {} if a_min is NO_VALUE else {"min": a_min, "max": a_max}
    return clip(trace, a, out=out, **bounds, **named)


@rule("clip")
def clip(
    trace: Trace, a: Any, min: Any = None, max: Any = None, out: Any = None, **named: Any
) -> Any:
    least, greatest = min, max
    a, outs = trace.lazy(a), None if out is None else (out,)
    if a.dtype.kind in "iu" and not common.PROMOTES_BY_VALUE:
        # Where NumPy accepts a bound that lies beyond the type's range, it ignores it.
        np.clip(*map(common.sample, (a, least, greatest)))
        limits = np.iinfo(a.dtype)
        if type(scalars.current(least)) is int:
            least = scalars.compute(builtins.max, least, limits.min)
        if type(scalars.current(greatest)) is int:
            greatest = scalars.compute(builtins.min, greatest, limits.max)
    require(least is not None or greatest is not None, "clipping to no bound")
    if least is None or greatest is None:
        bounded = np.minimum if least is None else np.maximum
        return RULES[bounded](trace, a, greatest if least is None else least, out=outs, **named)
    return RULES[_CLIP](trace, a, least, greatest, out=outs, **named)


_CLIP = next(ufunc for ufunc in RULES if isinstance(ufunc, np.ufunc) and ufunc.__name__ == "clip")


@rule(np.round, np.around, "round")
def round_to(trace: Trace, a: Lazy, decimals: Any = 0, out: Any = None) -> Any:
    places = operator.index(decimals)
    require(a.dtype != bool, "rounding bools")
    model = np.ones(1, a.dtype)
    if out is None and model.round(places) is model:  # as some releases of NumPy have it
        return a
    if a.dtype == np.float16 and places:
        scale: Any = np.float16(10.0 ** abs(places))
        rounded = np.rint(a * scale) / scale if places > 0 else np.rint(a / scale) * scale
        return common.delivered(trace, rounded, out)
    (value,), order = elementwise(
        trace, lambda x: arithmetic.round_to(x, places), [a], [element_type(a.dtype)]
    )
    return common.delivered(trace, trace.new(value, order, scalar=True), out)


@rule(np.nan_to_num)
def replace_nan(
    trace: Trace, x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    result: Any = np.copy(x)
    if x.dtype.kind == "f":
        limits = np.finfo(x.dtype)
        np.copyto(result, nan, where=np.isnan(x))
        np.copyto(result, limits.max if posinf is None else posinf, where=x == math.inf)
        np.copyto(result, limits.min if neginf is None else neginf, where=x == -math.inf)
    result = common.delivered(trace, result, None if copy else x)
    return result if x.ndim else result[()]


rule(np.isposinf)(lambda trace, x: x == math.inf)
rule(np.isneginf)(lambda trace, x: x == -math.inf)


@rule(np.fix)
def toward_zero(trace: Trace, x: Lazy) -> Any:
    require(x.dtype.kind == "f" and x.ndim, "this type")
    return np.trunc(x)


@rule(np.isclose)
def is_close(
    trace: Trace, a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False
) -> Any:
    a, b = common.operand(trace, a), common.operand(trace, b) * 1.0
    close = ((abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b)) | (a == b)
    return close | (np.isnan(a) & np.isnan(b)) if equal_nan else close


@rule(np.allclose)
def are_close(trace: Trace, *args: Any, **named: Any) -> Lazy:
    return trace.scalar(trace.read(np.all(is_close(trace, *args, **named))), bool)


@rule(np.array_equal)
def are_equal(trace: Trace, a1: Any, a2: Any) -> Lazy:
    a, b = trace.lazy(a1), trace.lazy(a2)
    trace.sizes.conform(trace.read(a), b._shape)
    return trace.scalar(trace.read(np.all(a == b)), bool)


@rule(np.sinc)
def sinc(trace: Trace, x: Any) -> Any:
    require(x.dtype.kind == "f" and x.ndim, "this type")
    angle = math.pi * x
    return np.where(angle == 0, 1, np.sin(angle) / angle)


@rule(np.select)
def select_first(trace: Trace, condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    choices = [common.operand(trace, x) for x in (*choicelist, default)]
    dtype = common.result_type(trace, np.result_type, *choices)
    require(len(condlist) and all(x.dtype == bool for x in condlist), "this condition")
    *choices, result = (trace.new(common.node(trace, x, element_type(dtype))) for x in choices)
    for condition, choice in reversed(list(zip(condlist, choices, strict=True))):
        result = choose(trace, condition, choice, result)
    return result


@rule(np.result_type)
def promote(trace: Trace, *operands: Any) -> Any:
    return common.result_type(trace, np.result_type, *operands)


@rule(np.imag, "imag")
def imaginary_part(trace: Trace, val: Lazy) -> Any:
    require(val._kind, "the imaginary part of a real array")
    return val._kind(0) if val._kind is not bool else 0  # type: ignore[misc]


@rule(np.iscomplexobj)
def is_complex(trace: Trace, x: Lazy) -> bool:
    return x.dtype.kind == "c"
