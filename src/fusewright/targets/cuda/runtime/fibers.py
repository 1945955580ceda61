"""The simulator's native half: each GPU thread is a fiber, and all share one thread of the host.

A warp runs as far as it can, to a barrier or to its end, before the next one starts. Blocks take
turns at running their warps forwards and backwards. So a missing barrier gives a wrong result
whichever warp it should have held back.
"""

from __future__ import annotations

import ctypes
import enum
from ctypes import c_int32, c_int64, c_void_p

from fusewright.graph.dtypes import DType
from fusewright.llvm.builder import (
    F32,
    F64,
    I1,
    I8,
    I16,
    I32,
    I64,
    PTR,
    VOID,
    Function,
    Module,
    Reg,
    Variable,
)
from fusewright.llvm.reducing import combine_all
from fusewright.llvm.scalar import emit_primitive
from fusewright.runtime.native.records import Record, return_if
from fusewright.targets.cuda.codegen import device
from fusewright.targets.cuda.codegen.place import pack, unpack
from fusewright.targets.cuda.codegen.simulated import CHECK
from fusewright.targets.cuda.schedule.model import WARP

START, RUN_GRID = "simulator.start", "simulator.run"
_SWITCH, _MAIN, _WAIT = "simulator.switch", "simulator.main", "simulator.wait"
_ENDED, _AT_BARRIER, _IN_WARP = 1, 2, 4
_JumpBuffer = c_int64 * 64  # room for the C library's jmp_buf
_LETTER = 8  # words that a thread posts for its warp
_GROUP, _KEPT_BITS = 8, 24  # see `_truncated_sum`
_CONTEXT_BYTES, _STACK_FIELD = 8192, 16  # of a ucontext_t, on x86-64 and aarch64


class Fault(enum.IntEnum):
    OUT_OF_BOUNDS = 1
    MISALIGNED = 2
    DIVERGENT_WARP = 3
    DIVERGENT_BARRIER = 4
    DEADLOCK = 5
    TRAP = 6


class Fiber(ctypes.Structure):
    _fields_ = (
        ("registers", _JumpBuffer),
        ("number", c_int32),
        ("state", c_int32),
        ("turn", c_int32),  # which of the two letters is the latest
        ("letters", c_int32 * (2 * _LETTER)),
    )


class Machine(ctypes.Structure):
    _fields_ = (
        ("registers", _JumpBuffer),  # the scheduler's
        ("fibers", c_void_p),
        ("running", c_void_p),
        ("entry", c_void_p),
        ("parameters", c_void_p),
        ("ranges", c_void_p),  # pairs of a start and a size, of the memory that may be touched
        ("range_count", c_int64),
        ("shared", c_void_p),
        ("shared_bytes", c_int64),
        ("grid", c_int32 * 3),
        ("block", c_int32 * 3),
        ("block_number", c_int32),
        ("fault", c_int32),
        ("sink", c_int64 * 8),  # takes the place of a faulty access
    )


def stand_in(name: str) -> str:
    """The function that does the work of a GPU intrinsic, or of `CHECK`."""
    return name.replace("llvm.", "simulator.")


def emit(module: Module) -> None:
    _emit_switch(module.function(_SWITCH, VOID, [PTR, PTR]))
    _emit_wait(module.function(_WAIT, VOID, [I32]))
    _emit_main(module.function(_MAIN, VOID, []))
    _emit_start(module.function(START, VOID, [PTR, PTR, I64], ""))
    _emit_run(module.function(RUN_GRID, VOID, [], ""))
    _emit_check(module.function(CHECK, PTR, [PTR, I64, I64], ""))
    for dimension, name in enumerate("xyz"):
        for register in (device.THREAD, device.BLOCK):
            fn = module.function(stand_in(register + name), I32, [], "")
            _emit_coordinate(fn, dimension, is_thread=register == device.THREAD)
    _wait(module.function(stand_in(device.BARRIER), VOID, [I32], ""), _AT_BARRIER)
    module.function(stand_in(device.FENCE), VOID, [], "")
    # Blocks run one after another, so what a block waits for will never come.
    _fail(module.function(stand_in(device.SLEEP), VOID, [I32], ""), Fault.DEADLOCK)
    _fail(module.function(stand_in(device.TRAP), VOID, [], ""), Fault.TRAP)
    _emit_shuffle(module.function(stand_in(device.SHUFFLE), I32, [I32] * 4, ""))
    for is_turned, name in device.LOAD_TILES.items():
        _emit_load_tiles(module.function(stand_in(name), device.FOUR_WORDS, [PTR], ""), is_turned)
    for dtype, name in device.MULTIPLY.items():
        parameters = [device.HALF_PAIRS[dtype]] * 6 + [F32] * 4
        _emit_multiply(module.function(stand_in(name), device.FOUR_FLOATS, parameters, ""), dtype)


def _machine(fn: Function) -> Record:
    return Record.single(Machine, fn)


def _running(fn: Function) -> Record:
    return Record(Fiber, _machine(fn)["running"])


def _extents(fn: Function, field: str) -> list[Reg]:
    return [_machine(fn).at(field).offset(I32, k).load(I32) for k in range(3)]


def _wait(fn: Function, state: int) -> None:
    fn.call(_WAIT, VOID, [fn.const(I32, state)])


def _fail(fn: Function, fault: Fault) -> None:
    _machine(fn)["fault"] = fault
    _wait(fn, _ENDED)


def _emit_switch(fn: Function) -> None:
    """These two save no signal mask, so unlike `swapcontext` they make no system call."""
    saved, resumed = fn.parameters
    with fn.when(fn.call("_setjmp", I32, [saved]).eq(0)):
        fn.call("_longjmp", VOID, [resumed, fn.const(I32, 1)])
    fn.module.declarations["_setjmp"] += " returns_twice"


def _emit_wait(fn: Function) -> None:
    fiber = _running(fn)
    fiber["state"] = fn.parameters[0]
    fn.call(_SWITCH, VOID, [fiber.at("registers"), _machine(fn).at("registers")])


def _emit_main(fn: Function) -> None:
    with fn.repeat():
        _wait(fn, _ENDED)
        fn.call(_machine(fn)["entry"], VOID, [_machine(fn)["parameters"]])


def _emit_start(fn: Function) -> None:
    """Starts a fiber on a stack, and returns when it first waits."""
    fiber, stack, size = fn.parameters
    context = fn.alloca(_CONTEXT_BYTES, 16)
    _machine(fn)["running"] = fiber
    fn.call("getcontext", I32, [context])
    context.offset(I8, _STACK_FIELD).store(stack)
    context.offset(I8, _STACK_FIELD + 16).store(size)
    context.offset(PTR, 1).store(fn.const(PTR, 0))
    fn.call("makecontext", VOID, [context, fn.symbol(_MAIN), fn.const(I32, 0)])
    with fn.when(fn.call("_setjmp", I32, [_machine(fn).at("registers")]).eq(0)):
        fn.call("setcontext", I32, [context])


def _emit_run(fn: Function) -> None:
    machine = _machine(fn)
    blocks, threads = (x * y * z for x, y, z in (_extents(fn, "grid"), _extents(fn, "block")))
    fibers, warps = Record(Fiber, machine["fibers"]), (threads + (WARP - 1)) >> 5
    with fn.loop(0, blocks) as turn:
        machine["block_number"] = blocks - 1 - turn
        fn.call("memset", PTR, [machine["shared"], fn.const(I32, 0xFF), machine["shared_bytes"]])
        with fn.loop(0, threads) as number:
            fibers.after(number)["state"] = 0
            fibers.after(number)["turn"] = 0
        with fn.repeat() as again:
            states = Variable(fn.const(I32, 0))
            with fn.loop(0, warps) as step:
                first = (turn & 1).eq(0).select(step, warps - 1 - step) * WARP
                end = (first + WARP).intrinsic("smin", threads)
                states.value |= _run_warp(fibers, first, end)
                return_if(machine["fault"].ne(0))
            again.value = states.value.ne(0)
            with fn.when(states.value.eq(_AT_BARRIER | _ENDED)):
                machine["fault"] = Fault.DIVERGENT_BARRIER
                fn.ret()


def _run_warp(fibers: Record, first: Reg, end: Reg) -> Reg:
    """Returns the states that its threads have stopped in, leaving out those that take no part."""
    fn = first.fn
    machine, states = _machine(fn), Variable(first.like(0))
    # Threads past the greatest power of two may end at once, whatever the others do.
    x, y, z = _extents(fn, "block")
    leading = fn.call("llvm.ctlz.i32", I32, [x * y * z, fn.const(I1, False)])
    working = first.like(1) << 31 - leading
    with fn.repeat() as again:
        states.value = first.like(0)
        with fn.loop(first, end) as number:
            fiber = fibers.after(number)
            with fn.when(fiber["state"].ne(_ENDED)):
                machine["running"] = fiber.pointer
                fn.call(_SWITCH, VOID, [machine.at("registers"), fiber.at("registers")])
                state = fiber["state"]
                states.value |= (state.ne(_ENDED) | (number < working)).select(state, 0)
        again.value = states.value.eq(_IN_WARP)
    with fn.when((states.value & _IN_WARP).ne(0) & machine["fault"].eq(0)):
        machine["fault"] = Fault.DIVERGENT_WARP
    return states.value


def _emit_check(fn: Function) -> None:
    (address, size, alignment), machine = fn.parameters, _machine(fn)
    fault = Variable(fn.const(I32, Fault.OUT_OF_BOUNDS))
    with fn.loop(0, machine["range_count"]) as k:
        start, length = (machine["ranges"].offset(I64, 2 * k + n).load(I64) for n in range(2))
        offset = address.convert("ptrtoint", I64) - start
        with fn.when((offset >= 0) & (offset <= length - size)):
            with fn.when((offset & alignment - 1).eq(0), likely=True):
                fn.ret(address)
            fault.value = fn.const(I32, Fault.MISALIGNED)
    machine["fault"] = fault.value
    fn.ret(machine.at("sink"))


def _emit_coordinate(fn: Function, dimension: int, is_thread: bool) -> None:
    number = _running(fn)["number"] if is_thread else _machine(fn)["block_number"]
    extents = _extents(fn, "block" if is_thread else "grid")
    for extent in extents[:dimension]:
        number = number.binary("udiv", extent)
    fn.ret(number.binary("urem", extents[dimension]))


class _Post:
    """Leaves words for the other threads of the warp, and waits until they have left theirs.

    Two letters take turns, since a thread may post again before the others have read.
    """

    def __init__(self, words: list[Reg]) -> None:
        fn = words[0].fn
        self.fiber = fiber = _running(fn)
        fiber["turn"] = self.turn = fiber["turn"] ^ 1
        self.lane = fiber["number"] & WARP - 1
        for k, word in enumerate(words):
            self._word(fiber, fn.const(I32, k)).store(word)
        _wait(fn, _IN_WARP)

    def _word(self, fiber: Record, number: Reg) -> Reg:
        return fiber.at("letters").offset(I32, self.turn * _LETTER + number)

    def read(self, lane: Reg, number: Reg | int) -> Reg:
        return self._word(self.fiber.after(lane - self.lane), lane.like(number)).load(I32)


def _emit_shuffle(fn: Function) -> None:
    _, word, distance, _ = fn.parameters
    post = _Post([word])
    fn.ret(post.read(post.lane ^ distance, 0))


def _emit_multiply(fn: Function, dtype: DType) -> None:
    """Finds each element where PTX's manual says that a warp keeps it, by its row and column."""
    post = _Post([pair.bitcast(I32) for pair in fn.parameters[:6]])

    group, pair = post.lane >> 2, (post.lane & 3) * 2

    def elements(lines: list[Reg], words: list[Reg], depth: Reg) -> Reg:
        """A lane for each of the thread's four sums."""
        places = zip(lines, words, strict=True)
        pairs = pack([post.read((x & 7) * 4 + ((depth & 7) >> 1), word) for x, word in places])
        halves = pairs.binary("lshr", ((depth & 1) * 16).splat(4)).convert("trunc", I16)
        return emit_primitive("cast", [halves], dtype, DType.float32).convert("fpext", F64)

    rows, columns = [group, group, group + 8, group + 8], [pair, pair + 1] * 2
    sums = Variable(pack(fn.parameters[6:]).convert("fpext", F64))
    with fn.loop(fn.const(I32, 0), 16 // _GROUP) as half:
        terms = [sums.value]
        for depth in (half * _GROUP + k for k in range(_GROUP)):
            left = elements(rows, [(row >> 3) + half * 2 for row in rows], depth)
            terms.append(left * elements(columns, [half + 4] * 4, depth))
        sums.value = _truncated_sum(terms)
    _return_all(unpack(sums.value.convert("fptrunc", F32)))


def _truncated_sum(terms: list[Reg]) -> Reg:
    """How an A100's tensor core adds eight exact products to a float32, here all as float64.

    It keeps 24 bits of each term after the leading bit of the largest, and cuts off the rest. It
    cuts the sum to float32 too, so every error is towards zero.
    """
    words = I64.times(4)
    exponents = [term.bitcast(words) & 0x7FF << 52 for term in terms]
    largest = combine_all(exponents, lambda a, b: a.intrinsic("smax", b))
    # The limits lie outside all finite products but zero, and keep the unit a finite number.
    largest = largest.intrinsic("smax", 512 << 52).intrinsic("smin", 1536 << 52)
    unit = (largest - (_KEPT_BITS << 52)).bitcast(F64.times(4))
    cut = [emit_primitive("trunc", [x / unit], DType.float64, DType.float64) for x in terms]
    whole = combine_all(cut, Reg.__add__) * unit
    return (whole.bitcast(words) & -1 << 29).bitcast(whole.type)


def _emit_load_tiles(fn: Function, is_turned: bool) -> None:
    row = fn.call(CHECK, PTR, [fn.parameters[0], *[fn.const(I64, 16)] * 2])
    post = _Post([row.offset(I32, k).load(I32) for k in range(4)])

    def element(tile: int, pair: int) -> Reg:
        place = post.lane >> 2, (post.lane & 3) * 2 + pair
        line, column = place[::-1] if is_turned else place
        return post.read(line + 8 * tile, column >> 1).binary("lshr", (column & 1) * 16) & 0xFFFF

    _return_all([element(tile, 0) | element(tile, 1) << 16 for tile in range(4)])


def _return_all(values: list[Reg]) -> None:
    fn = values[0].fn
    result = fn.poison(fn.result)
    for k, value in enumerate(values):
        result = fn.emit(result.type, f"insertvalue {result}, {value}, {k}")
    fn.ret(result)
