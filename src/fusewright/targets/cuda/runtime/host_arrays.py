"""Calls a CUDA kernel on NumPy arrays, for the commands and the tuner. PyTorch carries them."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusewright.errors import DeviceError
from fusewright.graph.primitives import Array
from fusewright.graph.signature import Port
from fusewright.runtime.arguments import Arguments


class OnGpu:
    """Runs a CUDA kernel on copies of host arrays, and copies back what it writes."""

    def __init__(self, kernel: Any) -> None:
        self.kernel, self.signature = kernel, kernel.signature
        try:
            self.torch = importlib.import_module("torch")
        except ImportError:
            raise DeviceError("--target cuda needs PyTorch, for its device arrays") from None
        if not self.torch.cuda.is_available():
            raise DeviceError("--target cuda needs a build of PyTorch that sees the GPU")

    def __call__(self, *inputs: Array, out: Sequence[Array] | None = None) -> tuple[Array, ...]:
        signature = self.signature
        arguments = Arguments(signature, inputs, out)
        copies = [
            self._to_device(array.astype(port.dtype, copy=False))
            for array, port in zip(inputs, signature.inputs, strict=True)
        ]
        results = self.kernel(*copies, out=out and list(map(self._to_device, out)))
        made = [
            self._to_host(result, slot) if isinstance(slot, Port) else inputs[slot.input]
            for result, slot in zip(results, signature.results, strict=True)
        ]
        return arguments.deliver(list(map(self._to_host, copies, signature.inputs)), made)

    def resident_call(self, inputs: Sequence[Array]) -> Callable[[], None]:
        """A call on arrays that stay on the device. It returns when the kernel is done."""
        copies = list(map(self._to_device, inputs))
        out = self.kernel(*copies)

        def call() -> None:
            self.kernel(*copies, out=out)
            self.torch.cuda.synchronize()

        return call

    # Arrays travel as bytes, since `from_numpy` and `numpy` refuse bfloat16.

    def _to_device(self, array: Array) -> Any:
        torch = self.torch
        device = torch.device("cuda", torch.cuda.current_device())
        tensor = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), device=device)
        if array.size:
            self._bytes(tensor).copy_(torch.from_numpy(array.flatten().view(np.uint8)))
        return tensor

    def _to_host(self, tensor: Any, port: Port) -> Array:
        array = np.empty(tuple(tensor.shape), port.dtype)
        if array.size:
            self.torch.from_numpy(array.reshape(-1).view(np.uint8)).copy_(self._bytes(tensor))
        return array

    def _bytes(self, tensor: Any) -> Any:
        return tensor.view(-1).view(self.torch.uint8)
