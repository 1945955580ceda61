"""Runs CUDA kernels on NumPy arrays: in the simulator, and on a GPU where there is one."""

import functools
import shutil
import subprocess
from importlib import metadata

import numpy as np
import pytest

from fusewright.compiler import compilation_of
from fusewright.errors import DeviceError
from fusewright.graph.nodes import Graph, Input, topological
from fusewright.graph.signature import Port
from fusewright.reference.samples import random_inputs
from fusewright.targets.cuda.codegen.ptx import to_ptx
from fusewright.targets.cuda.runtime.driver import installed_gpu
from fusewright.targets.cuda.runtime.launcher import Launcher
from fusewright.targets.cuda.runtime.simulator import SimulatedKernel
from fusewright.targets.options import Options
from fusewright.verify import Reference
from tests.support.ptx_interpreter import PtxModule
from tests.support.random_graphs import signature_of


def has_gpu():
    try:
        installed_gpu()
    except DeviceError:
        return False
    return True


TARGETS = ["cuda-sim", pytest.param("cuda", marks=pytest.mark.gpu)] if has_gpu() else ["cuda-sim"]


def graph_of(*outputs, updates=()):
    roots = [*outputs, *(node for pair in updates for node in pair)]
    return Graph(tuple(x for x in topological(roots) if isinstance(x, Input)), outputs, updates)


def compilation(graph, target="cuda", signature=None, **options):
    return compilation_of(target)(graph, signature or signature_of(graph), Options(**options))


def runnable(compiled, single_launch=False):
    """The kernel, for NumPy arrays and `out=`. With `single_launch`, as it is exported."""
    if single_launch:

        class Exported(type(compiled)):
            module = property(lambda self: self.single_launch)

        compiled = Exported(compiled.graph, compiled.signature, compiled.options)
    kernel = compiled.load(compiled.artefact())
    return functools.partial(_on_gpu, kernel) if hasattr(kernel, "ptx") else kernel


class Interpreted(SimulatedKernel):
    """Runs the PTX of a module, where the simulator runs its LLVM IR."""

    def __init__(self, module, launches, signature, capability=90):
        self.signature, self.module = signature, PtxModule(to_ptx(module, capability))
        self._launcher = Launcher(self.module, launches, signature)


def _on_gpu(kernel, *inputs, out):
    import torch

    def moved(array):
        octets = torch.from_numpy(array.reshape(-1).view(np.uint8).copy()).cuda()
        dtype = getattr(torch, array.dtype.name)
        return (octets.view(dtype) if array.size else octets.to(dtype)).reshape(array.shape)

    arrays = [*inputs, *out]
    tensors = list(map(moved, arrays))
    kernel(*tensors[: len(inputs)], out=tensors[len(inputs) :])
    slots = [*kernel.signature.inputs, *kernel.signature.results]
    for slot, array, tensor in zip(slots, arrays, tensors, strict=True):
        if isinstance(slot, Port) and array.size:
            array.reshape(-1).view(np.uint8)[:] = tensor.reshape(-1).view(torch.uint8).cpu().numpy()


def check(graph, target, size=67, single_launch=False, **options):
    """Asserts that the kernel agrees with the interpreter, and returns its compilation."""
    compiled = compilation(graph, target, **options)
    inputs = random_inputs(graph, compiled.signature, size=size)
    reference = Reference(graph, compiled.signature, inputs)
    fault = reference.mismatch(runnable(compiled, single_launch))
    assert fault is None, fault
    return compiled


def ptx_of(compiled):
    return dict(compiled.stages())["PTX"]


def launch_count(compiled):
    return len(compiled.module[1].launches)


@functools.cache
def _ptxas():
    for wheel in metadata.distributions(name="nvidia-cuda-nvcc"):
        return next(file.locate() for file in wheel.files if file.name == "ptxas")
    return shutil.which("ptxas") or pytest.skip("needs ptxas, which the test extra brings")


def assemble(ptx, architecture, folder):
    """What ptxas reports, once it has accepted the code."""
    (folder / "kernel.ptx").write_text(ptx)
    command = [_ptxas(), "-v", f"-arch={architecture}", "kernel.ptx", "-o", "kernel.cubin"]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stderr
