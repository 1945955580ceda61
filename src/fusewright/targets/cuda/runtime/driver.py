"""All that is asked of the CUDA driver."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fusewright.errors import DeviceError
from fusewright.targets.cuda.schedule.model import Gpu


@functools.cache
def _driver() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError:
        raise DeviceError("the target 'cuda' needs: pip install 'fusewright[cuda]'") from None
    (status,) = _results(driver.cuInit, 0)
    if status:
        raise DeviceError(f"found no usable CUDA device: cuInit gave {status.name}")
    return driver


def _results(function: Callable[..., tuple[Any, ...]], *arguments: object) -> tuple[Any, ...]:
    try:
        return function(*arguments)
    except RuntimeError:  # the library is missing, or lacks a function
        raise DeviceError(
            "found no CUDA driver of version 12.0 or later (`nvidia-smi` shows the version); "
            "without one, use the target 'cuda-sim' or `fusewright build`"
        ) from None


def _call(name: str, *arguments: object) -> Any:
    """The function's result, if it has one."""
    status, *results = _results(getattr(_driver(), name), *arguments)
    if status:
        raise DeviceError(f"{name} failed with {status.name}")
    return results[0] if results else None


@functools.cache
def installed_gpu() -> Gpu:
    """The oldest of the visible devices, whose code the others can run too."""

    def described(ordinal: int) -> tuple[int, int]:
        device, keys = _call("cuDeviceGet", ordinal), _driver().CUdevice_attribute
        major, minor, multiprocessors = (
            _call("cuDeviceGetAttribute", key, device)
            for key in (
                keys.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                keys.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                keys.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
            )
        )
        return 10 * major + minor, multiprocessors

    devices = sorted(map(described, range(_call("cuDeviceGetCount"))))
    if not devices:
        raise DeviceError("found no CUDA device")
    return Gpu(*next((device for device in devices if device[0] >= 70), devices[0]))


class DeviceModule:
    """PTX in a device's primary context, which is the one that PyTorch and CuPy use.

    It is never unloaded, since a captured graph may outlive its kernel.
    """

    def __init__(self, ptx: bytes, ordinal: int) -> None:
        self._context = _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", ordinal))
        self._context_number = int(self._context)
        self._module = self._in_context("cuModuleLoadData", ptx + b"\0")
        self._current, self._launch = _driver().cuCtxGetCurrent, _driver().cuLaunchKernel

    @contextlib.contextmanager
    def made_current(self) -> Iterator[None]:
        _call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            _call("cuCtxPopCurrent")

    def _in_context(self, name: str, *arguments: object) -> Any:
        with self.made_current():
            return _call(name, *arguments)

    def function(self, name: str) -> Any:
        return self._in_context("cuModuleGetFunction", self._module, name.encode())

    def launch(self, function: Any, shape: Sequence[int], stream: int, parameters: int) -> None:
        status, context = self._current()
        if not status and int(context) != self._context_number:
            self._in_context("cuLaunchKernel", function, *shape, 0, stream, parameters, 0)
        elif status := status or self._launch(function, *shape, 0, stream, parameters, 0)[0]:
            raise DeviceError(f"cuLaunchKernel failed with {status.name}")

    def copy(self, target: int, source: int, count: int, stream: int) -> None:
        self._in_context("cuMemcpyDtoDAsync", target, source, count, stream)

    def read(self, address: int, count: int, stream: int) -> bytes:
        if self._in_context("cuStreamIsCapturing", stream):
            raise DeviceError(
                "a kernel that waits for its data, to check it or to steer a loop or a branch, "
                "cannot be captured in a CUDA graph"
            )
        found = ctypes.create_string_buffer(count)
        self._in_context("cuMemcpyDtoHAsync", ctypes.addressof(found), address, count, stream)
        self._in_context("cuStreamSynchronize", stream)
        return found.raw


shared_module = functools.cache(DeviceModule)
