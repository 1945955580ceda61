"""A driver with two devices, whose memory is the host's and whose kernels run in the simulator."""

import contextlib
import ctypes
import os
import sys
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p
from types import SimpleNamespace

import numpy as np
import pytest

from fusewright.runtime.system import host_processor
from fusewright.targets.cuda import compilation as compiler
from fusewright.targets.cuda.codegen.simulated import translate
from fusewright.targets.cuda.runtime.simulator import SimulatedModule

INVALID_CONTEXT, LAUNCH_FAILED = 201, 719
INT, HANDLE = POINTER(c_int), POINTER(c_void_p)


def takes(*types):
    """Marks a function of the driver, with its parameters as cuda.h declares them."""

    def mark(method):
        method.prototype = CFUNCTYPE(c_int, *types)
        return method

    return mark


class Driver:
    def __init__(self):
        self.contexts, self.handles, self.sources, self.launches = [0], [None], {}, []
        self.failure = self.capturing = 0
        methods = {name: getattr(self, name) for name in dir(self) if name.startswith("cu")}
        self._kept = {name.encode(): x.prototype(x) for name, x in methods.items()}
        self._find = CFUNCTYPE(c_void_p, c_char_p)(self._address)
        library = ctypes.CDLL(os.environ["MOCK_DRIVER"], os.RTLD_GLOBAL)
        c_void_p.in_dll(library, "find").value = ctypes.cast(self._find, c_void_p).value

    def _address(self, name):
        return ctypes.cast(self._kept.get(name), c_void_p).value

    def _answer(self, result, value):
        result[0] = value
        return 0

    def _hand_out(self, result, *thing):
        self.handles.append((self.contexts[-1], *thing))
        return self._answer(result, len(self.handles) - 1) if self.contexts[-1] else INVALID_CONTEXT

    @takes(c_uint)
    def cuInit(self, flags):
        return 0

    @takes(INT)
    def cuDeviceGetCount(self, count):
        return self._answer(count, 2)

    @takes(INT, c_int)
    def cuDeviceGet(self, device, ordinal):
        return self._answer(device, ordinal)

    @takes(INT, c_int, c_int)
    def cuDeviceGetAttribute(self, value, attribute, device):
        return self._answer(value, {16: 4, 75: 9 - device, 76: 6 * device}[attribute])

    @takes(HANDLE, c_int)
    def cuDevicePrimaryCtxRetain(self, context, device):
        return self._answer(context, 100 + device)

    @takes(HANDLE)
    def cuCtxGetCurrent(self, context):
        return self._answer(context, self.contexts[-1])

    @takes(c_void_p)
    def cuCtxPushCurrent(self, context):
        self.contexts.append(context)
        return 0

    @takes(HANDLE)
    def cuCtxPopCurrent(self, context):
        return self._answer(context, self.contexts.pop())

    @takes(HANDLE, c_char_p)
    def cuModuleLoadData(self, module, ptx):
        loaded = SimulatedModule(translate(self.sources[ptx.decode()], host_processor()))
        loaded.memory = [(0, 1 << 62)]  # so that alignment counts as on a device
        return self._hand_out(module, loaded)

    @takes(HANDLE, c_void_p, c_char_p)
    def cuModuleGetFunction(self, function, module, name):
        _, loaded = self.handles[module]
        return self._hand_out(function, loaded, loaded.function(name.decode()))

    @takes(c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p)
    def cuLaunchKernel(self, handle, *arguments):
        *shape, _, stream, parameters, _ = arguments
        context, loaded, function = self.handles[handle]
        if context != self.contexts[-1]:
            return INVALID_CONTEXT
        self.launches.append((context - 100, stream))
        try:
            loaded.launch(function, shape, 0, parameters)
        except RuntimeError:
            return LAUNCH_FAILED
        return self.failure

    @takes(c_void_p, INT)
    def cuStreamIsCapturing(self, stream, status):
        return self._answer(status, self.capturing)

    @takes(c_void_p, c_void_p, c_size_t, c_void_p)
    def cuMemcpyDtoHAsync(self, target, source, count, stream):
        ctypes.memmove(target, source, count)
        return 0

    @takes(c_void_p, c_void_p, c_size_t, c_void_p)
    def cuMemcpyDtoDAsync(self, target, source, count, stream):
        ctypes.memmove(target, source, count)
        return 0

    @takes(c_void_p)
    def cuStreamSynchronize(self, stream):
        return 0


DRIVER = Driver()


@pytest.fixture(autouse=True)
def driver(monkeypatch):
    def to_ptx(module, capability, real=compiler.to_ptx):
        DRIVER.sources[ptx := real(module, capability)] = module
        return ptx

    monkeypatch.setattr(compiler, "to_ptx", to_ptx)
    DRIVER.contexts, DRIVER.launches, DRIVER.failure, DRIVER.capturing = [100], [], 0, 0
    return DRIVER


def mock_torch(monkeypatch):
    """CPU tensors that say they are on a device. Device d's current stream is 7 + d."""
    torch = pytest.importorskip("torch")

    class Tensor(torch.Tensor):
        is_cuda, ordinal = True, 0

        def get_device(self):
            return self.ordinal

    def placed(tensor, device):
        tensor = tensor.as_subclass(Tensor)
        tensor.ordinal = device
        return tensor

    def empty(shape, dtype, device, real=torch.empty):
        return placed(real(shape, dtype=dtype), device.index)

    monkeypatch.setattr(torch, "empty", empty)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda d: 7 + d, raising=False)
    return lambda array, device=0: placed(torch.from_numpy(array), device)


def mock_cupy(monkeypatch):
    """The part of CuPy's interface that kernels use, over NumPy. It is that of CuPy 12.

    `cupy.made` lists the allocator behind each array.
    """
    current, allocators = [0], ["pool"]

    class Device(contextlib.AbstractContextManager):
        def __init__(self, number=None):
            self.id = current[-1] if number is None else number

        def __enter__(self):
            current.append(self.id)

        def __exit__(self, *_):
            current.pop()

    class Pointer(int):
        ptr = property(int)

    class Array(np.ndarray):
        device = Device(0)
        data = property(lambda self: Pointer(self.ctypes.data))

        def __new__(cls, shape, dtype, memptr, strides):
            face = {"data": (memptr, False), "shape": shape, "strides": strides, "version": 3}
            return placed(
                np.asarray(SimpleNamespace(__array_interface__=face | {"typestr": dtype.str}))
            )

    def placed(array, device=0):
        array = array.view(Array)
        array.device = Device(device)
        return array

    def empty(shape, dtype):
        cupy.made.append(allocators[-1])
        return placed(np.empty(shape, dtype), current[-1])

    @contextlib.contextmanager
    def using_allocator(allocator):
        allocators.append(allocator)
        yield
        allocators.pop()

    def get_current_stream():
        return SimpleNamespace(ptr=7 + current[-1], is_capturing=lambda: DRIVER.capturing)

    cupy = type(sys)("cupy")
    cupy.ndarray, cupy.matmul = Array, np.matmul
    cupy.empty, cupy.made = empty, []
    cupy.cuda = SimpleNamespace(Device=Device, get_current_stream=get_current_stream)
    cupy.cuda.using_allocator, cupy.cuda.malloc_async = using_allocator, "graph"
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    return placed


@pytest.fixture(params=[mock_torch, mock_cupy])
def on_device(request, monkeypatch):
    """Gives a device array that shares a NumPy array's memory."""
    return request.param(monkeypatch)
