"""Adds shortcuts to a function's own bytecode, all of which stays as it is.

A hook stands wherever a region may start. It is given the variables and the top of the stack. If
it returns None, nothing has happened, and the user's instructions go on. Otherwise it has done the
work of some of them, and returns the new variables, the new stack, and where to go on.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import Any

from bytecode import BinaryOp, Bytecode, Instr, Label
from bytecode.instr import CellVar, FreeVar

from fusewright.frontends.numpy.python.cfg import ControlFlowGraph
from fusewright.frontends.numpy.python.instructions import ASYNCHRONOUS

RETURN = -1  # the exit that returns the top of the stack

_IS_311 = sys.version_info < (3, 12)
_IF_NONE = "POP_JUMP_FORWARD_IF_NONE" if _IS_311 else "POP_JUMP_IF_NONE"
_LOAD = "LOAD_FAST" if _IS_311 else "LOAD_FAST_CHECK"
_LOAD_CELL = "LOAD_CLOSURE" if sys.version_info < (3, 13) else "LOAD_FAST"
_IS_ON = "is_on" if _IS_311 else (False, "is_on")
_SUBSCRIPT = ("BINARY_SUBSCR",) if sys.version_info < (3, 14) else ("BINARY_OP", BinaryOp["SUBSCR"])


class Hook:
    """It is subscripted and not called, which takes the same instruction in every version."""

    __slots__ = ("__getitem__", "is_on")

    __getitem__: Callable[[tuple[Any, ...]], Any]
    is_on: bool | None  # True or None


def can_hook(cfg: ControlFlowGraph) -> bool:
    """Coroutines, `yield from`, and variables that are cells only at times are left alone."""
    names = [step.instruction.name for step in cfg.steps]
    is_odd = "SEND" in names or "MAKE_CELL" in names[names.index("RESUME") :]
    return not is_odd and not cfg.code.co_flags & ASYNCHRONOUS


def _assigned(cfg: ControlFlowGraph) -> list[str]:
    operations = (step.operation for step in cfg.steps)
    names = {op.argument: None for op in operations if op.kind == "store"}
    return [name for name in names if name not in cfg.cells]


def spell_exit(
    cfg: ControlFlowGraph, at: int, variables: Mapping[str, str], stack: Sequence[str | None]
) -> str:
    """What a hook returns, from the expressions for the new values. None is an empty slot.

    The stack is a linked list, and the exit is a path through a binary tree.
    """
    chain = "None"
    for item in reversed(stack):
        chain = f"({'None' if item is None else f'({item},)'}, {chain})"
    exits, turns = [RETURN, *cfg.exits], []
    while len(exits) > 1:
        half = len(exits) // 2
        turns.append(None if at < exits[half] else True)
        exits = exits[:half] if at < exits[half] else exits[half:]
    path: Any = None
    for turn in reversed(turns):
        path = turn, path
    values = (f"({variables[name]},)" if name in variables else "None" for name in _assigned(cfg))
    return f"({', '.join([*values, chain, repr(path)])})"


def hooked(
    cfg: ControlFlowGraph, hooks: Mapping[int, Hook], inner: Callable[[CodeType], CodeType]
) -> CodeType:
    """`inner` gives the code that replaces a comprehension's."""
    labels, leave = {at: Label() for at in cfg.exits}, Label()
    numbers = {id(cfg.steps[at].first): at for at in cfg.exits}
    elements: list[Any] = []
    for element in cfg.elements:
        if (at := numbers.get(id(element))) is not None:
            elements.append(labels[at])
            if at in hooks:
                entry = _entry(cfg, at, hooks[at], leave)
                elements += _assembled(entry, cfg.steps[at].first.location)
        code = getattr(element, "arg", None)
        if isinstance(code, CodeType) and code.co_name.endswith(("comp>", "genexpr>")):
            elements.append(Instr("LOAD_CONST", inner(code), location=element.location))  # type: ignore[union-attr]
        else:
            elements.append(element)
    elements += _assembled([leave, *_exit(cfg, labels)], None)
    bytecode = Bytecode(elements)
    bytecode._copy_attr_from(cfg.bytecode)
    original = cfg.code
    room = 2 * original.co_stacksize + len(original.co_varnames) + len(cfg.cells) + 8
    return bytecode.to_code(stacksize=room, compute_exception_stack_depths=False)


def _assembled(items: Sequence[Any], location: Any) -> list[Any]:
    return [x if isinstance(x, Label) else Instr(*x, location=location) for x in items]


def _entry(cfg: ControlFlowGraph, at: int, hook: Hook, leave: Label) -> list[Any]:
    code, count, names = cfg.code, cfg.loose_values(at), cfg.parameters_at(at)
    declined, go_on = Label(), Label()
    cells = {
        **{name: (_LOAD_CELL, CellVar(name)) for name in code.co_cellvars},
        **{name: (_LOAD_CELL, FreeVar(name)) for name in code.co_freevars},
    }
    return [
        *(("LOAD_CONST", hook), ("LOAD_ATTR", _IS_ON), (_IF_NONE, go_on)),
        ("LOAD_CONST", hook),
        *[("COPY", count + 1)] * count,
        *(cells.get(name, (_LOAD, name)) for name in names),
        *(("BUILD_TUPLE", count + len(names)), _SUBSCRIPT, ("COPY", 1), (_IF_NONE, declined)),
        *[("SWAP", 2), ("POP_TOP",)] * count,
        ("JUMP_FORWARD", leave),
        *(declined, ("POP_TOP",), go_on),
    ]


def _exit(cfg: ControlFlowGraph, labels: Mapping[int, Label]) -> list[Any]:
    """Shared by all hooks. It takes apart what `spell_exit` has put together."""

    def unboxed(present: list[Any], absent: list[Any]) -> list[Any]:
        empty, done = Label(), Label()
        return [
            *(("COPY", 1), (_IF_NONE, empty), ("UNPACK_SEQUENCE", 1), *present),
            *(("JUMP_FORWARD", done), empty, ("POP_TOP",), *absent, done),
        ]

    def tree(exits: list[int]) -> list[Any]:
        if exits == [RETURN]:
            return [("POP_TOP",), ("RETURN_VALUE",)]
        if len(exits) == 1:
            return [("POP_TOP",), ("JUMP_BACKWARD_NO_INTERRUPT", labels[exits[0]])]
        half, lower = len(exits) // 2, Label()
        turn = ("UNPACK_SEQUENCE", 2), (_IF_NONE, lower)
        return [*turn, *tree(exits[half:]), lower, *tree(exits[:half])]

    names, again, pushed = _assigned(cfg), Label(), Label()
    return [
        ("UNPACK_SEQUENCE", len(names) + 2),
        *(item for name in names for item in unboxed([("STORE_FAST", name)], [])),
        *(again, ("COPY", 1), (_IF_NONE, pushed), ("UNPACK_SEQUENCE", 2)),
        *unboxed([], [("PUSH_NULL",)]),
        *(("SWAP", 3), ("SWAP", 2), ("JUMP_BACKWARD_NO_INTERRUPT", again)),
        *(pushed, ("POP_TOP",)),
        *tree([RETURN, *cfg.exits]),
    ]
