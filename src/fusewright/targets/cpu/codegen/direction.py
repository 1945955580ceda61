"""Lets every other launch walk its threads' shares backwards, a piece at a time.

A launch then starts on the data that the one before it touched last, which the caches still hold.
Blocks are independent, so their order changes no result.
"""

from __future__ import annotations

from fusewright.llvm.builder import I32, I64, PTR, Function, Reg

_LAST, _TASK = "last_direction", "in_pieces"
_MOST_PIECES = 64  # of one task


def in_alternating_pieces(task: Reg, closure: Reg, pieces: Reg) -> tuple[Reg, Reg]:
    """A task and its closure, which run `task` about `pieces` times in all. It must not fail.

    Callers on several threads may race for the next direction, which does no harm.
    """
    fn = task.fn
    if _TASK not in fn.module.functions:
        fn.module.globals[_LAST] = "internal global i64 0, align 64"
        _define(fn.module.function(_TASK, I32, [I32, I32, PTR]))
    backwards = fn.emit(I64, f"load atomic i64, {fn.symbol(_LAST)} monotonic, align 8") ^ 1
    fn.do(f"store atomic {backwards}, {fn.symbol(_LAST)} monotonic, align 8")
    words = task, closure, pieces.intrinsic("smin", 1 << 20), backwards
    own = fn.alloca(8 * len(words))
    for k, word in enumerate(words):
        own.offset(PTR, k).store(word)
    return fn.symbol(_TASK), own


def _define(fn: Function) -> None:
    """Each piece is one of a greater number of tasks."""
    number, tasks, own = fn.parameters
    words = (own.offset(PTR, k).load(type) for k, type in enumerate((PTR, PTR, I64, I64)))
    task, closure, pieces, backwards = words
    count = pieces.convert("trunc", I32).binary("udiv", tasks)
    count = count.intrinsic("smax", 1).intrinsic("smin", _MOST_PIECES)
    with fn.loop(0, count) as turn:
        piece = number * count + backwards.ne(0).select(count - 1 - turn, turn)
        fn.call(task, I32, [piece, tasks * count, closure])
    fn.ret(fn.const(I32, 0))
