"""Turns CPython's instructions into a few operations that are the same for every version.

An instruction that is not listed here becomes `unknown`, which ends a region.
"""

from __future__ import annotations

import inspect
import operator
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from bytecode import Instr

IS_KNOWN_VERSION = sys.implementation.name == "cpython" and sys.version_info < (3, 15)
IS_NULL_FIRST = sys.version_info < (3, 13)  # whether a call's empty slot lies under its function
ASYNCHRONOUS = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_ITERABLE_COROUTINE

# What a slot of the stack holds: an object, something that must stay where it is (such as a
# loop's iterator or a C null pointer), or a variable that a comprehension has put aside.
VALUE, FIXED, SAVED = "value", "fixed", "saved"


class Operation(NamedTuple):
    """An integer among `pushes` is the position of one of the popped values."""

    kind: str
    argument: Any = None
    pops: int = 0
    pushes: Sequence[str | int] = ()


def is_in(item: Any, container: Any) -> bool:
    return item in container


def is_not_in(item: Any, container: Any) -> bool:
    return item not in container


def _operators(names: str) -> list[Any]:
    return [getattr(operator, f"__{name}__") for name in names.split()]


_ARITHMETIC = "add and floordiv lshift matmul mul mod or pow rshift sub truediv xor"
_IN_PLACE = " ".join(f"i{name}" for name in _ARITHMETIC.split())
_BINARY = _operators(f"{_ARITHMETIC} {_IN_PLACE} getitem")  # in the order of BINARY_OP's argument
_UNARY = {
    "UNARY_NEGATIVE": operator.neg,
    "UNARY_POSITIVE": operator.pos,
    "UNARY_INVERT": operator.invert,
    "UNARY_NOT": operator.not_,
    "TO_BOOL": bool,
    "LIST_TO_TUPLE": tuple,
    "INTRINSIC_UNARY_POSITIVE": operator.pos,
    "INTRINSIC_LIST_TO_TUPLE": tuple,
}
_COMMON_CONSTANTS = {"BUILTIN_TUPLE": tuple, "BUILTIN_ALL": all, "BUILTIN_ANY": any}
_ONE = (VALUE,)
_SIMPLE = {
    **dict.fromkeys(("NOP", "RESUME", "COPY_FREE_VARS", "NOT_TAKEN"), Operation("shuffle")),
    **dict.fromkeys(("POP_TOP", "POP_ITER"), Operation("shuffle", None, 1)),
    **dict.fromkeys(
        ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"), Operation("jump")
    ),
    **dict.fromkeys(("RAISE_VARARGS", "RERAISE"), Operation("raise")),
    "PUSH_NULL": Operation("null", None, 0, (FIXED,)),
    "BINARY_SUBSCR": Operation("apply", operator.getitem, 2, _ONE),
    "STORE_SUBSCR": Operation("store_item", None, 3),
    "BINARY_SLICE": Operation("load_slice", None, 3, _ONE),
    "STORE_SLICE": Operation("store_slice", None, 4),
    "GET_ITER": Operation("apply", iter, 1, (FIXED,)),
    "FOR_ITER": Operation("next", None, 1, (FIXED, VALUE)),
    "RETURN_VALUE": Operation("return", None, 1),
    "RETURN_GENERATOR": Operation("constant", None, 0, (FIXED,)),
    "YIELD_VALUE": Operation("yield", None, 1, _ONE),
    "BEFORE_WITH": Operation("enter_with", None, 1, (FIXED, FIXED)),
    "LOAD_SPECIAL": Operation("load_special", None, 1, (FIXED, FIXED)),
    "FORMAT_SIMPLE": Operation("format", None, 1, _ONE),
    "FORMAT_WITH_SPEC": Operation("format", None, 2, _ONE),
    "JUMP_IF_TRUE_OR_POP": Operation("branch", ("TRUE", True), 1),
    "JUMP_IF_FALSE_OR_POP": Operation("branch", ("FALSE", True), 1),
}
# The kind, pops and pushes of those whose argument is the name of a variable or an attribute.
_NAMED = {
    **dict.fromkeys(
        ("LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW", "LOAD_CLOSURE"), ("load", 0, _ONE)
    ),
    "LOAD_FAST_AND_CLEAR": ("put_aside", 0, (SAVED,)),
    "STORE_FAST": ("store", 1, ()),
    "DELETE_FAST": ("delete", 0, ()),
    "LOAD_DEREF": ("load_cell", 0, _ONE),
    "STORE_DEREF": ("store_cell", 1, ()),
    "MAKE_CELL": ("make_cell", 0, ()),
    "STORE_GLOBAL": ("store_global", 1, ()),
    "STORE_ATTR": ("store_attribute", 2, ()),
    "IMPORT_NAME": ("import", 2, _ONE),
    "IMPORT_FROM": ("import_from", 1, (VALUE, VALUE)),
    "LOAD_METHOD": ("load_method", 1, (FIXED, FIXED)),
}
_GROWING = {
    "LIST_APPEND": ("append", 1),
    "LIST_EXTEND": ("extend", 1),
    "DICT_UPDATE": ("update", 1),
    "DICT_MERGE": ("merge", 1),
    "MAP_ADD": ("__setitem__", 2),
}


def singles(instruction: Instr) -> list[Instr]:
    """Python 3.13 joins pairs of loads and stores into one instruction."""
    name, argument = instruction.name, instruction.arg
    if name.count("_FAST") < 2:
        return [instruction]
    kinds = [word for word in name.split("_") if word in ("LOAD", "STORE")]
    assert isinstance(argument, tuple)
    pairs: Any = zip(kinds, argument, strict=True)
    return [Instr(f"{kind}_FAST", part, location=instruction.location) for kind, part in pairs]


def decode(instruction: Instr, keywords: tuple[str, ...] = ()) -> Operation:
    """`keywords` are those that an earlier instruction has announced for a call."""
    name = instruction.name
    argument: Any = instruction.arg
    if name in _SIMPLE:
        return _SIMPLE[name]
    if name in _NAMED:
        kind, pops, pushes = _NAMED[name]
        return Operation(kind, getattr(argument, "name", argument), pops, pushes)
    if name in _GROWING:
        method, count = _GROWING[name]
        return Operation("grow", (method, count), argument + count, range(argument))
    if function := _UNARY.get(argument.name if name == "CALL_INTRINSIC_1" else name):
        return Operation("apply", function, 1, _ONE)
    if name.startswith("POP_JUMP"):
        return Operation("branch", (name.partition("_IF_")[2], False), 1)
    return _decode_by_argument(name, argument, keywords) or Operation("unknown", name)


def _decode_by_argument(name: str, argument: Any, keywords: tuple[str, ...]) -> Operation | None:
    match name:
        case "LOAD_CONST" | "LOAD_SMALL_INT":
            return Operation("constant", argument, 0, _ONE)
        case "LOAD_COMMON_CONSTANT" if argument.name in _COMMON_CONSTANTS:
            return Operation("constant", _COMMON_CONSTANTS[argument.name], 0, _ONE)
        case "RETURN_CONST":
            return Operation("return", argument)
        case "LOAD_GLOBAL" if argument[0]:
            pushes = (FIXED, VALUE) if IS_NULL_FIRST else (VALUE, FIXED)
            return Operation("load_global", argument, 0, pushes)
        case "LOAD_GLOBAL":
            return Operation("load_global", argument, 0, _ONE)
        case "LOAD_ATTR":
            is_method, attribute = (False, argument) if type(argument) is str else argument
            if is_method:
                return Operation("load_method", attribute, 1, (FIXED, FIXED))
            return Operation("load_attribute", attribute, 1, _ONE)
        case "LOAD_SUPER_ATTR":
            return Operation("load_super", argument, 3, (FIXED, FIXED) if argument[0] else _ONE)
        case "COPY":
            return Operation("shuffle", None, argument, (*range(argument), 0))
        case "SWAP":
            return Operation("shuffle", None, argument, (argument - 1, *range(1, argument - 1), 0))
        case "BINARY_OP":
            return Operation("apply", _BINARY[argument], 2, _ONE)
        case "COMPARE_OP":
            comparison, _, cast = argument.name.partition("_")
            kind = "test" if cast else "apply"
            return Operation(kind, getattr(operator, comparison.lower()), 2, _ONE)
        case "IS_OP":
            return Operation("apply", operator.is_not if argument else operator.is_, 2, _ONE)
        case "CONTAINS_OP":
            return Operation("apply", is_not_in if argument else is_in, 2, _ONE)
        case "FORMAT_VALUE" if not argument & 3:  # no conversion such as `!r`
            return Operation("format", None, 1 + bool(argument & 4), _ONE)
        case "BUILD_TUPLE" | "BUILD_LIST" | "BUILD_SLICE" | "BUILD_STRING":
            return Operation("build", name.removeprefix("BUILD_"), argument, _ONE)
        case "BUILD_MAP":
            return Operation("build", "MAP", 2 * argument, _ONE)
        case "BUILD_CONST_KEY_MAP":
            return Operation("build", "KEYED_MAP", argument + 1, _ONE)
        case "UNPACK_SEQUENCE":
            return Operation("unpack", (argument, None), 1, _ONE * argument)
        case "UNPACK_EX":
            after, before = divmod(argument, 256)
            return Operation("unpack", (before, after), 1, _ONE * (before + 1 + after))
        case "CALL":
            return Operation("call", keywords, argument + 2, _ONE)
        case "CALL_KW":
            return Operation("call", None, argument + 3, _ONE)
        case "CALL_FUNCTION_EX":
            has_keywords = sys.version_info >= (3, 14) or argument & 1
            return Operation("call_unpacking", None, 3 + has_keywords, _ONE)
        case "MAKE_FUNCTION":
            flags = argument if sys.version_info < (3, 13) else 0
            return Operation("make_function", flags, 1 + flags.bit_count(), _ONE)
        case "SET_FUNCTION_ATTRIBUTE":
            return Operation("complete_function", argument, 2, _ONE)
    return None
