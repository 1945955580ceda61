"""Reads PTX as LLVM writes it."""

import re
from typing import NamedTuple

_FUNCTION = re.compile(
    r"\.(?:entry|func)\s+(?:\([^)]*\)\s*)?([\w$]+)\s*\(([^)]*)\)[^{;]*\{(.*?)\n\s*\n\}", re.DOTALL
)
_STATEMENT = re.compile(
    r"(?P<labels>(?:\s*\$\w+:)*)\s*(?:@(?P<negated>!?)(?P<guard>\S+)\s+)?"
    r"(?P<name>\S*)\s*(?P<operands>.*)",
    re.DOTALL,
)
_OPERAND = re.compile(r"[{(]([^})]*)[})]|([^,\s]+)")


class Instruction(NamedTuple):
    """`ld.global.b32` has the name `ld`, and two modifiers. An operand may be a list."""

    name: str
    modifiers: list[str]
    operands: list
    guard: str | None
    is_negated: bool


class Function(NamedTuple):
    parameters: list[str]
    code: list[Instruction]
    labels: dict[str, int]
    text: str


def functions(ptx):
    found = _FUNCTION.findall(re.sub(r"//.*", "", ptx))
    return {name: _function(parameters, body) for name, parameters, body in found}


def variables(text, space):
    """The bytes that each variable of a state space starts with."""
    found = re.findall(rf"\.{space} \.align \d+ \.b8\s+([\w$]+)\[(\d+)\](?: = \{{(.*)\}})?", text)
    return {
        name: bytes(map(int, re.findall(r"\d+", values))).ljust(int(size), b"\0")
        for name, size, values in found
    }


def _function(parameters, body):
    code, labels = [], {}
    unscoped = re.sub(r"^\s*[{}]\s*$", "", body, flags=re.MULTILINE)
    unscoped = re.sub(r"\{\s*\.reg \.\w+ tmp;(.*?;)\s*\}", r"\1", unscoped)
    for statement in map(_STATEMENT.fullmatch, unscoped.split(";")):
        labels |= dict.fromkeys(re.findall(r"\$\w+", statement["labels"]), len(code))
        name, *modifiers = statement["name"].split(".")
        if name:  # a declaration starts with a dot
            operands = [
                single or re.findall(r"[^,\s]+", several)
                for several, single in _OPERAND.findall(statement["operands"])
            ]
            guard = statement["guard"], bool(statement["negated"])
            code.append(Instruction(name, modifiers, operands, *guard))
    return Function(re.findall(r"[\w$]+_param_\d+", parameters), code, labels, body)
