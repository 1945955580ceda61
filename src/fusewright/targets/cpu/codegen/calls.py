"""Emits the steps that are not kernels."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.graph.callees.draws import Draw
from fusewright.graph.callees.external import ExternalCall
from fusewright.kernel.ir import Invocation
from fusewright.llvm.builder import I32, I64, PTR, Function, Reg, Variable
from fusewright.llvm.draws import emit_draw
from fusewright.runtime.native.system import system_of
from fusewright.targets.cpu.codegen.place import Place


def emit_invocation(place: Place, step: Invocation, share: tuple[Reg, Reg] | None) -> None:
    """A call is one block, which runs if it lies in `share`, or if that is None."""
    callee, pointers = step.callee, [place.pointers[buffer] for buffer in step.arguments]
    assert isinstance(callee, Draw | ExternalCall)
    first, last = share or (place.index(0), place.index(1))
    with place.fn.when(first < last):
        if isinstance(callee, Draw):
            emit_draw(callee, *pointers)
        else:
            _call_external(place, callee, pointers)


def _call_external(place: Place, callee: ExternalCall, pointers: Sequence[Reg]) -> None:
    fn, null = place.fn, place.fn.const(PTR, 0)
    places, shapes, dtypes = zip(*callee.parameters, strict=True)
    arguments = [
        fn.const(I32, len(places)),
        _table(fn, [pointers[k] for k in places]),
        _table(fn, [fn.const(I32, len(shape)) for shape in shapes]),
        _table(fn, [_table(fn, [place.index(size) for size in shape]) for shape in shapes]),
        _table(fn, [_constant(fn, dtype.name.encode()) for dtype in dtypes]),
        null,
        _table(fn, [_constant(fn, x) if x else null for x in callee.extra])
        if callee.extra
        else null,
    ]
    function, status = _look_up(fn, callee), Variable(fn.const(I32, -1))
    with fn.when(function.ne(0), likely=True):
        status.value = fn.call(function, I32, arguments)
    pointers[-1].store(status.value)


def _look_up(fn: Function, callee: ExternalCall) -> Reg:
    """The first call finds the function by name, so that the code holds no address."""
    name = f"external{len(fn.module.globals)}"
    fn.module.globals[name] = "internal global ptr null, align 8"
    found = Variable(fn.emit(PTR, f"load atomic ptr, {fn.symbol(name)} acquire, align 8"))
    with fn.when(found.value.eq(0), likely=False):
        found.value = system_of(fn).find_function(fn, callee.library, callee.symbol)
        fn.do(f"store atomic {found.value}, {fn.symbol(name)} release, align 8")
    return found.value


def _table(fn: Function, entries: Sequence[Reg]) -> Reg:
    start = fn.alloca(len(entries) * I64.bits // 8)
    for k, entry in enumerate(entries):
        start.offset(entry.type, k).store(entry)
    return start


def _constant(fn: Function, content: bytes) -> Reg:
    """The bytes, with a zero after them."""
    name, escaped = f"bytes{len(fn.module.globals)}", "".join(f"\\{x:02x}" for x in content)
    fn.module.globals[name] = (
        f'private constant [{len(content) + 1} x i8] c"{escaped}\\00", align 8'
    )
    return fn.symbol(name)
