"""A CPU kernel as a shared library, with its header and its JSON."""

from __future__ import annotations

from fusewright.errors import UnsupportedError
from fusewright.llvm.processor import PROCESSORS, Processor
from fusewright.runtime.binary import Binary
from fusewright.targets.cpu.export import threads
from fusewright.targets.cpu.export.entries import Entries, entries_object
from fusewright.targets.cpu.export.header import header
from fusewright.targets.cpu.export.linker import link
from fusewright.targets.manifest import manifest, stored_size
from fusewright.targets.platform import Platform

# MindSpore's "avx" stands for AVX2, unless it also names one of these older processors.
_FEATURES = {"sse": "sse", "avx": "avx2", "avx2": "avx2", "avx512": "avx512", "neon": "neon"}
_BEFORE_AVX2 = {"sandybridge", "corei7-avx", "ivybridge", "core-avx-i"}
_PLAINEST = {"x86_64": "sse", "aarch64": "neon"}


def library_files(binary: Binary) -> dict[str, bytes]:
    processor, entries = binary.processor, Entries.of(binary)
    objects = [binary.code, entries_object(binary), threads.pool_object(processor)]
    library = link(objects, [*filter(None, entries), threads.LAUNCH], unique=[threads.LAUNCH])
    sizes = [
        {"name": str(symbol), "input": k, "axis": axis, "least": symbol.least}
        for symbol, (k, axis) in binary.sources.items()
    ]
    keys = {
        "callName": entries.call,
        "shapeName": entries.shape,
        "sizes": sizes,
        "scratch": stored_size(binary.scratch),
        "stack": binary.stack,
        "checks": [failure.message for failure in binary.signature.failures],
        "triple": processor.triple,
        "features": sorted(processor.features),
    }
    about = manifest(binary.signature, "cpu", entries.mindspore, library, **keys)
    return {".so": library, ".h": header(binary), ".json": about}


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
