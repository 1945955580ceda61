"""Runs a program's launches in turn, on a device or in the simulator."""

from __future__ import annotations

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from fusewright.errors import FusewrightError
from fusewright.graph.callees.external import ExternalCall
from fusewright.graph.index import Atom, Size, evaluate
from fusewright.graph.signature import Failure, Signature
from fusewright.targets.cuda.codegen.abi import (
    Action,
    Check,
    HostCall,
    Launch,
    Launches,
    Multiplication,
)


class LoadedModule(Protocol):
    def function(self, name: str) -> Any: ...

    def launch(self, function: Any, shape: Sequence[int], stream: int, parameters: int) -> None:
        """`shape` is the grid's and then the block's. `parameters` is the address of a `void **`,
        which is read before this returns."""

    def copy(self, target: int, source: int, count: int, stream: int) -> None: ...

    def made_current(self) -> AbstractContextManager[None]:
        """While it lasts, other code's launches go to this module's device."""

    def is_set(self, address: int, stream: int) -> bool:
        """Waits for the stream, and tests a byte of device memory."""


class SizedView(NamedTuple):
    """A `View`, once the symbols have values."""

    word: int
    dtype: np.dtype[Any]
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


Multiply = Callable[[Sequence[Any], list[SizedView]], None]
# Takes the arrays and their addresses, which are the ports and then the workspace, and the stream.
_Step = Callable[[Sequence[Any], Sequence[int], int], None]


@dataclass(frozen=True)
class SizedLaunches:
    """What is left to do once the symbols have values."""

    sizes: tuple[int, ...]
    workspace: int
    steps: tuple[_Step, ...]


class Launcher:
    """Each launch's parameters point into one frame, so a call only has to fill that."""

    def __init__(self, module: LoadedModule, launches: Launches, signature: Signature) -> None:
        self.module, self._launches, self.signature = module, launches, signature
        words = len(signature.ports) + 1 + len(launches.symbols)
        self._frame, self._fill = (ctypes.c_uint64 * words)(), struct.Struct(f"{words}Q").pack_into
        start = ctypes.addressof(self._frame)
        kernels = [step for step in launches.launches if isinstance(step, Launch)]
        self._functions = {x.name: module.function(x.name) for x in kernels}
        self._parameters = {
            x.name: (ctypes.c_void_p * len(x.parameters))(*(start + 8 * k for k in x.parameters))
            for x in kernels
        }
        self._lock = threading.Lock()

    def sized(self, sizes: Mapping[Atom, int], multiply: Multiply) -> SizedLaunches:
        steps = [self._step(action, sizes, multiply) for action in self._launches.launches]
        values = tuple(sizes[symbol] for symbol in self._launches.symbols)
        workspace = evaluate(self._launches.workspace, sizes)
        return SizedLaunches(values, workspace, tuple(filter(None, steps)))

    def _step(self, action: Action, sizes: Mapping[Atom, int], multiply: Multiply) -> _Step | None:
        """None if there is nothing to do at these sizes."""

        def known(*values: Size) -> tuple[int, ...]:
            return tuple(evaluate(value, sizes) for value in values)

        match action:
            case Launch(name=name):
                launch, function = self.module.launch, self._functions[name]
                shape = known(*action.grid, *action.block)
                words = ctypes.addressof(self._parameters[name])
                if shape[0]:
                    return lambda _, __, stream: launch(function, shape, stream, words)
            case Multiplication():
                views = [
                    SizedView(
                        x.word,
                        x.dtype.numpy,
                        evaluate(x.start, sizes),
                        known(*x.shape),
                        known(*x.strides),
                    )
                    for x in (action.left, action.right, action.result)
                ]
                if all(views[-1].shape):
                    return lambda arrays, _, __: multiply(arrays, views)
            case HostCall():
                buffers = [(word, evaluate(start, sizes)) for word, start in action.buffers]
                return functools.partial(_call_host, self.module, action.callee, buffers, sizes)
            case Check():
                failure = self.signature.failures[action.failure]
                return functools.partial(
                    _check, self.module, evaluate(action.offset, sizes), failure
                )
        return None

    def run(
        self, sized: SizedLaunches, arrays: Sequence[Any], addresses: Sequence[int], stream: int
    ) -> None:
        """`arrays` and their `addresses` are the signature's ports and then the workspace."""
        with self._lock:
            self._fill(self._frame, 0, *addresses, *sized.sizes)
            for step in sized.steps:
                step(arrays, addresses, stream)


def _call_host(
    module: LoadedModule,
    callee: ExternalCall,
    buffers: list[tuple[int, int]],
    sizes: Mapping[Atom, int],
    _: Sequence[Any],
    addresses: Sequence[int],
    stream: int,
) -> None:
    with module.made_current():
        status = callee.invoke([addresses[word] + start for word, start in buffers], sizes, stream)
    if status:
        raise FusewrightError(callee.failure)


def _check(
    module: LoadedModule,
    offset: int,
    failure: Failure,
    _: Sequence[Any],
    addresses: Sequence[int],
    stream: int,
) -> None:
    if module.is_set(addresses[-1] + offset, stream):
        raise failure.error(failure.message)
