"""Whether generated code can run in this process, and the processor that it is generated for."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from contextlib import suppress
from typing import Any

import llvmlite.binding as llvm

from fusewright.errors import UnsupportedError
from fusewright.llvm.objects import using_llvm
from fusewright.llvm.processor import PROCESSORS, Processor
from fusewright.runtime.native.layouts import require_known_layouts
from fusewright.system.host import SYSTEM, require_supported
from fusewright.system.signals import is_from_signal_handler


def can_run_code(strict: bool = False) -> bool:
    """For a front end that can run the plain program instead. Unless strict, it warns once."""
    try:
        require_running()
    except UnsupportedError as error:
        if strict:
            raise
        _warn_once(f"{error}, so programs run uncompiled")
        return False
    return True


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=3)


def require_running() -> None:
    require_supported()
    require_known_layouts()
    try:
        with using_llvm():  # asked each time, since a service may give up the right at any moment
            llvm.check_jit_execution()
    except OSError as error:
        if is_from_signal_handler(error):  # a TimeoutError is an OSError too
            raise
        raise UnsupportedError(
            "fusewright cannot run generated code, since this process may not make memory "
            "executable (as under SELinux or systemd's MemoryDenyWriteExecute)"
        ) from None


@functools.cache
def host_processor() -> Processor:
    require_supported()
    with using_llvm():
        triple, cpu = llvm.get_process_triple(), llvm.get_host_cpu_name()
        # On aarch64 LLVM reads /proc/cpuinfo, which an emulator or a sandbox may not fill in.
        features = PROCESSORS["neon"].features if triple.startswith("aarch64") else frozenset()
        with suppress(RuntimeError):
            features |= {name for name, has in llvm.get_host_cpu_features().items() if has}
    if "windows" in triple:
        triple += "-elf"  # Windows's calling convention, in the object format that the loader reads
    caches: dict[str, Any] = {f"l{k}": size for k, size in SYSTEM.cache_sizes().items() if k <= 3}
    return Processor(triple, cpu, features, **caches)


def on_this_system(processor: Processor) -> Processor:
    """The same processor, for code that this process loads. It must be of our architecture."""
    return dataclasses.replace(processor, triple=host_processor().triple)


def on_linux(processor: Processor) -> Processor:
    """The same processor, for exported code."""
    if "linux" in processor.triple:
        return processor
    return dataclasses.replace(processor, triple=PROCESSORS["sse"].triple)
