"""Runs a program's launches in turn, on a device or in the simulator."""

from __future__ import annotations

import ctypes
import struct
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from fusewright.errors import FusewrightError
from fusewright.graph.index import Atom, Bounded, Size, evaluate
from fusewright.graph.ranges import bounded_in
from fusewright.graph.signature import Signature
from fusewright.targets.cuda.codegen.abi import (
    Action,
    Address,
    Check,
    HostBind,
    HostCall,
    HostIf,
    HostLoop,
    HostNest,
    Launch,
    Launches,
    Multiplication,
    all_launches,
)


class LoadedModule(Protocol):
    def function(self, name: str) -> Any: ...

    def launch(self, function: Any, shape: Sequence[int], stream: int, parameters: int) -> None:
        """`shape` is the grid's and then the block's. `parameters` is the address of a `void **`,
        which is read before this returns."""

    def copy(self, target: int, source: int, count: int, stream: int) -> None: ...

    def made_current(self) -> AbstractContextManager[None]:
        """While it lasts, other code's launches go to this module's device."""

    def read(self, address: int, count: int, stream: int) -> bytes:
        """Waits for the stream, and fetches some bytes of device memory."""


class SizedView(NamedTuple):
    """A `View`, once the symbols have values."""

    word: int
    dtype: np.dtype[Any]
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


Multiply = Callable[[Sequence[Any], list[SizedView]], None]


class _Run(NamedTuple):
    """One call. The arrays and their addresses are the ports, and then the workspace."""

    arrays: Sequence[Any]
    addresses: Sequence[int]
    stream: int
    sizes: Mapping[Atom, int]  # within the host's loops, their symbols too


_Step = Callable[[_Run], None]


@dataclass(frozen=True)
class SizedLaunches:
    """What is left to do once the symbols have values. `words` are those in the frame's order."""

    sizes: Mapping[Atom, int]
    words: tuple[int, ...]
    workspace: int
    steps: tuple[_Step, ...]


class Launcher:
    """Each launch's parameters point into one frame, so a call only has to fill that."""

    def __init__(self, module: LoadedModule, launches: Launches, signature: Signature) -> None:
        self.module, self._launches, self.signature = module, launches, signature
        arrays = len(signature.ports) + 1
        self._slots = {symbol: slot for slot, symbol in enumerate(launches.symbols, arrays)}
        words = arrays + len(self._slots)
        self._frame, self._fill = (ctypes.c_uint64 * words)(), struct.Struct(f"{words}Q").pack_into
        start = ctypes.addressof(self._frame)
        kernels = list(all_launches(launches.launches))
        self._functions = {x.name: module.function(x.name) for x in kernels}
        self._parameters = {
            x.name: (ctypes.c_void_p * len(x.parameters))(*(start + 8 * k for k in x.parameters))
            for x in kernels
        }
        self._lock = threading.Lock()

    def sized(self, sizes: Mapping[Atom, int], multiply: Multiply) -> SizedLaunches:
        steps = self._steps(self._launches.launches, sizes, multiply)
        words = tuple(0 if isinstance(x, Bounded) else sizes[x] for x in self._slots)
        return SizedLaunches(sizes, words, evaluate(self._launches.workspace, sizes), steps)

    def run(
        self, sized: SizedLaunches, arrays: Sequence[Any], addresses: Sequence[int], stream: int
    ) -> None:
        """`arrays` and their `addresses` are the signature's ports and then the workspace."""
        run = _Run(arrays, addresses, stream, sized.sizes)
        with self._lock:
            self._fill(self._frame, 0, *addresses, *sized.words)
            for step in sized.steps:
                step(run)

    def _steps(
        self, actions: Sequence[Action], sizes: Mapping[Atom, int], multiply: Multiply
    ) -> tuple[_Step, ...]:
        """Works out beforehand all that does not depend on the symbols of the host's loops."""
        steps: list[_Step | None] = []
        for action in actions:
            match action:
                case Launch() if not bounded_in(*action.grid):
                    steps.append(self._launch(action, sizes))
                case Launch():
                    steps.append(partial(_sized_anew, partial(self._launch, action)))
                case Multiplication():
                    prepare = partial(_multiplication, action, multiply)
                    is_fixed = not bounded_in(*action.sizes)
                    steps.append(prepare(sizes) if is_fixed else partial(_sized_anew, prepare))
                case HostCall():
                    steps.append(partial(self._call_host, action))
                case Check():
                    steps.append(partial(self._check, action))
                case HostNest():
                    bodies = [self._steps(body, sizes, multiply) for body in action.bodies]
                    steps.append(partial(self._nest, action, bodies))
        return tuple(filter(None, steps))

    def _launch(self, action: Launch, sizes: Mapping[Atom, int]) -> _Step | None:
        """None if there is nothing to do at these sizes."""
        launch, function = self.module.launch, self._functions[action.name]
        shape = _known((*action.grid, *action.block), sizes)
        words = ctypes.addressof(self._parameters[action.name])
        return (lambda run: launch(function, shape, run.stream, words)) if shape[0] > 0 else None

    def _call_host(self, action: HostCall, run: _Run) -> None:
        buffers = [_located(address, run) for address in action.buffers]
        with self.module.made_current():
            status = action.callee.invoke(buffers, run.sizes, run.stream)
        if status:
            raise FusewrightError(action.callee.failure)

    def _check(self, action: Check, run: _Run) -> None:
        if self._value(action.byte, 1, run):
            failure = self.signature.failures[action.failure]
            raise failure.error(failure.message)

    def _value(self, source: Address | Size, count: int, run: _Run) -> int:
        """A size, or an integer of `count` bytes on the device."""
        if not isinstance(source, Address):
            return evaluate(source, run.sizes)
        found = self.module.read(_located(source, run), count, run.stream)
        return int.from_bytes(found, "little", signed=True)

    def _nest(self, nest: HostNest, bodies: Sequence[Sequence[_Step]], run: _Run) -> None:
        for number, values in self._turns(nest, run):
            for symbol, value in values.items():
                self._frame[self._slots[symbol]] = value
            inner = run._replace(sizes={**run.sizes, **dict(values.items())})
            for step in bodies[number]:
                step(inner)

    def _turns(self, nest: HostNest, run: _Run) -> Iterator[tuple[int, dict[Bounded, int]]]:
        """Each body to run, with the values of the nest's symbols."""

        def most(symbol: Bounded) -> int:
            return sys.maxsize if symbol.most is None else evaluate(symbol.most, run.sizes)

        match nest:
            case HostLoop(counter=counter, condition=condition):
                for number in range(most(counter) + 1):
                    if condition is not None and not self._value(condition, 1, run):
                        break
                    yield 0, {counter: number}
            case HostIf(condition=condition):
                yield int(self._value(condition, 1, run) <= 0), {}
            case HostBind(sizes=sizes):
                given = {symbol: self._value(size, 8, run) for symbol, size in sizes.items()}
                yield 0, {x: max(x.least, min(value, most(x))) for x, value in given.items()}


def _known(values: Sequence[Size], sizes: Mapping[Atom, int]) -> tuple[int, ...]:
    return tuple(evaluate(value, sizes) for value in values)


def _located(address: Address, run: _Run) -> int:
    return run.addresses[address.word] + evaluate(address.offset, run.sizes)


def _sized_anew(prepare: Callable[[Mapping[Atom, int]], _Step | None], run: _Run) -> None:
    if step := prepare(run.sizes):
        step(run)


def _multiplication(
    action: Multiplication, multiply: Multiply, sizes: Mapping[Atom, int]
) -> _Step | None:
    views = [
        SizedView(
            x.word,
            x.dtype.numpy,
            evaluate(x.start, sizes),
            _known(x.shape, sizes),
            _known(x.strides, sizes),
        )
        for x in (action.left, action.right, action.result)
    ]
    return (lambda run: multiply(run.arrays, views)) if all(views[-1].shape) else None
