"""A compiled CUDA kernel that Python can call on device arrays."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.lib.stride_tricks import as_strided

from fusewright.errors import ArgumentError, DeviceError
from fusewright.graph.index import Atom
from fusewright.graph.signature import Echo, Port, Signature
from fusewright.runtime.arguments import Arguments
from fusewright.runtime.portable import Portable
from fusewright.targets.cuda.codegen.abi import Launches
from fusewright.targets.cuda.runtime.arrays import (
    ArrayLibrary,
    Traits,
    imported_libraries,
    is_on_device,
)
from fusewright.targets.cuda.runtime.call import Call
from fusewright.targets.cuda.runtime.driver import DeviceModule, shared_module
from fusewright.targets.cuda.runtime.launcher import Launcher

MOST_CALLS = 1024  # kinds of call that are remembered


class CudaKernel(Portable):
    """Called like a CPU kernel, with PyTorch or CuPy arrays. It runs on that library's current
    stream, and returns without waiting."""

    def __init__(self, ptx: bytes, launches: Launches, signature: Signature) -> None:
        self.ptx, self.launches, self.signature = ptx, launches, signature
        self._count = count = len(signature.inputs)
        self._outputs = [k for k, slot in enumerate(signature.results) if isinstance(slot, Port)]
        self._results = [
            slot.input if isinstance(slot, Echo) else count + self._outputs.index(k)
            for k, slot in enumerate(signature.results)
        ]
        self._library: Any = None  # that of the latest call
        self._launchers: dict[int, Launcher] = {}
        self._calls: dict[tuple[object, ...], Call] = {}

    def __reduce__(self) -> tuple[type[CudaKernel], tuple[object, ...]]:
        return CudaKernel, (self.ptx, self.launches, self.signature)

    def __repr__(self) -> str:
        return f"<fusewright CUDA kernel {self.signature.name!r}>"

    def __call__(self, *inputs: Any, out: Any = None) -> tuple[Any, ...]:
        """Calls like an earlier one skip the checks, apart from those of the addresses."""
        arrays, library = list(inputs), self._library
        if out is not None:
            if type(out) not in (tuple, list) or len(out) != len(self._results):
                return self._call_carefully(inputs, out)
            arrays += [out[k] for k in self._outputs]
        try:
            call = self._calls.get((len(inputs), *map(library.traits, arrays)))
        except AttributeError:  # the first call, or something that is not such an array
            call = None
        if call is None:
            return self._call_carefully(inputs, out)
        if changed := [arrays[k] for k in call.written if k < len(arrays)]:
            library.mark_written(changed)
        arrays += [make() for make in call.makers[len(arrays) :]]
        call.run(arrays, may_overlap=bool(changed))
        return tuple(map(arrays.__getitem__, self._results))

    def prepare(self, library: ArrayLibrary, device: int, sizes: Mapping[Atom, int]) -> Call:
        """For a front end that vouches for its arrays and their sizes."""
        if device not in self._launchers:
            load = DeviceModule if self.launches.counts_calls else shared_module
            self._launchers[device] = Launcher(
                load(self.ptx, device), self.launches, self.signature
            )
        return Call(self._launchers[device], library, device, sizes)

    def _call_carefully(self, inputs: Sequence[Any], out: Any) -> tuple[Any, ...]:
        """Says what is wrong with the arguments, or stands copies in for those with strides."""
        slots = [None] * len(self._results) if out is None else out
        slots = slots if isinstance(slots, tuple | list) else [slots]
        library, call, traits = self._checked(inputs, slots)
        if all(x is None or x.is_dense for x in traits):
            if len(self._calls) >= MOST_CALLS:
                self._calls.clear()
            present = traits[: self._count] if out is None else traits
            self._library, self._calls[self._count, *present] = library, call

        given = [*inputs, *(slots[k] for k in self._outputs)]
        arrays = [
            make() if found is None else array if found.is_dense else call.temporary(make)
            for array, found, make in zip(given, traits, call.makers, strict=True)
        ]
        for array, original in zip(arrays, inputs, strict=False):
            if array is not original:
                library.copy(array, original)
        call.run(arrays, may_overlap=True)
        changed = [k for k in call.written if given[k] is not None]
        library.mark_written([given[k] for k in changed])
        for k in changed:
            if arrays[k] is not given[k]:
                library.copy(given[k], arrays[k])
        return tuple(arrays[k] if given[k] is None else given[k] for k in self._results)

    def _checked(
        self, inputs: Sequence[Any], slots: Sequence[Any]
    ) -> tuple[ArrayLibrary, Call, list[Traits | None]]:
        """The call, and for each port its array's traits, if it was given one."""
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
            self.signature,
            [likes[f"input {k}"] for k in range(len(inputs))],
            [likes.get(f"out[{k}]") for k in range(len(slots))],
        )
        call = self.prepare(library, device, arguments.sizes)
        order = [*(f"input {k}" for k in range(self._count)), *(f"out[{k}]" for k in self._outputs)]
        return library, call, [traits.get(place) for place in order]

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
