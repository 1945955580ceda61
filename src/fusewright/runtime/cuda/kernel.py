"""A compiled CUDA kernel that Python can call on device arrays."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from numpy.lib.stride_tricks import as_strided

from fusewright.backends.cuda.abi import Launches
from fusewright.errors import ArgumentError, DeviceError
from fusewright.graph.signature import Echo, Port, Signature
from fusewright.runtime.arguments import Arguments
from fusewright.runtime.cuda.arrays import ArrayLibrary, Traits, imported_libraries, is_on_device
from fusewright.runtime.cuda.driver import load_module
from fusewright.runtime.cuda.launcher import Launcher, SizedLaunches
from fusewright.runtime.portable import Portable
from fusewright.schedule.cuda.model import ACCESS_BYTES

_MOST_CALLS = 1024  # kinds of call that are remembered


@dataclass(frozen=True)
class _Call:
    """What holds for all calls whose arrays have the same traits. The lists follow the ports."""

    library: ArrayLibrary
    device: int
    launcher: Launcher
    sized: SizedLaunches
    makers: list[Callable[[], Any]]
    nbytes: list[int]
    make_workspace: Callable[[], Any] | None


class CudaKernel(Portable):
    """Called like a CPU kernel, with PyTorch or CuPy arrays. It runs on that library's current
    stream, and returns without waiting."""

    def __init__(self, ptx: bytes, launches: Launches, signature: Signature) -> None:
        self.ptx, self.launches, self.signature = ptx, launches, signature
        self._count = count = len(signature.inputs)
        self._outputs = [k for k, slot in enumerate(signature.results) if isinstance(slot, Port)]
        self._written = [*signature.written, *range(count, count + len(self._outputs))]
        self._first_written = min(self._written, default=count)
        self._results = [
            slot.input if isinstance(slot, Echo) else count + self._outputs.index(k)
            for k, slot in enumerate(signature.results)
        ]
        self._library: Any = None  # that of the latest call
        self._launchers: dict[int, Launcher] = {}
        self._calls: dict[tuple[object, ...], _Call] = {}

    def __reduce__(self) -> tuple[type[CudaKernel], tuple[object, ...]]:
        return CudaKernel, (self.ptx, self.launches, self.signature)

    def __repr__(self) -> str:
        return f"<fusewright CUDA kernel {self.signature.name!r}>"

    def __call__(self, *inputs: Any, out: Any = None) -> tuple[Any, ...]:
        """Calls like an earlier one skip the checks, apart from those of the addresses."""
        arrays = list(inputs)
        if out is not None:
            if type(out) not in (tuple, list) or len(out) != len(self._results):
                return self._call_carefully(inputs, out)
            arrays += [out[k] for k in self._outputs]
        try:
            call = self._calls.get((len(inputs), *map(self._library.traits, arrays)))
        except AttributeError:  # the first call, or something that is not such an array
            call = None
        if call is None:
            return self._call_carefully(inputs, out)
        address = call.library.address
        addresses = list(map(address, arrays))
        writes_given = self._first_written < len(arrays)
        is_suspect = writes_given or functools.reduce(operator.or_, addresses, 0) % ACCESS_BYTES
        if is_suspect and self._unfit(call, addresses):
            return self._call_carefully(inputs, out)
        if writes_given:
            call.library.mark_written([arrays[k] for k in self._written if k < len(arrays)])
        for make in call.makers[len(arrays) :]:
            arrays.append(made := make())
            addresses.append(address(made))
        self._run(call, arrays, addresses)
        return tuple(map(arrays.__getitem__, self._results))

    def _run(self, call: _Call, arrays: list[Any], addresses: list[int]) -> None:
        """Adds the workspace to both lists."""
        library = call.library
        arrays.append(call.make_workspace() if call.make_workspace else None)
        addresses.append(library.address(arrays[-1]) if call.make_workspace else 0)
        call.launcher.run(call.sized, arrays, addresses, library.stream(call.device))

    def _unfit(self, call: _Call, addresses: Sequence[int]) -> list[int]:
        """The dense arrays that are misaligned, or are written and meet another."""
        unfit = [k for k, address in enumerate(addresses) if address % ACCESS_BYTES]
        reach = farthest = 0
        for k in sorted(range(len(addresses)), key=addresses.__getitem__):
            if addresses[k] < reach and call.nbytes[k]:
                unfit += [x for x in (k, farthest) if x in self._written]
            if (end := addresses[k] + call.nbytes[k]) > reach:
                reach, farthest = end, k
        return unfit

    def _call_carefully(self, inputs: Sequence[Any], out: Any) -> tuple[Any, ...]:
        """Says what is wrong with the arguments, or stands copies in for those that do not fit."""
        slots = [None] * len(self._results) if out is None else out
        slots = slots if isinstance(slots, tuple | list) else [slots]
        call, traits = self._checked(inputs, slots)
        library, given = call.library, [*inputs, *(slots[k] for k in self._outputs)]
        if all(x is None or x.is_dense for x in traits):
            if len(self._calls) >= _MOST_CALLS:
                self._calls.clear()
            present = traits[: self._count] if out is None else traits
            self._library, self._calls[self._count, *present] = library, call

        arrays = list(given)

        def stand_in(k: int) -> None:
            arrays[k] = call.makers[k]()
            if k < self._count and call.nbytes[k]:
                library.copy(arrays[k], given[k])

        for k, found in enumerate(traits):
            if found is None or not found.is_dense:
                stand_in(k)
        for k in set(self._unfit(call, list(map(library.address, arrays)))):
            stand_in(k)
        self._run(call, arrays, list(map(library.address, arrays)))
        changed = [k for k in self._written if given[k] is not None]
        library.mark_written([given[k] for k in changed])
        for k in changed:
            if arrays[k] is not given[k]:
                library.copy(given[k], arrays[k])
        return tuple(arrays[k] if given[k] is None else given[k] for k in self._results)

    def _checked(
        self, inputs: Sequence[Any], slots: Sequence[Any]
    ) -> tuple[_Call, list[Traits | None]]:
        """The call, and for each port its array's traits, if it was given one."""
        signature = self.signature
        places = {f"input {k}": value for k, value in enumerate(inputs)}
        places |= {
            f"out[{k}]": x for k, x in enumerate(slots) if k in self._outputs and x is not None
        }
        library = _library_of(list(places.values()))
        traits = {}
        for place, value in places.items():
            if not isinstance(value, library.array_type):
                kinds = (f"{x.__module__}.{x.__name__}" for x in (library.array_type, type(value)))
                self._refuse("{} must be a {} on a CUDA device, not a {}".format(place, *kinds))
            traits[place] = Traits(*library.traits(value))
        devices = [x.device for x in traits.values() if x.device >= 0]
        device = devices[0] if devices else library.current_device()
        for place, found in traits.items():
            if found.device != device and 0 not in found.shape:
                where = f"cuda:{found.device}" if found.device >= 0 else "the host"
                self._refuse(f"{place} is on {where}, not on cuda:{device}")

        likes = {place: _without_memory(library, found) for place, found in traits.items()}
        arguments = Arguments(
            signature,
            [likes[f"input {k}"] for k in range(len(inputs))],
            [likes.get(f"out[{k}]") for k in range(len(slots))],
        )
        if device not in self._launchers:
            self._launchers[device] = Launcher(
                load_module(self.ptx, device), self.launches, signature
            )
        sized = self._launchers[device].sized(arguments.sizes, library.multiply)
        layouts = [(arguments.shape(port), port.dtype) for port in signature.ports]
        workspace = (sized.workspace,), np.dtype(np.uint8)
        call = _Call(
            library,
            device,
            self._launchers[device],
            sized,
            [library.maker(shape, dtype, device) for shape, dtype in layouts],
            [math.prod(shape) * dtype.itemsize for shape, dtype in layouts],
            None if self.launches.workspace == 0 else library.maker(*workspace, device),
        )
        order = [*(f"input {k}" for k in range(self._count)), *(f"out[{k}]" for k in self._outputs)]
        return call, [traits.get(place) for place in order]

    def _refuse(self, reason: str) -> NoReturn:
        raise ArgumentError(f"kernel {self.signature.name!r}: {reason}")


def _library_of(values: Sequence[object]) -> ArrayLibrary:
    """That of the first device array. If there is none, any that has been imported."""
    libraries, first = imported_libraries(), next(filter(is_on_device, values), None)
    if not libraries:
        raise DeviceError("a CUDA kernel takes and makes PyTorch or CuPy arrays: import either")
    return next((x for x in libraries if isinstance(first, x.array_type)), libraries[0])


def _without_memory(library: ArrayLibrary, traits: Traits) -> Any:
    """A NumPy array of the same type and shape, for the checks that all targets share."""
    element = np.empty(1, library.numpy_dtype(traits.dtype))
    return as_strided(element, tuple(traits.shape), [0] * len(traits.shape))
