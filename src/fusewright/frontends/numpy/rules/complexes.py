"""NumPy's functions on complex operands, as formulas over their real and imaginary parts."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusewright.frontends.numpy.complexes import DTYPES, Complex, is_complex, paired, parts
from fusewright.frontends.numpy.graph_breaks import GraphBreak
from fusewright.frontends.numpy.lazy import Arraylike, is_lazy
from fusewright.frontends.numpy.rules import common, ufuncs
from fusewright.frontends.numpy.rules.common import element_type, require
from fusewright.frontends.numpy.rules.creation import array
from fusewright.frontends.numpy.rules.masks import on_selections
from fusewright.frontends.numpy.scalars import OUT_OF_PLACE, current, is_host_number
from fusewright.frontends.numpy.trace import EXTENSIONS, Trace, name_of
from fusewright.frontends.numpy.trees import leaves, map_leaves
from fusewright.graph.dtypes import DType
from fusewright.graph.nodes import Node, apply
from fusewright.operators import complex_numbers
from fusewright.operators.arithmetic import equal, isfinite, isinf, isnan, not_equal

_MOST_MULTIPLICATIONS = 100  # NumPy takes a whole power below this by multiplying


_FORMULAS: dict[Any, Callable[..., Node | tuple[Node, Node]]] = {
    np.add: lambda a, b, c, d: (a + c, b + d),
    np.subtract: lambda a, b, c, d: (a - c, b - d),
    np.multiply: complex_numbers.multiply,
    np.divide: complex_numbers.divide,
    np.power: lambda a, b, c, d: complex_numbers.exponential(
        *complex_numbers.multiply(*complex_numbers.logarithm(a, b), c, d)
    ),
    np.negative: lambda a, b: (-a, -b),
    np.positive: lambda a, b: (a, b),
    np.conjugate: lambda a, b: (a, -b),
    np.square: lambda a, b: complex_numbers.multiply(a, b, a, b),
    np.absolute: lambda a, b: apply("hypot", a, b),
    np.angle: lambda a, b: apply("atan2", b, a),
    np.exp: complex_numbers.exponential,
    np.log: complex_numbers.logarithm,
    np.sin: lambda a, b: (apply("sin", a) * apply("cosh", b), apply("cos", a) * apply("sinh", b)),
    np.cos: lambda a, b: (apply("cos", a) * apply("cosh", b), -apply("sin", a) * apply("sinh", b)),
    np.sqrt: complex_numbers.square_root,
    np.equal: lambda a, b, c, d: equal(a, c) & equal(b, d),
    np.not_equal: lambda a, b, c, d: not_equal(a, c) | not_equal(b, d),
    np.isnan: lambda a, b: isnan(a) | isnan(b),
    np.isinf: lambda a, b: isinf(a) | isinf(b),
    np.isfinite: lambda a, b: isfinite(a) & isfinite(b),
}
_UFUNC_OF = {getattr(operator, f"__{name}__"): ufunc for name, ufunc in ufuncs.OPERATORS.items()}
_UFUNC_OF |= {"conj": np.conjugate, "conjugate": np.conjugate}
# These act on each part of their first argument alike. The first kind may give views.
_MOVING = (
    *(operator.getitem, "T", "transpose", "reshape", "swapaxes", "squeeze", "diagonal", "copy"),
    *(np.transpose, np.reshape, np.swapaxes, np.moveaxis, np.squeeze, np.expand_dims, np.flip),
    *(np.diagonal, np.broadcast_to, np.copy, np.roll, np.repeat, np.tile, np.tril, np.triu),
    *("flatten", "repeat", "take", np.take, np.concatenate, np.stack, np.hstack, np.vstack),
    *("sum", "mean", "cumsum", "trace", np.sum, np.mean, np.cumsum, np.trace, np.diag),
)
_PRODUCTS = (operator.matmul, np.matmul, np.dot, "dot", np.inner, np.outer, np.vdot, np.tensordot)
_MAKERS: tuple[Any, ...] = (np.zeros, np.empty, np.ndarray, np.ones, np.eye, np.identity)
_MAKERS += (np.zeros_like, np.empty_like, np.ones_like)
_MEASURES = (np.shape, np.ndim, np.size, np.iscomplexobj, np.result_type)


def _is_complex_type(x: Any) -> bool:
    is_name = isinstance(x, np.dtype) or (type(x) is type and issubclass(x, complex | np.number))
    is_name |= type(x) is str and x in ("complex", "complex64", "complex128", "c8", "c16")
    return is_name and np.dtype(x) in DTYPES


def _apply(trace: Trace, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    given = list(leaves((tuple(args), kwargs)))
    if not any(is_complex(x) or _is_complex_type(x) for x in given) or function in _MEASURES:
        return NotImplemented
    if function in _MAKERS:
        return _made(trace, function, args, kwargs)
    if function in ("astype", np.asarray, np.array) and isinstance(args[0], Arraylike):
        return _converted(trace, function, *args, **kwargs)
    if function in _MOVING:
        require(kwargs.keys() <= {"axis", "axes", "keepdims", "k", "shift"}, "this option")
        require(not any(map(_is_complex_type, given)), "`dtype`")
        return _on_each_part(trace, function, args[0], args[1:], kwargs)
    if function is np.linalg.norm and len(args) == 1 and kwargs.keys() <= {"axis", "keepdims"}:
        real, imaginary = parts(trace, args[0])
        return np.sqrt(np.sum(real * real + imaginary * imaginary, **kwargs))
    if function in _FORMULAS and kwargs.keys() == {"out"}:
        return _assign(trace, kwargs["out"][0], _elementwise(trace, function, args))
    require(not kwargs, "this option for complex numbers")
    if function is np.array and len(args) == 1 and type(args[0]) in (list, tuple):
        dtype = np.result_type(*(np.asarray(common.sample(x)).dtype for x in given))
        both = (map_leaves(lambda x, k=k: parts(trace, x)[k], args[0]) for k in (0, 1))  # type: ignore[misc]
        real, imaginary = (array(trace, x, np.finfo(dtype).dtype) for x in both)
        return _alike(trace, real, imaginary, None)
    if function in ("real", "imag", np.real, np.imag):
        part = parts(trace, args[0])[name_of(function) == "imag"]
        return trace.scalar(trace.read(part), part._kind) if part._kind else part[...]
    if function is operator.setitem:
        return _store(trace, *args)
    if function in OUT_OF_PLACE:
        return _assign(trace, args[0], trace.dispatch(OUT_OF_PLACE[function], args, {}))
    if function in _PRODUCTS:
        return _product(trace, function, *args)
    if function is np.where and not is_complex(args[0]):
        dtype = _part_type(*args[1:])
        chosen = (
            np.where(args[0], *(_cast(trace, parts(trace, x)[k], dtype) for x in args[1:]))
            for k in (0, 1)
        )
        return _alike(trace, *chosen, None)  # type: ignore[call-arg]
    if _UFUNC_OF.get(function, function) in _FORMULAS:
        return _elementwise(trace, function, args)
    raise GraphBreak(f"{name_of(function)} is not compiled for complex numbers")


def _part_type(*operands: Any) -> np.dtype[Any]:
    require(not common.PROMOTES_BY_VALUE or all(map(_is_double, operands)), "a mix of precisions")
    dtype: np.dtype[Any] = np.finfo(np.result_type(*map(common.sample, operands))).dtype
    return dtype


def _is_double(x: Any) -> bool:
    return np.asarray(common.sample(x)).dtype not in (np.float16, np.float32, np.complex64)


def _cast(trace: Trace, x: Any, dtype: np.dtype[Any]) -> Any:
    if is_lazy(x) and not x._is_python:
        return x.astype(dtype, copy=False)
    return trace.holding(common.node(trace, x, element_type(dtype)))


def _alike(trace: Trace, real: Any, imaginary: Any, kind: type | None) -> Complex:
    """A new array of parts that may differ in their shapes and orders."""
    order = common.order_of(trace, [real, imaginary])
    nodes = trace.sizes.broadcast([trace.read(real), trace.read(imaginary)])
    real, imaginary = (common.fresh(trace, x, order) for x in nodes)
    return paired(trace, real, imaginary, kind)


def _kind(part: Any) -> type | None:
    return np.result_type(part.dtype, np.complex64).type if part._is_scalar else None


@on_selections
def _evaluate(trace: Trace, formula: Any, dtype: DType, *operands: Any) -> tuple[Any, ...]:
    values, order = ufuncs.elementwise(trace, formula, operands, [dtype] * len(operands))
    return tuple(trace.new(value, order, scalar=True) for value in values)


def _elementwise(trace: Trace, function: Any, args: Sequence[Any]) -> Any:
    ufunc = _UFUNC_OF.get(function, function)
    formula: Any = _FORMULAS[ufunc]
    require(len(args) == getattr(ufunc, "nin", 1), "this number of operands")
    operands = [x if type(x) is Complex else common.operand(trace, x) for x in args]
    is_python = not isinstance(function, np.ufunc) and function is not np.angle
    is_python &= all(type(common.sample(x)) in (bool, int, float, complex) for x in operands)
    exponent: Any = operands[-1] if ufunc is np.power else None
    is_whole = type(current(exponent)) in (int, float) and exponent % 1 == 0
    if is_whole and 0 < exponent < _MOST_MULTIPLICATIONS:
        formula = functools.partial(complex_numbers.whole_power, int(exponent))
    split = [part for x in operands for part in parts(trace, x)]
    result, *other = _evaluate(trace, formula, element_type(_part_type(*operands)), *split)
    if formula in (_FORMULAS[f] for f in (np.power, np.sin, np.cos)) or (
        is_python and ufunc in (np.divide, np.power, np.absolute)
    ):
        # Python raises an error for these, and NumPy's functions have many special cases.
        for part in (result, *other):
            trace.refuse_if(~isfinite(trace.read(part)))
    if other:
        return paired(
            trace,
            result,
            other[0],
            complex if is_python else _kind(result) if result._is_scalar else None,
        )
    return trace.scalar(trace.read(result), type(result._kind(0).item())) if is_python else result


def _on_each_part(trace: Trace, function: Any, x: Any, rest: Sequence[Any], named: Any) -> Any:
    require(not any(map(is_complex, leaves((tuple(rest), named)))), "this argument")
    dtype = _part_type(*leaves(x))

    def part(k: int, item: Any) -> Any:
        if type(item) is Complex:
            return parts(trace, item)[k].astype(dtype, copy=False)
        return np.zeros_like(item, dtype) if k else _cast(trace, item, dtype)

    real, imaginary = (
        trace.dispatch(function, (map_leaves(functools.partial(part, k), x), *rest), named)
        for k in (0, 1)
    )
    if type(x) is Complex and real is x._real:
        return x
    if type(x) is Complex and not real._selection and real._storages() == x._real._storages():
        return Complex(real, imaginary, None, x._base)
    if real._selection or not trace.place(real).steps:
        return paired(trace, real, imaginary, _kind(real) if real._is_scalar else None)
    return _alike(trace, real, imaginary, None)


def _made(trace: Trace, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Complex:
    named = [x for x in (*args[1:], kwargs.get("dtype")) if x is not None and not is_host_number(x)]
    require(all(map(_is_complex_type, named)), "this type")

    def real(x: Any) -> Any:
        return np.finfo(x).dtype if _is_complex_type(x) else x._real if type(x) is Complex else x

    made = trace.dispatch(function, *map_leaves(real, (tuple(args), kwargs)))
    return paired(trace, made, np.zeros_like(made), None)


def _converted(trace: Trace, function: Any, x: Any, dtype: Any = None) -> Complex:
    dtype = np.dtype(x.dtype if dtype is None else dtype)
    require(dtype in DTYPES, "dropping the imaginary part")
    if function is np.asarray and dtype == x.dtype and not x._is_scalar:
        return x  # type: ignore[no-any-return]
    real, imaginary = (_cast(trace, part, np.finfo(dtype).dtype) for part in parts(trace, x))
    return _alike(
        trace, real, imaginary, dtype.type if function == "astype" and x._is_scalar else None
    )


def _store(trace: Trace, target: Any, key: Any, value: Any) -> None:
    require(type(target) is Complex and not isinstance(value, list | tuple), "this assignment")
    real, imaginary = parts(trace, value)
    if is_lazy(imaginary) and not imaginary._selection and type(value) is Complex:
        imaginary = imaginary if imaginary._is_scalar else imaginary.copy()
    target._real[key], target._imaginary[key] = real, imaginary


def _assign(trace: Trace, target: Any, result: Any) -> Any:
    require(type(target) is type(result) is Complex, "a mix of real and complex results")
    for own, new in zip(parts(trace, target), parts(trace, result), strict=True):
        np.positive(new, out=own)
    return target


def _product(trace: Trace, function: Any, x: Any, y: Any, *rest: Any) -> Complex:
    require(function is np.tensordot or not rest, "`out`")
    dtype = _part_type(x, y)
    (a, b), (c, d) = (
        (_cast(trace, p, dtype) if is_lazy(p) else None for p in parts(trace, z)) for z in (x, y)
    )
    if function is np.vdot and b is not None:
        b = -b

    def times(left: Any, right: Any) -> Any:
        return trace.dispatch(function, (left, right, *rest), {})

    if b is None or d is None:
        real, imaginary = times(a, c), times(a, d) if b is None else times(b, c)
    else:
        real, imaginary = times(a, c) - times(b, d), times(a, d) + times(b, c)
    return _alike(trace, real, imaginary, _kind(real))


EXTENSIONS.append(_apply)
