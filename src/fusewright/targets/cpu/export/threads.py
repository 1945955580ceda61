"""The threads that an exported kernel runs on when its caller brings none."""

from __future__ import annotations

from fusewright.llvm.builder import I32, PTR, Module
from fusewright.llvm.objects import compile_module
from fusewright.llvm.processor import Processor
from fusewright.runtime.cache import cached
from fusewright.runtime.native import pool
from fusewright.runtime.native.records import Record, c_string
from fusewright.targets.cpu.export.features import plainest

LAUNCH = "fusewright_default_launch"


def pool_object(processor: Processor) -> bytes:
    """All libraries in a process use the first one's pool, so it asks little of the processor."""
    plain = plainest(processor)
    return cached(("exported pool", plain), lambda: _compile(plain))


def _compile(processor: Processor) -> bytes:
    module = Module(processor.features)
    pool.emit(module)
    fn = module.function(LAUNCH, I32, [PTR, PTR, I32], "")
    limits = Record.single(pool.Limits, fn)
    with fn.when(limits["allowed"].eq(0), likely=False):
        setting = fn.call("getenv", PTR, [c_string(fn, "setting", "OMP_NUM_THREADS")])
        with fn.when(setting.ne(0)):
            limits["allowed"] = fn.call("atoi", I32, [setting]).intrinsic("smax", 0)
    fn.ret(fn.call(pool.LAUNCH, I32, fn.parameters))
    return compile_module(module, processor)
