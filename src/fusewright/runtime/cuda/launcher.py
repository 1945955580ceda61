"""Runs a program's launches in turn, on a device or in the simulator."""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from fusewright.backends.cuda.abi import Launches
from fusewright.graph.index import Atom, evaluate
from fusewright.graph.signature import Signature


class LoadedModule(Protocol):
    def function(self, name: str) -> Any: ...

    def launch(self, function: Any, shape: Sequence[int], stream: int, parameters: int) -> None:
        """`shape` is the grid's and then the block's. `parameters` is the address of a `void **`,
        which is read before this returns."""

    def is_set(self, address: int, stream: int) -> bool:
        """Waits for the stream, and tests a byte of device memory."""


@dataclass(frozen=True)
class SizedLaunches:
    """What is left to do once the symbols have values."""

    sizes: tuple[int, ...]
    workspace: int
    steps: tuple[tuple[Any, tuple[int, ...], int, tuple[tuple[int, int], ...]], ...]


class Launcher:
    """Each launch's parameters point into one frame, so a call only has to fill that."""

    def __init__(self, module: LoadedModule, launches: Launches, signature: Signature) -> None:
        self._module, self._launches, self._signature = module, launches, signature
        self._functions = [module.function(launch.name) for launch in launches.launches]
        words = len(signature.ports) + 1 + len(launches.symbols)
        self._frame, self._fill = (ctypes.c_uint64 * words)(), struct.Struct(f"{words}Q").pack_into
        start = ctypes.addressof(self._frame)
        self._parameters = [
            (ctypes.c_void_p * len(x.parameters))(*(start + 8 * slot for slot in x.parameters))
            for x in launches.launches
        ]
        self._lock = threading.Lock()

    def sized(self, sizes: Mapping[Atom, int]) -> SizedLaunches:
        steps = []
        each = zip(self._launches.launches, self._functions, self._parameters, strict=True)
        for launch, function, parameters in each:
            shape = tuple(evaluate(extent, sizes) for extent in (*launch.grid, *launch.block))
            checks = tuple((k, evaluate(offset, sizes)) for k, offset in launch.checks)
            if shape[0]:
                steps.append((function, shape, ctypes.addressof(parameters), checks))
        values = tuple(sizes[symbol] for symbol in self._launches.symbols)
        return SizedLaunches(values, evaluate(self._launches.workspace, sizes), tuple(steps))

    def run(self, sized: SizedLaunches, arrays: Sequence[int], workspace: int, stream: int) -> None:
        """`arrays` has the address of each of the signature's ports."""
        with self._lock:
            self._fill(self._frame, 0, *arrays, workspace, *sized.sizes)
            for function, shape, parameters, checks in sized.steps:
                self._module.launch(function, shape, stream, parameters)
                for number, offset in checks:
                    if self._module.is_set(workspace + offset, stream):
                        failure = self._signature.failures[number]
                        raise failure.error(failure.message)
