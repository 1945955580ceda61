"""Rewrites a GPU module for this processor, instruction by instruction.

Each GPU intrinsic becomes a call through a pointer that the simulator fills in, and so does a
check before each access to global or shared memory. Nothing else changes.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from fusewright.llvm.builder import PTR, VOID, Function, Module
from fusewright.llvm.objects import compile_module
from fusewright.llvm.processor import Processor
from fusewright.targets.cuda.codegen import device

CHECK = "simulator.check"  # ptr (ptr address, i64 bytes, i64 alignment): the address to use

_ACCESS = re.compile(
    r"^(?P<head>(?:\S+ = load|store)(?: volatile)? (?P<type><.*?>|\w+).*?"
    r"|\S+ = (?P<atomic>atomicrmw \w+|cmpxchg) )"
    r"ptr addrspace\([13]\) (?P<address>[^\s,]+)(?P<middle>.*), align (?P<align>\d+).*$",
    re.MULTILINE,
)
_HOOKED = re.compile(rf"llvm\.nvvm\.[\w.]+|{re.escape(device.TRAP)}")
_INTRINSIC = re.compile(rf"^(?P<head>.*call .*)@(?P<name>{_HOOKED.pattern})", re.MULTILINE)
_GPU_ONLY = re.compile(rf' addrspace\(\d\)|"nvvm\S+|{re.escape(device.DEVICE_SCOPE)}')
_MEMORY = re.compile(r"addrspace\((?P<space>[13])\) global \[(?P<size>\d+) x i8\]")


@dataclass(frozen=True)
class SimulatedCode:
    """An object file. It has `entry(name)` for each kernel, and `hook(name)` for each of `hooks`.

    `shared` and `globals` give the size of each variable in those memories.
    """

    code: bytes = field(repr=False)
    hooks: tuple[str, ...]
    shared: dict[str, int]
    globals: dict[str, int]


def entry(kernel: str) -> str:
    """`void entry(void **parameters)`, as the driver takes them."""
    return f"entry.{kernel}"


def hook(name: str) -> str:
    return f"hook.{name}"


class _HostModule(Module):
    def __init__(self, translated: Sequence[str]) -> None:
        super().__init__()
        self.translated = translated

    def __str__(self) -> str:
        return "\n".join([*self.translated, super().__str__()])


def translate(module: Module, processor: Processor) -> SimulatedCode:
    host = _HostModule([_translated(function) for function in module.functions.values()])
    hooks = (CHECK, *filter(_HOOKED.fullmatch, module.declarations))
    host.globals = {hook(name): "protected global ptr null" for name in hooks}
    sizes: dict[str, dict[str, int]] = {"1": {}, "3": {}}
    for name, text in module.globals.items():
        if memory := _MEMORY.search(text):
            sizes[memory["space"]][name] = int(memory["size"])
            text = f"protected global [{memory['size']} x i8] zeroinitializer, align 16"
        host.globals[name] = text
    for name, function in module.functions.items():
        if function.prefix == "ptx_kernel":
            _add_entry(host.function(entry(name), VOID, [PTR], prefix=""), function)
    foreign = module.declarations.keys() - module.functions.keys() - set(hooks)
    host.declarations = {name: module.declarations[name] for name in sorted(foreign)}
    return SimulatedCode(compile_module(host, processor), hooks, sizes["3"], sizes["1"])


def _add_entry(fn: Function, kernel: Function) -> None:
    types = [PTR if x.type.is_pointer else x.type for x in kernel.parameters]
    words = [fn.parameters[0].offset(PTR, k).load(PTR).load(type) for k, type in enumerate(types)]
    fn.call(fn.symbol(kernel.name), VOID, words)


def _translated(function: Function) -> str:
    numbers = itertools.count()

    def hooked(name: str) -> tuple[str, str]:
        callee = f"%hook{next(numbers)}"
        return callee, f"{callee} = load ptr, ptr @{hook(name)}\n"

    def checked(access: re.Match[str]) -> str:
        callee, loading = hooked(CHECK)
        type = access["type"] or access["middle"].split()[1]
        size = f"ptrtoint (ptr getelementptr ({type}, ptr null, i32 1) to i64)"
        arguments = f"ptr {access['address']}, i64 {size}, i64 {access['align']}"
        # NumPy's arrays need not be aligned: the check counts from the start of each.
        align = access["align"] if access["atomic"] else 1
        return (
            f"{loading}{callee}.address = call ptr {callee}({arguments})\n"
            f"{access['head']}ptr {callee}.address{access['middle']}, align {align}"
        )

    def redirected(call: re.Match[str]) -> str:
        callee, loading = hooked(call["name"])
        return loading + call["head"] + callee

    text = _INTRINSIC.sub(redirected, _ACCESS.sub(checked, str(function)))
    return _GPU_ONLY.sub("", text.replace("define ptx_kernel", "define internal"))
