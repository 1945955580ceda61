"""The libraries whose device arrays a kernel takes. None is imported until its arrays appear."""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from fusewright.graph.dtypes import DType

if TYPE_CHECKING:
    from fusewright.targets.cuda.runtime.launcher import SizedView

_REDUCED_PRECISION = {
    "float16": "allow_fp16_reduced_precision_reduction",
    "bfloat16": "allow_bf16_reduced_precision_reduction",
}
_SETTINGS_LOCK = threading.Lock()


class Traits(NamedTuple):
    """All of an array that a call depends on, but its address."""

    shape: tuple[int, ...]
    dtype: Any
    device: int  # negative for the host
    is_dense: bool


class ArrayLibrary(Protocol):
    array_type: type
    address: Callable[[Any], int]
    stream: Callable[[int], int]  # the current one of a device

    def traits(self, array: Any) -> tuple[Any, ...]:
        """The fields of `Traits`, as a plain tuple, which is quicker to make."""

    def numpy_dtype(self, dtype: Any) -> np.dtype[Any]: ...

    def current_device(self) -> int: ...

    def maker(self, shape: tuple[int, ...], dtype: np.dtype[Any], device: int) -> Callable[[], Any]:
        """Makes arrays like this, in memory that is ordered by the device's current stream."""

    def temporary(self, make: Callable[[], Any], device: int) -> Any:
        """An array from a `maker`, to be dropped when the call returns. If the call is being
        captured, the graph keeps its memory."""

    def copy(self, target: Any, source: Any) -> None: ...

    def mark_written(self, arrays: list[Any]) -> None: ...

    def multiply(self, arrays: Sequence[Any], views: list[SizedView]) -> None:
        """Writes the matrix product of the first two views to the third."""


class TorchArrays:
    def __init__(self, torch: Any) -> None:
        self.torch, self.array_type, self.address = torch, torch.Tensor, torch.Tensor.data_ptr
        self.stream = lambda device: torch._C._cuda_getCurrentRawStream(device)

    def traits(self, array: Any) -> tuple[Any, ...]:
        is_dense = array.is_contiguous() and not (array.is_conj() or array.is_neg())
        # A zero tensor or a wrapper has no memory of its own: PyTorch copies it, or says why not.
        is_dense = is_dense and (array.data_ptr() != 0 or array.numel() == 0)
        return array.shape, array.dtype, array.get_device() if array.is_cuda else -1, is_dense

    def numpy_dtype(self, dtype: Any) -> np.dtype[Any]:
        name = str(dtype).removeprefix("torch.")
        if name in DType.__members__:
            return DType[name].numpy
        return np.dtype(name if name in ("complex64", "complex128") else object)

    def current_device(self) -> int:
        return int(self.torch.cuda.current_device())

    def maker(self, shape: tuple[int, ...], dtype: np.dtype[Any], device: int) -> Callable[[], Any]:
        torch = self.torch
        place = torch.device("cuda", device)
        return functools.partial(torch.empty, shape, dtype=getattr(torch, dtype.name), device=place)

    def temporary(self, make: Callable[[], Any], device: int) -> Any:
        return make()  # during a capture, PyTorch allocates from the graph's own pool

    def copy(self, target: Any, source: Any) -> None:
        target.detach().copy_(source.detach())

    def mark_written(self, arrays: list[Any]) -> None:
        """So that autograd notices if it had saved one of them."""
        self.torch.autograd.graph.increment_version(arrays)

    def multiply(self, arrays: Sequence[Any], views: list[SizedView]) -> None:
        def strided(view: SizedView) -> Any:
            array, size = arrays[view.word], view.dtype.itemsize
            start = (array.storage_offset() * array.element_size() + view.start) // size
            made = array.new_empty(0, dtype=getattr(self.torch, view.dtype.name))
            strides = [step // size for step in view.strides]
            return made.set_(array.untyped_storage(), start, view.shape, strides)

        left, right, result = map(strided, views)
        with self._float32_sums(views[0].dtype):
            self.torch.bmm(left, right, out=result)

    @contextlib.contextmanager
    def _float32_sums(self, dtype: np.dtype[Any]) -> Iterator[None]:
        """By default, PyTorch lets cuBLAS round the partial sums of halves to halves."""
        settings, name = self.torch.backends.cuda.matmul, _REDUCED_PRECISION.get(dtype.name)
        with _SETTINGS_LOCK:
            if name is None or not getattr(settings, name):
                yield
                return
            setattr(settings, name, False)
            try:
                yield
            finally:
                setattr(settings, name, True)


class _CuPyArrays:
    def __init__(self, cupy: Any) -> None:
        self.cupy, self.array_type = cupy, cupy.ndarray
        self.address: Callable[[Any], int] = operator.attrgetter("data.ptr")
        self.stream = lambda device: self._current_stream(device).ptr

    def _current_stream(self, device: int) -> Any:
        with self.cupy.cuda.Device(device):  # before CuPy 13, one cannot ask about another device
            return self.cupy.cuda.get_current_stream()

    def traits(self, array: Any) -> tuple[Any, ...]:
        return array.shape, array.dtype, array.device.id, array.flags.c_contiguous

    def numpy_dtype(self, dtype: np.dtype[Any]) -> np.dtype[Any]:
        return dtype

    def current_device(self) -> int:
        return int(self.cupy.cuda.Device().id)

    def maker(self, shape: tuple[int, ...], dtype: np.dtype[Any], device: int) -> Callable[[], Any]:
        def make() -> Any:
            with self.cupy.cuda.Device(device):
                return self.cupy.empty(shape, dtype)

        return make

    def temporary(self, make: Callable[[], Any], device: int) -> Any:
        """CuPy's pool would hand the memory to others while the graph still uses it. A
        stream-ordered allocation is captured too, and so belongs to the graph."""
        cuda = self.cupy.cuda
        with cuda.Device(device):
            if not cuda.get_current_stream().is_capturing():
                return make()
            with cuda.using_allocator(cuda.malloc_async):
                return make()

    def copy(self, target: Any, source: Any) -> None:
        with target.device:
            target[...] = source

    def mark_written(self, arrays: list[Any]) -> None:
        pass

    def multiply(self, arrays: Sequence[Any], views: list[SizedView]) -> None:
        with arrays[views[0].word].device:
            left, right, result = (
                self.cupy.ndarray(x.shape, x.dtype, arrays[x.word].data + x.start, x.strides)
                for x in views
            )
            self.cupy.matmul(left, right, out=result)


_KINDS: dict[str, Callable[[Any], ArrayLibrary]] = {"torch": TorchArrays, "cupy": _CuPyArrays}


def imported_libraries() -> list[ArrayLibrary]:
    return [kind(sys.modules[name]) for name, kind in _KINDS.items() if sys.modules.get(name)]


def is_on_device(value: object) -> bool:
    is_cupy = isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))
    return is_cupy or getattr(value, "is_cuda", False) is True
