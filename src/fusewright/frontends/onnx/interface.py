"""What a caller sees of a model. It is cached, so that a restart need not parse the file."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fusewright.errors import ArgumentError
from fusewright.frontends.onnx import limits
from fusewright.graph.primitives import Array


@dataclass(frozen=True)
class NodeArg:
    """An input or an output. A dimension is a number, a name, or None if the model is silent."""

    name: str
    type: str  # as ONNX writes it: "tensor(float)"
    shape: list[int | str | None]
    dtype: np.dtype[Any] = field(repr=False)
    has_rank: bool = field(repr=False)


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


@dataclass(frozen=True)
class Interface:
    """`overridable` are the inputs that have an initializer, and `locations` the external data."""

    inputs: tuple[NodeArg, ...]
    overridable: tuple[NodeArg, ...]
    outputs: tuple[NodeArg, ...]
    metadata: ModelMetadata
    locations: tuple[str, ...]

    def checked(self, feeds: Mapping[str, Any]) -> dict[str, Array]:
        """The feeds as dense arrays, in the model's order."""
        if missing := [port.name for port in self.inputs if port.name not in feeds]:
            raise ArgumentError(f"these inputs are missing from the feed: {_listed(missing)}")
        ports = {port.name: port for port in self.inputs + self.overridable}
        if unknown := [name for name in feeds if name not in ports]:
            known = _listed([port.name for port in self.inputs])
            raise ArgumentError(f"the model has no input {unknown[0]!r}; it takes {known}")
        return {name: _checked(port, feeds[name]) for name, port in ports.items() if name in feeds}


def working_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Floats of one byte are computed with as float32, and integers of a few bits as bytes."""
    if dtype.itemsize > 1 or dtype.name in ("bool", "int8", "uint8"):
        return dtype
    return np.dtype({"f": np.float32, "i": np.int8, "u": np.uint8}[dtype.name[0]])


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names)) or "none"


def _checked(port: NodeArg, value: Any) -> Array:
    place = f"input {port.name!r}"
    if type(value) is not np.ndarray and isinstance(value, np.ma.MaskedArray):
        raise ArgumentError(f"{place} is a masked array, whose mask would be lost")
    try:
        array = np.asarray(value)
        is_cut = array.size and array.dtype.kind == "f" and port.dtype.kind in "biu"
        if isinstance(value, list | int | float) and not is_cut:  # Python's numbers have no width
            array = np.asarray(value, port.dtype)
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise ArgumentError(f"{place} is not an array of {port.dtype}: {error}") from None
    if not np.can_cast(array.dtype, port.dtype, "equiv"):
        found = type(value).__name__ if array.dtype == object else array.dtype
        raise ArgumentError(f"{place} must be an array of {port.dtype}, not {found}")
    fits = array.ndim == len(port.shape) and all(
        size == given or not isinstance(size, int)
        for size, given in zip(port.shape, array.shape, strict=True)
    )
    if port.has_rank and not fits:
        raise ArgumentError(f"{place} must have the shape {port.shape}, not {list(array.shape)}")
    if array.ndim > limits.RANK:
        raise ArgumentError(f"{place} has more than {limits.RANK} dimensions")
    return np.require(array, working_type(port.dtype), ["C", "A"])
