"""Each engine makes a call that runs a workload once and gives its results, in row-major order."""

import importlib.util
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import akg_command
import harness
import numpy as np

import fusewright as fw
from fusewright.runtime.system import host_processor
from fusewright.system.timing import time_calls

SECONDS = 0.1
TOLERANCES = {"float32": 1e-4, "float16": 4e-3}  # of a result's largest element
# AKG's names for the widest vectors, by their bytes. MindSpore's own default stops at AVX2.
_AKG_TARGETS = {64: {"feature": "avx512", "cpu": "skylake-avx512"}}


def description_for_host(workload, inputs):
    description = workload.description(inputs)
    description["target_info"] |= _AKG_TARGETS.get(host_processor().vector_bytes, {})
    return description


def with_fusewright(workload, inputs):
    description = workload.description(inputs)
    copies = [*map(np.copy, inputs)]  # so that an input is updated only once before the check

    def build():
        kernel = fw.build(description)
        out = kernel(*copies)
        return lambda: kernel(*inputs, out=out)

    return build


def with_numpy(workload, inputs):
    program = workload.written_in(np)
    return lambda: lambda: [*map(np.ascontiguousarray, program(*inputs))]


def _in_torch(workload, inputs):
    import torch

    program = workload.written_in(torch, lambda x, dtype: x.to(dtype))
    return lambda *xs: [y.contiguous() for y in program(*xs)], [*map(torch.from_numpy, inputs)]


def with_eager(workload, inputs):
    program, tensors = _in_torch(workload, inputs)
    return lambda: lambda: program(*tensors)


def with_inductor(workload, inputs):
    """Entered directly, without Dynamo's guards."""
    import torch._inductor
    from torch.fx.experimental.proxy_tensor import make_fx

    program, tensors = _in_torch(workload, inputs)
    graph = make_fx(program, tracing_mode="fake")(*tensors)

    def build():
        compiled = torch._inductor.compile(graph, tensors)
        return lambda: compiled(*tensors)

    return build


def import_jax():
    import jax

    jax.config.update("jax_cpu_enable_async_dispatch", False)
    return jax


def with_xla(workload, inputs):
    jax = import_jax()
    arrays = [jax.numpy.array(x) for x in inputs]
    lowered = jax.jit(workload.written_in(jax.numpy)).lower(*arrays)

    def build():
        compiled = lowered.compile()
        return lambda: compiled(*arrays)

    return build


def with_akg(workload, inputs):
    return akg_command.prepare(description_for_host(workload, inputs), inputs)


def asnumpy(results):
    return [result.asnumpy() for result in results]


def median_seconds(call):
    return time_calls(call, SECONDS).median


class Engine(NamedTuple):
    """`prepare` traces a workload, and gives the function that compiles it into a call."""

    package: str
    prepare: Callable
    compiles: bool = True
    to_numpy: Callable = lambda results: map(np.asarray, results)
    seconds: Callable | None = median_seconds

    @property
    def is_installed(self):
        return importlib.util.find_spec(self.package) is not None

    def measure(self, workload, size, dtype):
        """A wrong result is not timed."""
        inputs = workload.inputs(size, dtype)
        expected = workload.written_in(np)(*map(np.copy, inputs))
        build = self.prepare(workload, inputs)
        start = time.perf_counter()
        call = build()
        results = call()
        compiling = time.perf_counter() - start
        for result, wanted in zip(self.to_numpy(results), expected, strict=True):
            error = np.abs(np.subtract(result.reshape(wanted.shape), wanted, dtype="f")).max()
            if not error <= TOLERANCES[dtype] * np.abs(wanted, dtype="f").max():
                raise ArithmeticError(f"differs from NumPy by {error}")
        del results, expected
        return {"call": self.seconds and self.seconds(call), "compile": compiling}

    def hand_back(self, case, workload, size, dtype):
        try:
            harness.hand_back([case, self.measure(workload, size, dtype)])
        except Exception as error:  # a peer that fails on one case still runs the others
            print(f"{self.package}, {case}: {error!r:.200}", file=sys.stderr)


ENGINES = {
    "fusewright": Engine("fusewright", with_fusewright),
    "AKG": Engine("mindspore", with_akg, to_numpy=asnumpy),
    "Inductor": Engine("torch", with_inductor),
    "XLA": Engine("jax", with_xla),
    "PyTorch": Engine("torch", with_eager, compiles=False),
    "NumPy": Engine("numpy", with_numpy, compiles=False),
}
INSTALLED = [name for name, engine in ENGINES.items() if engine.is_installed]
