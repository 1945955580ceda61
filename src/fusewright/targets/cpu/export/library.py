"""A CPU kernel as a shared library, with its header and its JSON."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType

from fusewright.errors import UnsupportedError
from fusewright.graph.index import Symbol
from fusewright.llvm.processor import PROCESSORS, Processor
from fusewright.runtime.binary import Binary
from fusewright.targets.cpu.export import threads
from fusewright.targets.cpu.export.entries import entries_object
from fusewright.targets.cpu.export.header import header
from fusewright.targets.cpu.export.interface import Interface
from fusewright.targets.cpu.export.linker import link
from fusewright.targets.manifest import manifest, stored_size
from fusewright.targets.platform import Platform
from fusewright.targets.weights import Weights

# MindSpore's "avx" stands for AVX2, unless it also names one of these older processors.
_FEATURES = {"sse": "sse", "avx": "avx2", "avx2": "avx2", "avx512": "avx512", "neon": "neon"}
_BEFORE_AVX2 = {"sandybridge", "corei7-avx", "ivybridge", "core-avx-i"}
_PLAINEST = {"x86_64": "sse", "aarch64": "neon"}


def library_files(
    binary: Binary,
    weights: Weights | None = None,
    size_names: Mapping[Symbol, str] = MappingProxyType({}),
) -> dict[str, bytes]:
    """`size_names` say what the source program calls the run-time sizes."""
    processor, interface = binary.processor, Interface(binary, weights)
    objects = [*binary.code, entries_object(interface), threads.pool_object(processor)]
    library = link(objects, [*interface.exports, threads.LAUNCH], unique=[threads.LAUNCH])
    sizes = [
        {"name": str(symbol), "input": k, "axis": axis, "least": symbol.least}
        | ({"label": size_names[symbol]} if symbol in size_names else {})
        for symbol, (k, axis) in binary.sources.items()
    ]
    keys: dict[str, object] = {
        "callName": interface.function("call"),
        "shapeName": interface.function("shape"),
        "sizes": sizes,
        "requirements": [stored_size(x.size) for x in binary.signature.requirements],
        "scratch": stored_size(binary.scratch),
        "stack": binary.stack,
        "checks": [failure.message for failure in binary.signature.failures],
        "triple": processor.triple,
        "features": sorted(processor.features),
    }
    if weights:
        keys["weights"] = weights.about(binary.signature.name)
        keys |= {"loadName": interface.function("load"), "unloadName": interface.function("unload")}
    entry = interface.function("kernel") if interface.serves_mindspore else None
    about = manifest(interface.signature, "cpu", entry, library, **keys)
    return {".so": library, ".h": header(interface, size_names), ".json": about}


def described_processor(platform: Platform) -> Processor | None:
    """None if the description is for another kind of device, or does not say."""
    if platform.process != "cpu":
        return None
    if platform.system not in (None, "linux"):
        raise _unsupported("system", platform.system)
    if platform.arch not in (None, *_PLAINEST):
        raise _unsupported("arch", platform.arch)
    if not platform.feature:
        return PROCESSORS[_PLAINEST[platform.arch]] if platform.arch else None
    name = _FEATURES.get(platform.feature)
    if name is None or not PROCESSORS[name].triple.startswith(platform.arch or ""):
        raise _unsupported("feature", platform.feature)
    return PROCESSORS["sse" if name == "avx2" and platform.cpu in _BEFORE_AVX2 else name]


def _unsupported(key: str, value: str | None) -> UnsupportedError:
    return UnsupportedError(f"target_info: cannot export for {key} {value!r:.60}; name a processor")
