"""The GPU's own instructions. The simulator has a stand-in for each intrinsic named here."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.graph.dtypes import DType
from fusewright.llvm.builder import F16, F32, I1, I32, I64, VOID, Function, Reg, Type
from fusewright.targets.cuda.schedule.model import ACCESS_BYTES

GLOBAL, SHARED = Type("ptr addrspace(1)"), Type("ptr addrspace(3)")

THREAD, BLOCK = "llvm.nvvm.read.ptx.sreg.tid.", "llvm.nvvm.read.ptx.sreg.ctaid."  # x, y or z
BARRIER = "llvm.nvvm.barrier.cta.sync.aligned.all"
SHUFFLE = "llvm.nvvm.shfl.sync.bfly.i32"
TRAP = "llvm.trap"
FENCE, SLEEP = "llvm.nvvm.membar.gl", "llvm.nvvm.nanosleep"
MULTIPLY = {
    DType.float16: "llvm.nvvm.mma.m16n8k16.row.col.f32.f32",
    DType.bfloat16: "llvm.nvvm.mma.m16n8k16.row.col.bf16",
}
LOAD_TILES = {
    is_turned: f"llvm.nvvm.ldmatrix.sync.aligned.m8n8.x4{'.trans' * is_turned}.b16.p3"
    for is_turned in (False, True)
}
HALF_PAIRS = {DType.float16: F16.times(2), DType.bfloat16: I32}
FOUR_FLOATS = Type("{ float, float, float, float }")
FOUR_WORDS = Type("{ i32, i32, i32, i32 }")
DEVICE_SCOPE = 'syncscope("device")'


def linear_number(fn: Function, register: str, shape: Sequence[int]) -> Reg:
    """The number of this thread in its block, or of this block in its grid."""
    number, step = fn.const(I32, 0), 1
    for name, size in zip("xyz", shape, strict=True):
        if size != 1:
            number += fn.call(register + name, I32, [], pure=True) * step
        step *= size
    return number


def barrier(fn: Function) -> None:
    fn.call(BARRIER, VOID, [fn.const(I32, 0)])


def fence(fn: Function) -> None:
    """Orders this thread's accesses as the whole device sees them."""
    fn.call(FENCE, VOID, [])


def shuffle(value: Reg, distance: int, members: int) -> Reg:
    """The scalar of the thread whose number is this one's xor `distance`.

    The first `members` threads of the warp must all take part.
    """
    fn, bits = value.fn, value.bitcast(value.type.as_integer)

    def moved(word: Reg) -> Reg:
        mask, last = fn.const(I32, (1 << members) - 1), fn.const(I32, 31)
        return fn.call(SHUFFLE, I32, [mask, word, fn.const(I32, distance), last])

    if bits.type.bits <= 32:
        return moved(bits.convert("zext", I32)).convert("trunc", bits.type).bitcast(value.type)
    low, high = (moved(x.convert("trunc", I32)).convert("zext", I64) for x in (bits, bits >> 32))
    return (high << 32 | low).bitcast(value.type)


def load_tiles(row: Reg, is_turned: bool) -> list[Reg]:
    """`ldmatrix`: four tiles of 8 x 8 halves from shared memory. Lane 8k + i points to row i of
    tile k. Of each tile, transposed if `is_turned`, a lane gets two columns of row lane // 4."""
    result = row.fn.call(LOAD_TILES[is_turned], FOUR_WORDS, [row])
    return [row.fn.emit(I32, f"extractvalue {result}, {k}") for k in range(4)]


def multiply_tiles(
    dtype: DType, a: Sequence[Reg], b: Sequence[Reg], sums: Sequence[Reg]
) -> list[Reg]:
    """`mma.sync.m16n8k16`, on words that hold two halves. With g = lane // 4 and t = lane % 4:

    a:    rows g, g + 8, g, g + 8; from depths 2t, 2t, 2t + 8, 2t + 8
    b:    column g; from depths 2t, 2t + 8
    sums: rows g, g, g + 8, g + 8; columns 2t, 2t + 1, 2t, 2t + 1
    """
    fn = sums[0].fn
    pairs = [word.bitcast(HALF_PAIRS[dtype]) for word in (*a, *b)]
    result = fn.call(MULTIPLY[dtype], FOUR_FLOATS, [*pairs, *sums])
    return [fn.emit(F32, f"extractvalue {result}, {k}") for k in range(4)]


def alignment(type: Type) -> int:
    return min(ACCESS_BYTES, type.lanes * type.bits // 8)


def load(pointer: Reg, type: Type, is_constant: bool = False) -> Reg:
    """An aligned load. What is constant during the launch may go through the read-only cache."""
    note = ", !invariant.load !{}" * is_constant
    return pointer.fn.emit(type, f"load {type}, {pointer}, align {alignment(type)}{note}")


def store(pointer: Reg, value: Reg) -> None:
    pointer.store(value, alignment(value.type))


def load_volatile(pointer: Reg, type: Type) -> Reg:
    """Sees what other blocks have written."""
    return pointer.fn.emit(type, f"load volatile {type}, {pointer}, align {alignment(type)}")


def store_volatile(pointer: Reg, value: Reg) -> None:
    pointer.fn.do(f"store volatile {value}, {pointer}, align {alignment(value.type)}")


def swap_if_equal(pointer: Reg, expected: Reg, value: Reg) -> Reg:
    """An atomic compare-and-swap. Returns whether it stored the value."""
    text = f"cmpxchg {pointer}, {expected}, {value} {DEVICE_SCOPE} monotonic monotonic"
    text += f", align {alignment(value.type)}"
    pair = pointer.fn.emit(Type(f"{{ {value.type}, i1 }}"), text)
    return pointer.fn.emit(I1, f"extractvalue {pair}, 1")


def add_atomically(pointer: Reg, value: Reg) -> Reg:
    """Returns what was there before."""
    name = "fadd" if value.type.is_float else "add"
    text = f"atomicrmw {name} {pointer}, {value} {DEVICE_SCOPE} monotonic"
    return pointer.fn.emit(value.type, f"{text}, align {alignment(value.type)}")
