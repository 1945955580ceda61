"""Reads and writes arrays. Nothing is unpickled, and a file is written whole or not at all."""

from __future__ import annotations

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from fusewright.compiler.unit import SampleSizes, Unit
from fusewright.errors import FusewrightError
from fusewright.graph.dtypes import DType
from fusewright.graph.primitives import Array
from fusewright.graph.signature import Port
from fusewright.system.files import replacing


def inputs_for(unit: Unit, paths: Sequence[Path], seed: int, sizes: SampleSizes) -> list[Array]:
    return read_arrays(paths, unit.interface.inputs) if paths else unit.sample(seed, sizes)


def read_arrays(paths: Sequence[Path], ports: Sequence[Port]) -> list[Array]:
    """A .npy file for each port, or one .npz keyed by the ports' names or by arr_0, arr_1, ..."""
    loaded = [_load(path) for path in paths]
    if len(loaded) == 1 and isinstance(named := loaded[0], dict):
        keys = [p.name if p.name in named else f"arr_{k}" for k, p in enumerate(ports)]
        for key, port in zip(keys, ports, strict=True):
            if key not in named:
                raise FusewrightError(f"{paths[0]} has no array {port.name!r} or {key!r}")
        loaded = [named[key] for key in keys]
    arrays = [array for array in loaded if isinstance(array, np.ndarray)]
    if len(arrays) < len(loaded) or len(arrays) != len(ports):
        raise FusewrightError(
            f"give one .npz file, or a .npy file for each of {len(ports)} inputs, each after a -i"
        )
    # NumPy's format knows bfloat16 only as two raw bytes.
    return [
        x.view(port.dtype) if x.dtype == "V2" and port.dtype == DType.bfloat16.numpy else x
        for x, port in zip(arrays, ports, strict=True)
    ]


def _load(path: Path) -> Array | dict[str, Array]:
    try:
        with open(path, "rb") as file:
            content = np.load(file, allow_pickle=False)
            return content if isinstance(content, np.ndarray) else dict(content)
    except Exception as error:  # a damaged file fails in NumPy, zipfile, zlib or tokenize
        cause = error.strerror if isinstance(error, OSError) else "not a file of numeric arrays"
        raise FusewrightError(f"cannot read {path}: {cause}") from None


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    if path.suffix == ".npy" and len(arrays) != 1:
        raise FusewrightError(f"{path} cannot hold {len(arrays)} results; name a .npz file")
    with replacing(path) as file:
        if path.suffix == ".npy":
            np.save(file, next(iter(arrays.values())))
            return
        with zipfile.ZipFile(file, "w") as archive:  # `savez` reserves some names for itself
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
