"""A CUDA kernel on one device, at known sizes, for arrays that someone else has checked."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fusewright.graph.index import Atom, evaluate
from fusewright.runtime.overlap import overlapping
from fusewright.targets.cuda.runtime.arrays import ArrayLibrary
from fusewright.targets.cuda.runtime.launcher import Launcher
from fusewright.targets.cuda.schedule.model import ACCESS_BYTES


class Call:
    """Its lists follow the signature's ports. `written` are the numbers of those that change."""

    def __init__(
        self, launcher: Launcher, library: ArrayLibrary, device: int, sizes: Mapping[Atom, int]
    ) -> None:
        self._launcher, self._library, self._device = launcher, library, device
        self._sized = launcher.sized(sizes, library.multiply)
        signature, ports = launcher.signature, launcher.signature.ports
        self._inputs = len(signature.inputs)
        self.written = [*signature.written, *range(self._inputs, len(ports))]
        layouts = [(tuple(evaluate(size, sizes) for size in x.shape), x.dtype) for x in ports]
        self.makers = [library.maker(shape, dtype, device) for shape, dtype in layouts]
        self._nbytes = [math.prod(shape) * dtype.itemsize for shape, dtype in layouts]
        self._make_workspace = library.maker((self._sized.workspace,), np.dtype(np.uint8), device)

    def temporary(self, make: Callable[[], Any]) -> Any:
        """An array that the caller never sees."""
        return self._library.temporary(make, self._device)

    def run(self, arrays: Sequence[Any], may_overlap: bool) -> None:
        """Each array's memory starts with its port's bytes, whatever its own shape is."""
        addresses = list(map(self._library.address, arrays))
        unfit = overlapping(addresses, self._nbytes) if may_overlap else set()
        unfit.intersection_update(self.written)
        if functools.reduce(operator.or_, addresses, 0) % ACCESS_BYTES:
            unfit.update(k for k, address in enumerate(addresses) if address % ACCESS_BYTES)
        stream = self._library.stream(self._device)
        if unfit:
            self._run_on_copies(arrays, addresses, stream, [k for k in unfit if self._nbytes[k]])
        else:
            self._launch(arrays, addresses, stream)

    def _launch(self, arrays: Sequence[Any], addresses: Sequence[int], stream: int) -> None:
        workspace = self.temporary(self._make_workspace) if self._sized.workspace else None
        address = 0 if workspace is None else self._library.address(workspace)
        self._launcher.run(self._sized, [*arrays, workspace], [*addresses, address], stream)

    def _run_on_copies(
        self, given: Sequence[Any], origins: Sequence[int], stream: int, unfit: Sequence[int]
    ) -> None:
        arrays = [self.temporary(self.makers[k]) if k in unfit else x for k, x in enumerate(given)]
        addresses, copy = list(map(self._library.address, arrays)), self._launcher.module.copy
        for k in unfit:
            if k < self._inputs:
                copy(addresses[k], origins[k], self._nbytes[k], stream)
        self._launch(arrays, addresses, stream)
        for k in self.written:
            if k in unfit:
                copy(origins[k], addresses[k], self._nbytes[k], stream)
