"""Compiles elementwise code for a processor, and runs it over arrays."""

import ctypes
import functools

import numpy as np
import pytest

from fusewright.graph.dtypes import DType
from fusewright.graph.primitives import PRIMITIVES
from fusewright.llvm import scalar
from fusewright.llvm.builder import I64, PTR, VOID, Module
from fusewright.llvm.objects import compile_module
from fusewright.llvm.processor import PROCESSORS
from fusewright.runtime.loader import Library
from fusewright.runtime.system import host_processor

_HOST = host_processor()
RUNNABLE = {"host": _HOST} | {
    name: PROCESSORS[name]
    for name in ("avx2", "sse")
    if PROCESSORS[name].features <= _HOST.features
}
FLOATS = (DType.float32, DType.float64)
on_each_processor = pytest.mark.parametrize("processor", RUNNABLE)


def signature(name, source, result=None):
    """The types of a primitive's operands, and that of its result."""
    primitive = PRIMITIVES[name]
    sources = (DType.bool, source, source) if name == "select" else (source,) * primitive.arity
    return sources, result or (DType.bool if primitive.compares else source)


def add_loop(module, symbol, name, source, result=None, lanes=1, last=None):
    """Defines symbol(count, out, *operands). `last` is a constant in place of the last operand."""
    sources, result = signature(name, source, result)
    fn = module.function(symbol, VOID, [I64, PTR, *[PTR] * len(sources)], prefix="")
    count, out, *pointers = fn.parameters
    with fn.loop(0, count, lanes) as position:
        operands = []
        for pointer, dtype in zip(pointers, sources, strict=True):
            stored = scalar.memory_type(dtype)
            loaded = pointer.offset(stored, position).load(stored.times(lanes))
            operands.append(scalar.from_memory(loaded, dtype))
        if last is not None:
            operands[-1] = scalar.constant(fn, source, last, lanes)
        value = scalar.emit_primitive(name, operands, source, result)
        out.offset(scalar.memory_type(result), position).store(scalar.to_memory(value, result))


@functools.lru_cache(maxsize=8)
def _compiled(processor, *arguments):
    module = Module(RUNNABLE[processor].features)
    add_loop(module, "loop", *arguments)
    return Library(compile_module(module, RUNNABLE[processor]))


def run(name, *operands, processor="host", result=None, lanes=None, last=None):
    source = DType.of(operands[-1].dtype)
    lanes = lanes or RUNNABLE[processor].vector_bytes // max(source.itemsize, 4)
    library = _compiled(processor, name, source, result, lanes, last)
    size = len(operands[0])
    padded = [np.concatenate([x, np.zeros(-size % lanes, x.dtype)]) for x in operands]
    out = np.empty(len(padded[0]), signature(name, source, result)[1].numpy)
    prototype = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * (1 + len(operands)))
    prototype(library.address("loop"))(size, *(x.ctypes.data for x in (out, *padded)))
    return out[:size]


def random_bits(rng, dtype, count):
    return np.frombuffer(rng.bytes(count * dtype.itemsize), dtype.numpy)


def extremes(dtype):
    if dtype is DType.bool:
        return np.array([False, True])
    if dtype.is_integer:
        least, greatest = dtype.limits
        near = [0, 1, 2, 3, 7, dtype.bits - 1, dtype.bits, dtype.bits + 1, greatest - 1, greatest]
        return np.array([dtype.convert(x) for x in [*near, least, -1, -2, -7]], dtype.numpy)
    info = np.finfo(dtype.numpy)
    sizes = [0, info.smallest_subnormal, info.tiny, info.eps, 0.5, 1 - info.epsneg, 1, 1 + info.eps]
    sizes += [1.5, 2, 2.5, 3, 10, 1 / info.eps + 1, 2 / info.eps, info.max, np.inf, np.nan]
    return np.array([*sizes, *(-float(size) for size in sizes)], dtype.numpy)


def all_pairs(values):
    return np.repeat(values, len(values)), np.tile(values, len(values))


def assert_same(actual, expected, *operands):
    """Bit for bit, but for the sign and payload of a NaN."""
    assert actual.dtype == expected.dtype
    bits = f"u{actual.itemsize}"
    with np.errstate(invalid="ignore"):
        both_nan = (actual != actual) & (expected != expected)
    wrong = np.flatnonzero((actual.view(bits) != expected.view(bits)) & ~both_nan)[:5]
    assert not wrong.size, f"{[x[wrong] for x in operands]}: {actual[wrong]}, not {expected[wrong]}"
