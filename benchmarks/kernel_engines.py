"""Each engine makes a call that runs a workload once and gives its results, in row-major order."""

import importlib.util
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

import fusewright as fw
from fusewright.runtime.system import host_processor

# AKG's names for the widest vectors, by their bytes. MindSpore's own default stops at AVX2.
_AKG_TARGETS = {64: {"feature": "avx512", "cpu": "skylake-avx512"}}


def _astype(x, dtype):
    return x.astype(dtype)


def _description(workload, inputs):
    return fw.describe(workload.written_in(np, _astype), *inputs)


def with_fusewright(workload, inputs):
    description = _description(workload, inputs)

    def build():
        kernel = fw.build(description)
        out = kernel(*inputs)
        return lambda: kernel(*inputs, out=out)

    return build


def with_numpy(workload, inputs):
    program = workload.written_in(np, _astype)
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


def with_xla(workload, inputs):
    import jax

    jax.config.update("jax_cpu_enable_async_dispatch", False)
    arrays = [jax.numpy.array(x) for x in inputs]
    lowered = jax.jit(workload.written_in(jax.numpy, _astype)).lower(*arrays)

    def build():
        compiled = lowered.compile()
        return lambda: compiled(*arrays)

    return build


def with_akg(workload, inputs):
    """The one in MindSpore's wheel."""
    home = Path(importlib.util.find_spec("mindspore").origin).parent
    os.environ["TVM_LIBRARY_PATH"] = str(home / "lib/plugin/cpu")
    sys.path.insert(0, str(home / "_akg"))
    from akg import composite, tvm

    description = _description(workload, inputs)
    description["target_info"] |= _AKG_TARGETS.get(host_processor().vector_bytes, {})
    outputs = [tvm.nd.empty(x["shape"], x["data_type"]) for x in description["output_desc"]]
    arguments = [*map(tvm.nd.array, inputs), *outputs]

    def build():
        entry = composite.build(json.dumps(description), {}).entry_func
        return lambda: entry(*arguments) or outputs

    return build


class Engine(NamedTuple):
    """`prepare` traces a workload, and gives the function that compiles it into a call."""

    package: str
    prepare: Callable
    compiles: bool = True
    to_numpy: Callable = np.asarray


ENGINES = {
    "fusewright": Engine("fusewright", with_fusewright),
    "AKG": Engine("mindspore", with_akg, to_numpy=lambda array: array.asnumpy()),
    "Inductor": Engine("torch", with_inductor),
    "XLA": Engine("jax", with_xla),
    "PyTorch": Engine("torch", with_eager, compiles=False),
    "NumPy": Engine("numpy", with_numpy, compiles=False),
}
INSTALLED = [name for name, engine in ENGINES.items() if importlib.util.find_spec(engine.package)]
