"""Compiles a unit to the files that run it outside Python."""

from __future__ import annotations

from dataclasses import replace

from fusewright.compiler.debugging.switches import dump
from fusewright.compiler.frozen import FrozenCompilation, without_unread
from fusewright.compiler.unit import Unit
from fusewright.graph.index import estimate, volume
from fusewright.runtime.system import host_processor
from fusewright.targets.cpu.compilation import CpuCompilation
from fusewright.targets.cpu.export.library import library_files
from fusewright.targets.manifest import with_keys
from fusewright.targets.options import Options
from fusewright.targets.pipeline import Compilation
from fusewright.targets.reproducer import reproducible
from fusewright.targets.weights import SUFFIX, WeightsWriter, bytes_of

Files = dict[str, bytes | memoryview]


def exported_files(unit: Unit, compilation: Compilation) -> Files:
    """By suffix. `compilation` is the unit's own."""
    dump(lambda: compilation)
    with reproducible(compilation, "export"):
        if isinstance(compilation, FrozenCompilation):
            return _library_with_weights(unit, compilation)
        if isinstance(compilation, CpuCompilation):
            return {**library_files(compilation.artefact(), size_names=unit.size_names)}
        files = compilation.export()
    return _with_plain_weights(unit, files) if unit.weights else {**files}


def _library_with_weights(unit: Unit, compilation: FrozenCompilation) -> Files:
    """The file holds weights as the kernels read them, folded and packed, and each only once."""
    once, whole = compilation.halves()
    always, kept = without_unread(whole, unit.frozen)
    binary, ports = always.artefact(), always.signature.inputs[unit.frozen.start :]
    writer = WeightsWriter([estimate(volume(x.shape)) * x.dtype.itemsize for x in ports])
    for k, array in zip(kept, writer.arrays, strict=False):
        array[...] = bytes_of(unit.weights[k - unit.frozen.start])
    slots = list(zip(writer.arrays, ports, strict=True))[len(kept) :]
    if prepared := [array.view(port.dtype) for array, port in slots]:
        once.load(_for_this_machine(once).artefact())(*unit.weights, out=prepared)
    weights = writer.finish(b"".join([*binary.code, unit.signature.name.encode()]))
    return {SUFFIX: weights.content, **library_files(binary, weights, unit.size_names)}


def _for_this_machine(once: CpuCompilation) -> CpuCompilation:
    """Packing is a loop nest like any other, so this machine can do it for another processor."""
    host = host_processor()
    if once.processor.triple == host.triple and once.processor.features <= host.features:
        return once
    plan = replace(once.plan, program=once.scheduled.program)
    return CpuCompilation(once.graph, once.signature, Options()).restarted(
        plan=plan, processor=host
    )


def _with_plain_weights(unit: Unit, files: dict[str, bytes]) -> Files:
    """A device's code opens no files, so the JSON says where its caller finds each weight."""
    writer = WeightsWriter([array.nbytes for array in unit.weights])
    for array, weight in zip(writer.arrays, unit.weights, strict=True):
        array[...] = bytes_of(weight)
    weights = writer.finish(files[".json"])
    where = {"inputs": list(unit.frozen), "offsets": weights.offsets}
    about = with_keys(files[".json"], weights=weights.about(unit.signature.name) | where)
    return {SUFFIX: weights.content, **files, ".json": about}
