"""Turns a module into machine code, with LLVM's code generator alone."""

from __future__ import annotations

import functools
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import llvmlite.binding as llvm

from fusewright.llvm.builder import Module
from fusewright.llvm.processor import Processor
from fusewright.system.forks import held_across_forks

# The re-entrant lock that llvmlite takes for each call, its finalisers' and other libraries' too.
# We hold it across a fork, so that no child inherits it locked, or half a compilation.
_LOCK = held_across_forks(llvm.ffi.lib._lock._lock)

# With this and `nonlazybind`, calls out of the module go straight through the offset table.
# The loader reserves no room for the entries that stubs would need.
_NO_STUBS = '\n!llvm.module.flags = !{!9999}\n!9999 = !{i32 7, !"RtLibUseGOT", i32 1}'

# On Windows a stack grows only when its pages are touched in order, so a function with a large
# frame first calls this, with the size in rax. The system's own would need a stub.
_STACK_PROBE = "".join(
    f'\nmodule asm "{line}"'
    for line in (
        "__chkstk:",
        "push %rcx; push %rax; lea 24(%rsp), %rcx",
        "1: cmp $4096, %rax; jb 2f",
        "sub $4096, %rcx; test %eax, (%rcx); sub $4096, %rax; jmp 1b",
        "2: sub %rax, %rcx; test %eax, (%rcx)",
        "pop %rax; pop %rcx; ret",
    )
)


@contextmanager
def using_llvm() -> Iterator[None]:
    """Goes around every use of llvmlite. It holds the lock, and puts Ctrl-C off until the end.

    An exception at the wrong moment makes llvmlite keep its lock, or free an object twice.
    As a decorator, it also covers the finalisers of the function's local variables.
    """
    is_main = threading.current_thread() is threading.main_thread()
    handler = signal.getsignal(signal.SIGINT) if is_main else None
    interrupts: list[int] = []
    if callable(handler):
        signal.signal(signal.SIGINT, lambda number, _: interrupts.append(number))
    try:
        with _LOCK:
            yield
    finally:
        if callable(handler):
            signal.signal(signal.SIGINT, handler)
            if interrupts:
                handler(signal.SIGINT, None)


@using_llvm()
def compile_module(module: Module, processor: Processor) -> bytes:
    """A position-independent object file. Malformed IR raises RuntimeError."""
    with parsed(module, processor) as source:
        return bytes(shared_machine(processor).emit_object(source))


@using_llvm()
def assembly(module: Module, processor: Processor) -> str:
    with parsed(module, processor) as source:
        return str(shared_machine(processor).emit_assembly(source))


@functools.cache
def target(triple: str) -> llvm.Target:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(triple)


def new_machine(processor: Processor) -> llvm.TargetMachine:
    features = [f"+{feature}" for feature in sorted(processor.features)]
    if processor.triple.startswith("x86"):
        features.append("-prefer-256-bit")
        # A virtual machine may hide what the CPU's name implies. Each of these takes along
        # all that depends on it.
        hidden = {"avx", "avx2", "fma", "f16c", "bmi", "bmi2", "avx512f", "avx512vl", "avx512bw"}
        hidden |= {"avx512bf16", "avx512fp16", "avx512vbmi", "avx512vnni", "avxvnni", "gfni"}
        features += [f"-{feature}" for feature in sorted(hidden - processor.features)]
    elif processor.triple.startswith("aarch64") and "sve" not in processor.features:
        features.append("-sve")
    return target(processor.triple).create_target_machine(
        processor.cpu, ",".join(features), opt=2, reloc="pic", codemodel="small"
    )


@functools.cache
def shared_machine(processor: Processor) -> llvm.TargetMachine:
    """For whichever thread holds the lock."""
    return new_machine(processor)


@functools.cache
def _header(processor: Processor) -> str:
    """The lines that tell a module about the machine."""
    layout = shared_machine(processor).target_data
    header = f'target datalayout = "{layout}"\ntarget triple = "{processor.triple}"\n'
    if "windows" in processor.triple:
        llvm.initialize_native_asmparser()
        header += _STACK_PROBE + "\n"
    return header


@contextmanager
def parsed(module: Module, processor: Processor) -> Iterator[llvm.ModuleRef]:
    text = str(module)
    # A context never frees its constants, so each module gets its own.
    with (
        llvm.create_context() as context,
        llvm.parse_assembly(_header(processor) + text + _NO_STUBS, context) as source,
    ):
        source.verify()
        for name in module.declarations.keys() - module.functions.keys():
            if not name.startswith("llvm."):
                source.get_function(name).add_function_attribute("nonlazybind")
        for name in sorted(module.optimised):
            _optimise(source.get_function(name), shared_machine(processor))
        yield source


def _optimise(function: llvm.ValueRef, machine: llvm.TargetMachine) -> None:
    """Keeps small buffers in registers, and moves what does not change out of loops."""
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = False
    builder = llvm.create_pass_builder(machine, options)
    with builder, builder.getFunctionPassManager() as passes:
        passes.run(function, builder)
