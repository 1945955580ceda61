"""What is read off a function's code. The code itself is only ever run by Python."""

from __future__ import annotations

import dis
import functools
import re
from collections.abc import Hashable
from dataclasses import dataclass, field
from types import CodeType, FrameType


@dataclass
class Mentions:
    """Those of the functions defined inside it too. The dicts are ordered sets."""

    globals: dict[str, None] = field(default_factory=dict)
    attributes: dict[str, None] = field(default_factory=dict)
    imports: dict[str, None] = field(default_factory=dict)
    assigns_outside: str | None = None  # a global or nonlocal variable
    sets_attributes: bool = False
    compares_identity: bool = False


@functools.lru_cache(1024)
def mentions(code: CodeType) -> Mentions:
    found = Mentions()
    pending = [(code, set(code.co_freevars))]
    while pending:
        inner, outside = pending.pop()
        _scan(inner, outside, found)
        nested = [constant for constant in inner.co_consts if isinstance(constant, CodeType)]
        pending += [(child, outside.intersection(child.co_freevars)) for child in nested]
    return found


def _scan(code: CodeType, outside: set[str], found: Mentions) -> None:
    if "format" in code.co_names:  # its fields may read attributes
        for text in (constant for constant in code.co_consts if isinstance(constant, str)):
            found.attributes |= dict.fromkeys(re.findall(r"\.([^\W\d]\w*)", text))
    previous = ""
    for instruction in dis.get_instructions(code):
        operation, name = instruction.opname, instruction.argval
        verb, _, what = operation.partition("_")
        if verb == "LOAD" and what.endswith(("GLOBAL", "GLOBALS", "NAME")):
            found.globals[name] = None
        elif what.endswith(("ATTR", "METHOD")) or operation == "IMPORT_FROM":
            found.attributes[name] = None
            found.sets_attributes |= verb != "LOAD" and not code.co_name.endswith("init__")
        elif verb in ("STORE", "DELETE"):
            if what == "GLOBAL" or (what == "DEREF" and name in outside):
                found.assigns_outside = name
        elif operation == "IMPORT_NAME":
            found.imports[name] = None
        elif operation == "MATCH_CLASS":  # its patterns read attributes that no instruction names
            found.attributes["__match_args__"] = None
        found.compares_identity |= operation == "IS_OP" and previous != "LOAD_CONST"
        previous = operation


def position(frame: FrameType) -> Hashable:
    """Of the expression that is being run. Its offset may move as Python specialises the code."""
    return _positions(frame.f_code)[frame.f_lasti // 2]


@functools.lru_cache(256)
def _positions(code: CodeType) -> list[Hashable]:
    return list(code.co_positions())


def is_subscripting(frame: FrameType) -> bool:
    operation = dis.opname[frame.f_code.co_code[frame.f_lasti]]
    return operation in ("STORE_SUBSCR", "STORE_SLICE", "BINARY_SUBSCR")
