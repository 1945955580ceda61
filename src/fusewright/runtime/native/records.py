"""Memory that Python, generated code and threads share. A ctypes structure gives each layout."""

from __future__ import annotations

import ctypes
from typing import Any

from fusewright.llvm.builder import (
    I1,
    I8,
    I32,
    I64,
    PTR,
    VOID,
    Function,
    Module,
    Reg,
    Term,
    Type,
)

Field = tuple[str, Any]
APART = 128  # bytes; processors fetch cache lines in pairs
_INTEGERS: dict[object, Type] = {ctypes.c_int32: I32, ctypes.c_int64: I64}


def apart(*groups: list[Field]) -> list[Field]:
    """Fields where each group has cache lines of its own."""
    fields = []
    for k, group in enumerate(groups):
        used = sum(ctypes.sizeof(kind) for _, kind in group)
        fields += [*group, (f"padding{k}", ctypes.c_char * (-used % APART))]
    return fields


class Record:
    """A structure in generated code. Its fields are int32, int64 or pointers."""

    def __init__(self, layout: type[ctypes.Structure], pointer: Reg) -> None:
        self.layout, self.pointer = layout, pointer

    @staticmethod
    def single(layout: type[ctypes.Structure], fn: Function) -> Record:
        """The module's one global of this layout, which starts as zeros."""
        storage = f"[{ctypes.sizeof(layout)} x i8] zeroinitializer, align {APART}"
        fn.module.globals[global_name(layout)] = f"protected global {storage}"
        return Record(layout, fn.symbol(global_name(layout)))

    def at(self, name: str) -> Reg:
        return self.pointer.offset(I8, getattr(self.layout, name).offset)

    def after(self, count: Reg) -> Record:
        """The record that lies `count` further on in an array."""
        return Record(self.layout, self.pointer.offset(I8, count * ctypes.sizeof(self.layout)))

    def _zero(self, name: str) -> Reg:
        kind = next(field[1] for field in self.layout._fields_ if field[0] == name)
        return self.pointer.fn.const(_INTEGERS.get(kind, PTR), 0)

    def __getitem__(self, name: str) -> Reg:
        return self.at(name).load(self._zero(name).type)

    def __setitem__(self, name: str, value: Term) -> None:
        self.at(name).store(self._zero(name).like(value))

    def observe(self, name: str) -> Reg:
        """An atomic load. All atomics here are sequentially consistent, except `unlock`."""
        type = self._zero(name).type
        text = f"load atomic {type}, {self.at(name)} seq_cst, align {type.bits // 8}"
        return self.pointer.fn.emit(type, text)

    def update(self, name: str, operation: str, value: Term) -> Reg:
        """An atomic "xchg", "max" or the like, which gives the old value."""
        operand = self._zero(name).like(value)
        text = f"atomicrmw {operation} {self.at(name)}, {operand} seq_cst"
        return self.pointer.fn.emit(operand.type, text)

    def replace(self, name: str, old: Reg, new: Reg) -> Reg:
        """Sets a field atomically if it still has the old value, and gives whether it did."""
        fn = self.pointer.fn
        pair = fn.emit(I1, f"cmpxchg {self.at(name)}, {old}, {new} seq_cst seq_cst")
        return fn.emit(I1, f"extractvalue {{{old.type}, i1}} {pair.ref}, 1")

    def unlock(self, name: str) -> None:
        zero = self._zero(name)
        self.pointer.fn.do(
            f"store atomic {zero}, {self.at(name)} release, align {zero.type.bits // 8}"
        )


def global_name(layout: type[ctypes.Structure]) -> str:
    return f"fusewright_{layout.__name__.lower().lstrip('_')}"


def c_string(fn: Function, name: str, text: str) -> Reg:
    """A constant of the module, ended by a zero."""
    return c_bytes(fn, name, text.encode() + b"\0")


def c_bytes(fn: Function, name: str, content: bytes) -> Reg:
    escaped = "".join(f"\\{byte:02X}" for byte in content)
    fn.module.globals[name] = f'private constant [{len(content)} x i8] c"{escaped}", align 8'
    return fn.symbol(name)


def is_arm(module: Module) -> bool:
    return "neon" in module.features


def pause(fn: Function) -> None:
    """One step of a spinning wait."""
    if is_arm(fn.module):
        fn.call("llvm.aarch64.isb", VOID, [fn.const(I32, 15)])
    else:
        fn.call("llvm.x86.sse2.pause", VOID, [])


def return_if(condition: Reg, value: Reg | None = None) -> None:
    with condition.fn.when(condition, likely=False):
        condition.fn.ret(value)
