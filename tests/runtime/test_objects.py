import ctypes
import dataclasses
import sys

import pytest

from fusewright.llvm.builder import F32, F64, I32, PTR, VOID, Module
from fusewright.llvm.objects import assembly, compile_module
from fusewright.llvm.processor import PROCESSORS
from fusewright.runtime.loader import Library
from fusewright.runtime.native import shared
from fusewright.runtime.native.system import system_of
from fusewright.runtime.system import host_processor
from tests.runtime.handmade import resident_bytes
from tests.support.systems import on_linux


def multiply_add(constant=1.5):
    module = Module()
    (pointer,) = module.function("f", VOID, [PTR], "").parameters
    x = pointer.load(F32.times(16))
    pointer.store(x * x + constant)
    return module


def test_vectors_are_full_width_where_the_cpu_prefers_less():
    intel = dataclasses.replace(PROCESSORS["avx512"], cpu="skylake-avx512")
    assert "ymm" not in assembly(multiply_add(), intel)


def test_features_that_a_virtual_machine_hides_are_not_used():
    hidden = dataclasses.replace(PROCESSORS["avx2"], cpu="skylake-avx512")
    assert "zmm" not in assembly(multiply_add(), hidden)


@pytest.mark.parametrize("processor", PROCESSORS.values(), ids=PROCESSORS)
def test_a_multiply_and_an_add_are_not_contracted(processor):
    text = assembly(multiply_add(), processor)
    assert "mul" in text and "fmadd" not in text and "fmla" not in text


@pytest.mark.parametrize("instruction", ["nonsense", "%x = add i32 %x, 1"])
def test_malformed_code_raises(instruction):
    module = Module()
    module.function("f", VOID, [], "").do(instruction)
    with pytest.raises(RuntimeError):
        compile_module(module, host_processor())


def test_code_may_call_the_c_library():
    module = Module()
    fn = module.function("f", F64, [F64], "")
    fn.ret(fn.call("cbrt", F64, [fn.parameters[0].binary("frem", 19)]))
    library = Library(compile_module(module, host_processor()))
    assert ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(library.address("f"))(27) == 2
    with pytest.raises(KeyError):
        library.address("g")


def test_code_may_look_for_a_function_in_a_library():
    maths = "ucrtbase" if sys.platform == "win32" else "libm.so.6"
    module = Module(triple=host_processor().triple)
    for k, place in enumerate([(maths, "cbrt"), (maths, "nothing"), ("nowhère", "cbrt")]):
        fn = module.function(f"f{k}", PTR, [], "")
        fn.ret(system_of(fn).find_function(fn, *place))
    library = Library(compile_module(module, host_processor()))
    found = [ctypes.CFUNCTYPE(ctypes.c_void_p)(library.address(f"f{k}"))() for k in range(3)]
    assert found == [ctypes.cast(ctypes.CDLL(maths).cbrt, ctypes.c_void_p).value, None, None]


def test_a_missing_function_raises():
    module = Module()
    module.function("f", VOID, [], "").call("not_in_this_process", I32, [])
    with pytest.raises(RuntimeError, match="not_in_this_process"):
        Library(compile_module(module, host_processor()))


@on_linux
def test_memory_is_flat_over_compilations():
    compile_module(multiply_add(), host_processor())
    before = resident_bytes()
    for k in range(500):
        compile_module(multiply_add(k), host_processor())
    assert resident_bytes() - before < 1 << 19


@pytest.mark.parametrize("name", ["sse", "neon"])
def test_the_runtime_builds_for_each_architecture(name):
    assert compile_module(shared.runtime_module(PROCESSORS[name]), PROCESSORS[name]).startswith(
        b"\x7fELF"
    )
