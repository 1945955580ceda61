"""Code that finds out whether the processor has the instructions that a library was built for."""

from __future__ import annotations

from collections.abc import Mapping

from fusewright.llvm.builder import I1, I8, I32, I64, VOID, Function, Reg
from fusewright.llvm.processor import PROCESSORS, Processor
from fusewright.runtime.native.records import c_bytes, is_arm, return_if

_EAX, _EBX, _ECX, _EDX = range(4)
_EXTENDED = 0x8000_0000

# By leaf, subleaf and register: the bits of the features that compiled arithmetic can come to use.
_CPUID = {
    (1, 0, _ECX): {
        0: "sse3",
        9: "ssse3",
        12: "fma",
        19: "sse4.1",
        20: "sse4.2",
        22: "movbe",
        23: "popcnt",
        27: "avx",  # OSXSAVE, without which `_SAVED_REGISTERS` cannot be read
        28: "avx",
        29: "f16c",
    },
    (7, 0, _EBX): {
        3: "bmi",
        5: "avx2",
        8: "bmi2",
        16: "avx512f",
        17: "avx512dq",
        21: "avx512ifma",
        28: "avx512cd",
        30: "avx512bw",
        31: "avx512vl",
    },
    (7, 0, _ECX): {
        1: "avx512vbmi",
        6: "avx512vbmi2",
        8: "gfni",
        11: "avx512vnni",
        12: "avx512bitalg",
        14: "avx512vpopcntdq",
    },
    (7, 0, _EDX): {23: "avx512fp16"},
    (7, 1, _EAX): {4: "avxvnni", 5: "avx512bf16", 23: "avxifma"},
    (7, 1, _EDX): {4: "avxvnniint8", 5: "avxneconvert", 10: "avxvnniint16", 21: "egpr"},
    (_EXTENDED + 1, 0, _ECX): {5: "lzcnt", 6: "sse4a", 11: "xop", 16: "fma4", 21: "tbm"},
}
# The bits of XCR0, by which the operating system says that it keeps a feature's registers.
_SAVED_REGISTERS = {2: "avx", 5: "avx512f", 6: "avx512f", 7: "avx512f", 19: "egpr"}
# For aarch64, the bits of AT_HWCAP and AT_HWCAP2.
_CAPABILITIES = {
    16: {8: "lse", 9: "fullfp16", 20: "dotprod", 22: "sve"},
    26: {1: "sve2", 13: "i8mm", 14: "bf16"},
}

# void cpuid(int32 leaf, int32 subleaf, int32 registers[4]). LLVM has no intrinsic for it, and
# llvmlite assembles only for the host.
_CPUID_CODE = bytes.fromhex(
    "53 89f8 89f1 4889d7"  # push rbx; mov eax, edi; mov ecx, esi; mov rdi, rdx
    "0fa2"  # cpuid
    "8907 895f04 894f08 89570c"  # store eax, ebx, ecx and edx at rdi
    "5b c3"  # pop rbx; ret
)


def plainest(processor: Processor) -> Processor:
    """What every processor of the same architecture can run."""
    if "neon" in processor.features:
        return PROCESSORS["neon"]
    return Processor(PROCESSORS["sse"].triple, "x86-64", frozenset({"sse", "sse2"}))


def can_run(fn: Function, processor: Processor) -> Reg:
    """Whether code for `processor` runs here. A yes is kept, since `cpuid` takes microseconds."""
    module = fn.module
    if "has_features" not in module.functions:
        module.globals["was_checked"] = "internal global i8 0"
        _emit_check(module.function("has_features", I1, []), processor.features)
    return fn.call("has_features", I1, [])


def _emit_check(fn: Function, features: frozenset[str]) -> None:
    flag, yes = fn.symbol("was_checked"), fn.const(I1, True)
    with fn.when(fn.emit(I8, f"load atomic i8, {flag} monotonic, align 1").ne(0), likely=True):
        fn.ret(yes)

    def require(word: Reg, bits: Mapping[int, str]) -> None:
        wanted = sum(1 << bit for bit, feature in bits.items() if feature in features)
        return_if((word & wanted).ne(wanted), fn.const(I1, False))

    if is_arm(fn.module):
        for entry, bits in _CAPABILITIES.items():
            require(fn.call("getauxval", I64, [fn.const(I64, entry)]), bits)
    else:
        for (leaf, subleaf, register), bits in _CPUID.items():
            if not features.isdisjoint(bits.values()):
                exists = _cpuid(fn, leaf & _EXTENDED, 0, _EAX).compare("uge", leaf)
                require(exists.select(_cpuid(fn, leaf, subleaf, register), 0), bits)
        if "avx" in features:
            require(fn.call("llvm.x86.xgetbv", I64, [fn.const(I32, 0)]), _SAVED_REGISTERS)
    fn.do(f"store atomic i8 1, {flag} monotonic, align 1")
    fn.ret(yes)


def _cpuid(fn: Function, leaf: int, subleaf: int, register: int) -> Reg:
    """The linker maps constants as it does code, so they can be called."""
    code, registers = c_bytes(fn, "cpuid", _CPUID_CODE), fn.alloca(16)
    fn.call(code, VOID, [fn.const(I32, leaf), fn.const(I32, subleaf), registers])
    return registers.offset(I32, register).load(I32)
