"""Every primitive compiles for every target, into code that needs no library."""

import itertools
import re

import llvmlite.binding as llvm
import pytest

from fusewright.graph.dtypes import DType
from fusewright.graph.primitives import PRIMITIVES
from fusewright.llvm.builder import PTR, VOID, Module
from fusewright.llvm.objects import assembly, target, using_llvm
from fusewright.llvm.processor import PROCESSORS
from fusewright.llvm.scalar import emit_primitive, register_type

from .harness import add_loop

_SOURCES = (DType.int8, DType.uint32, DType.int64, DType.float32, DType.float64)


def add_cast_chains(module, lanes):
    """LLVM may merge two conversions into one that the processor lacks."""
    fn = module.function("chains", VOID, [PTR], prefix="")
    (memory,) = fn.parameters
    for other in _SOURCES:
        for chain in itertools.permutations([DType.float16, DType.float32, other]):
            value = memory.load(register_type(chain[0]).times(lanes))
            for source, result in itertools.pairwise(chain):
                value = emit_primitive("cast", [value], source, result)
            fn.do(f"store volatile {value}, {memory}")


def everything(features, lanes):
    module = Module(features)
    cases = [("cast", a, b) for a in DType for b in DType if a.is_half or b.is_half]
    cases += [("cast", a, b) for a in _SOURCES[3:] for b in (DType.uint32, DType.uint64)]
    cases += [("cast", DType.uint64, b) for b in _SOURCES[3:]]
    for name, row in PRIMITIVES.items():
        cases += [(name, a, None) for a in _SOURCES if row.meaning and a.kind in row.kinds]
    for number, case in enumerate(cases):
        add_loop(module, f"loop{number}", *case, lanes=lanes)
    add_cast_chains(module, lanes)
    return module


@pytest.mark.parametrize(
    ("name", "lanes"), [("sse", 1), ("sse", 4), ("avx2", 8), ("avx512", 16), ("neon", 4)]
)
def test_processors(name, lanes):
    text = assembly(everything(PROCESSORS[name].features, lanes), PROCESSORS[name])
    callees = set(re.findall(r"^\s+(?:callq?|bl)\s+(\S+)", text, re.MULTILINE))
    callees |= set(re.findall(r"(\w+)@(?:PLT|GOTPCREL)", text))
    assert callees
    assert callees <= set(re.findall(r"^(\S+):", text, re.MULTILINE))


def test_nvptx():
    module = everything(frozenset({"nvptx"}), lanes=1)
    with using_llvm():
        machine = target("nvptx64-nvidia-cuda").create_target_machine("sm_70", opt=2)
        header = f'target datalayout = "{machine.target_data}"\n'
        text = machine.emit_assembly(llvm.parse_assembly(header + str(module)))
    assert "fma.rn.f32" in text
    assert ".extern" not in text
    assert ".approx" not in text
