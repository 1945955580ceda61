"""Runs the vendor's passes over HIVM MLIR: those for the device, and those for a CPU."""

from __future__ import annotations

import importlib.util
import re
import shutil
import subprocess
from pathlib import Path

from fusewright.errors import UnsupportedError
from fusewright.targets.ascend.codegen.cube import MULTIPLY
from fusewright.targets.ascend.codegen.program import BLOCK_NUMBER, ENTRY_ATTRIBUTES
from fusewright.targets.ascend.schedule.device import Device

_TO_UPSTREAM = "--execution-engine-convert-hivm-to-upstream"
_TO_LLVM = (
    "--one-shot-bufferize",
    "--canonicalize",
    "--convert-linalg-to-loops",
    "--buffer-deallocation",
    "--expand-strided-metadata",
    "--lower-affine",
    "--arith-expand=include-bf16=true",
    "--convert-scf-to-cf",
    "--convert-math-to-llvm",
    "--convert-arith-to-llvm",
    "--finalize-memref-to-llvm",
    "--convert-func-to-llvm=use-bare-ptr-memref-call-conv",
    "--convert-cf-to-llvm",
    "--reconcile-unrealized-casts",
    "--canonicalize",
)
_MULTIPLICATION = re.compile(
    rf"{MULTIPLY} (?P<marks>.*?) "
    r"ins\((?P<a>\S+), (?P<b>\S+), (?P<is_first>\S+), (?P<m>\S+), (?P<k>\S+), (?P<n>\S+) : "
    r"(?P<a_type>\S+x(?P<element>b?f\d+)>), (?P<b_type>\S+), .*outs\((?P<c>\S+) .* (?P<type>\S+)"
)
# The CPU lowering stores only from memrefs.
_TENSOR_STORE = re.compile(r"hivm\.hir\.store ins\(%(\d+) : tensor<(\S+)>\)")
_PLAIN_STORE = r"""%view\1 = bufferization.to_memref %\1 : memref<\2, strided<[?, ?], offset: ?>>
hivm.hir.store ins(%view\1 : memref<\2, strided<[?, ?], offset: ?>>)"""
_PLAIN_PRODUCT = """scf.execute_region -> {type} {{
  %start = arith.constant 0 : index
  %one = arith.constant 1 : index
  %zero = arith.constant 0.0 : f32
  %all = scf.for %i = %start to {m} step %one iter_args(%above = {c}) -> {type} {{
    %row = scf.for %j = %start to {n} step %one iter_args(%before = %above) -> {type} {{
      %sum = scf.for %l = %start to {k} step %one iter_args(%so_far = %zero) -> f32 {{
        %a = tensor.extract {a}[{a_at}] : {a_type}
        %b = tensor.extract {b}[{b_at}] : {b_type}
        %wide_a = arith.{widen} %a : {element} to f32
        %wide_b = arith.{widen} %b : {element} to f32
        %term = arith.mulf %wide_a, %wide_b : f32
        %more = arith.addf %so_far, %term : f32
        scf.yield %more : f32
      }}
      %held = tensor.extract %before[%i, %j] : {type}
      %kept = arith.select {is_first}, %zero, %held : f32
      %new = arith.addf %kept, %sum : f32
      %after = tensor.insert %new into %before[%i, %j] : {type}
      scf.yield %after : {type}
    }}
    scf.yield %row : {type}
  }}
  scf.yield %all : {type}
}}"""


def vendor_tool(name: str) -> Path:
    package = importlib.util.find_spec("ascendnpuir")
    if package is None or package.origin is None:
        raise UnsupportedError(
            "the Ascend compiler passes are missing: pip install 'fusewright[ascend]'"
        )
    return Path(package.origin).parent / "bin" / name


def translator() -> Path:
    """The vendor's tools are built on MLIR 19, but do not write LLVM IR."""
    found = shutil.which("mlir-translate-19") or shutil.which("mlir-translate")
    if found is None:
        raise UnsupportedError(
            "ascend-sim needs mlir-translate 19 beside the extra 'fusewright[ascend]': "
            "apt-get install mlir-19-tools"
        )
    return Path(found)


def lower_for_device(text: str, device: Device) -> str:
    """Through memory planning, with double buffers, and the insertion of synchronisation."""
    return _run(
        text,
        vendor_tool("bishengir-opt"),
        f"--hacc-append-device-spec=target={device.name}",
        "--optimize-hivm-pipeline=enable-auto-multi-buffer=true",
    )


def lower_for_cpu(text: str) -> str:
    """LLVM IR, in which each entry takes the number of a block before its own arguments."""
    # The lowering crashes on a module with two functions, so each gets one of its own.
    functions = re.findall(r"func\.func .*?^  }", text, re.MULTILINE | re.DOTALL)
    text = "\n// -----\n".join(f.replace("(", "(%block : i64, ", 1) for f in functions)
    text = text.replace(BLOCK_NUMBER, "llvm.freeze %block : i64").replace(ENTRY_ATTRIBUTES, "")
    text = _without_cube(text)
    # Only the newer of the wheel's two tools lowers casts, comparisons and selects, and only the
    # older one loads and stores. The newer one's reductions have one more attribute.
    text = text.replace("reduce_dims", "unsigned_src = false reduce_dims")
    text = _run(text, vendor_tool("bishengir-opt-a5"), _TO_UPSTREAM)
    # Reductions then work in place. A copy would be LLVM 19 IR that llvmlite no longer reads.
    text = text.replace(" restrict :", " restrict writable :")
    text = _run(text, vendor_tool("bishengir-opt"), _TO_UPSTREAM, *_TO_LLVM)
    return _run(text, translator(), "--mlir-to-llvmir")


def _without_cube(text: str) -> str:
    """The vendor cannot lower the cube unit's instruction for a CPU, so loops stand in for it."""

    def loops(found: re.Match[str]) -> str:
        return _PLAIN_PRODUCT.format(
            **found.groupdict(),
            a_at="%l, %i" if "a_transpose" in found["marks"] else "%i, %l",
            b_at="%j, %l" if "b_transpose" in found["marks"] else "%l, %j",
            widen="bitcast" if found["element"] == "f32" else "extf",
        )

    return _TENSOR_STORE.sub(_PLAIN_STORE, _MULTIPLICATION.sub(loops, text))


def _run(text: str, tool: Path, *flags: str) -> str:
    done = subprocess.run(
        [tool, "--mlir-disable-threading", "--split-input-file", *flags],
        input=text,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        error = re.search(r"error: (.{,200})", done.stderr)
        reason = error[1] if error else f"it ended with status {done.returncode}"
        raise UnsupportedError(f"{tool.name} refused the kernel: {reason}")
    return done.stdout
