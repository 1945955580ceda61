"""A large module is compiled in pieces, which call one another once they are loaded."""

import ctypes
import threading

from fusewright.llvm.builder import I64, Module
from fusewright.llvm.parallel import PIECE_LINES, compile_pieces
from fusewright.runtime.loader import Library
from fusewright.runtime.system import host_processor

STEPS, ADDITIONS = 5, PIECE_LINES // 2


def chain():
    """Each step adds to its argument through a common helper, and one counts its calls too."""
    module = Module()
    module.globals["one"] = "private constant i64 1"
    module.globals["calls"] = "internal global i64 0"
    helper = module.function("helper", I64, [I64])
    helper.ret(helper.parameters[0] + helper.symbol("one").load(I64))
    entry = module.function("entry", I64, [I64], prefix="")
    total = entry.parameters[0]
    for k in range(STEPS):
        fn = module.function(f"step{k}", I64, [I64])
        module.separable.append(fn.name)
        value = fn.call("helper", I64, fn.parameters)
        for _ in range(ADDITIONS):
            value += 1
        if k == 0:
            fn.symbol("calls").store(fn.symbol("calls").load(I64) + 1)
        fn.ret(value)
        total = entry.call(fn.name, I64, [total])
    entry.ret(total + entry.symbol("calls").load(I64))
    return module


def test_pieces_share_helpers_constants_and_variables():
    objects = compile_pieces(chain(), host_processor())
    library = Library(*objects)
    entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(library.address("entry"))
    assert len(objects) == 3 and not library.imports
    assert [entry(0), entry(0)] == [STEPS * (ADDITIONS + 1) + calls for calls in (1, 2)]


def test_the_code_is_the_same_where_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    expected = compile_pieces(chain(), host_processor())
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert compile_pieces(chain(), host_processor()) == expected
