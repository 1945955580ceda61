"""A large module is compiled in pieces, which call one another once they are loaded."""

import ctypes
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from fusewright.llvm.builder import I64, Module
from fusewright.llvm.parallel import release_compiler_memory
from fusewright.llvm.pieces import PIECE_LINES, Pieces
from fusewright.runtime.loader import Library
from fusewright.runtime.system import host_processor

STEPS, ADDITIONS = 5, PIECE_LINES // 2


def compile_pieces(module, processor):
    return Pieces(processor).finish(module)()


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


def test_pieces_do_not_depend_on_when_they_are_cut():
    module, pieces = chain(), Pieces(host_processor())
    names, module.separable = module.separable, []
    for name in names:
        module.separable.append(name)
        pieces.advance(module)
    assert pieces.finish(module)() == compile_pieces(chain(), host_processor())


def test_several_threads_may_wait_for_the_same_code():
    code = Pieces(host_processor()).finish(chain())
    with ThreadPoolExecutor(4) as threads:
        found = {waiter.result() for waiter in [threads.submit(code) for _ in range(4)]}
    assert found == {compile_pieces(chain(), host_processor())}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_gets_the_code_that_its_parent_began():
    expected = compile_pieces(chain(), host_processor())
    code = Pieces(host_processor()).finish(chain())
    if not (child := os.fork()):
        os._exit(code() != expected)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_llvm_still_works_once_its_pages_are_released():
    def mapped_kilobytes():
        return int(Path("/proc/self/status").read_text().split("RssFile:")[1].split()[0])

    expected, before = compile_pieces(chain(), host_processor()), mapped_kilobytes()
    release_compiler_memory()
    assert mapped_kilobytes() < before - 5000
    assert compile_pieces(chain(), host_processor()) == expected
