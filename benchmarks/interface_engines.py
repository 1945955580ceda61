"""Each interface and its peers, as engines. Tracing counts here, since a user waits for it too."""

import ctypes
import functools
import json
import subprocess
import sys
import timeit
from functools import partial
from pathlib import Path

import akg_command
import kernel_engines
import numpy as np
from kernel_engines import Engine, asnumpy, description_for_host, median_seconds
from mindspore_steps import import_mindspore

import fusewright as fw
from fusewright.llvm.processor import LINE

OUR_COMMAND = (sys.executable, "-m", "fusewright")
AKG_COMMAND = (sys.executable, akg_command.__file__)
_C_LOOP = 20  # calls for each one from Python, which then adds about 0.02 us to each


def _calling(compiled, convert, feature, inputs):
    """For a function that compiles as it is called."""
    *earlier, arguments = ([*map(convert, call)] for call in (*feature.earlier(inputs), inputs))

    def build():
        for call in earlier:
            compiled(*call)
        return lambda: compiled(*arguments)

    return build


def with_jit(feature, inputs):
    return _calling(fw.jit(feature.written_in(np), strict=True), np.asarray, feature, inputs)


def with_jax_jit(feature, inputs):
    jax = kernel_engines.import_jax()
    compiled = jax.jit(feature.written_in(jax.numpy), donate_argnums=[0] if feature.updates else [])
    if not feature.updates:
        return _calling(compiled, jax.numpy.array, feature, inputs)
    arrays = [*map(jax.numpy.array, inputs)]

    def step():
        arrays[:1] = results = compiled(*arrays)
        return results

    return lambda: step


def with_torch_compile(backend, feature, inputs):
    import torch

    torch.compiler.reset()  # or the shapes of earlier cases would make this one's dynamic
    program = feature.written_in(torch)
    return _calling(torch.compile(program, backend=backend), torch.from_numpy, feature, inputs)


def with_mindspore(compiler, feature, inputs):
    ms = import_mindspore(compiler)
    function, ops = feature.spelled_in(ms.ops), ms.ops

    class Function(ms.nn.Cell):
        def construct(self, *arrays):
            return function(ops, *arrays)

    class Update(ms.nn.Cell):
        def __init__(self):
            super().__init__()
            self.state = ms.Parameter(inputs[0])

        def construct(self, *arrays):
            ops.assign(self.state, function(ops, self.state, *arrays)[0])
            return (self.state,)

    cell = Update() if feature.updates else Function()
    return _calling(lambda *xs: asnumpy(cell(*xs)), ms.Tensor, feature, inputs[feature.updates :])


@functools.cache
def _loops():
    source = Path(__file__).with_name("repeat_calls.c")
    subprocess.run(["cc", "-O2", "-fopenmp", "-shared", "-fPIC", source, "-oloops.so"], check=True)
    return ctypes.CDLL("./loops.so")


def _words(values):
    return (ctypes.c_int64 * len(values))(*values)


def _our_library(name, inputs, outputs):
    about = json.loads(Path(f"{name}.json").read_text())
    entry = ctypes.CDLL(f"./{name}.so")[about["callName"]]
    real = [x for x, port in zip(outputs, about["outputs"], strict=True) if "input" not in port]
    arrays = _words([x.ctypes.data for x in (*inputs, *real)])
    sizes = _words([inputs[size["input"]].shape[size["axis"]] for size in about["sizes"]])
    return partial(_loops().repeat_export, entry, arrays, sizes)


def _akg_library(name, inputs, outputs):
    entry = ctypes.CDLL(f"./akg_kernel_meta/{name}.so")[f"{name}_kernel"]
    slots = _words([0, *(x.ctypes.data for x in (*inputs, *outputs))])
    return partial(_loops().repeat_akg, entry, slots)


def _aligned(like):
    """It starts on a cache line, as the arrays that the other engines allocate do."""
    memory = np.zeros(like.nbytes + LINE, np.uint8)
    start = -memory.ctypes.data % LINE
    return memory[start : start + like.nbytes].view(like.dtype).reshape(like.shape)


def _library(load, description, feature, inputs):
    """Gives a function that loads the description's library, once that is in this folder."""
    outputs = [*map(_aligned, feature.written_in(np)(*map(np.copy, inputs)))]
    results = akg_command.results_among([*inputs, *outputs], description)
    _loops()

    def loaded():
        repeat = load(description["op"], inputs, outputs)

        def call(count=1):
            repeat(count)
            return results

        return call

    return loaded


def _with_library(export, load, feature, inputs):
    description = description_for_host(feature, inputs)
    loaded = _library(load, description, feature, inputs)

    def build():
        export(description, ".")
        return loaded()

    return build


def with_our_library(feature, inputs):
    return _with_library(fw.export_description, _our_library, feature, inputs)


def with_akg_library(feature, inputs):
    akg_command.import_akg()
    return _with_library(akg_command.export, _akg_library, feature, inputs)


def _seconds_in_c(call):
    return median_seconds(partial(call, _C_LOOP)) / _C_LOOP


def _save(description, folder):
    path = Path(folder, f"{description['op']}.info")
    path.write_text(json.dumps(description))
    return path


def _command(words, read_results):
    """Its call gives a function that reads the results, since checking them is not its time."""

    def call():
        subprocess.run(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=True)
        return read_results

    return lambda: call


def with_build_command(command, load, feature, inputs):
    description = description_for_host(feature, inputs)
    loaded = _library(load, description, feature, inputs)
    return _command([*command, "build", _save(description, "."), "-o", "."], lambda: loaded()())


def with_run_command(command, feature, inputs):
    path = _save(description_for_host(feature, inputs), ".")
    np.savez("in.npz", *inputs)
    words = [*command, "run", path, "-i", "in.npz", "-o", "out.npz"]
    return _command(words, lambda: np.load("out.npz").values())


def time_folder(engine, descriptions):
    """One command on all of them, with an empty cache and again. `run` draws its own inputs."""
    interface, name = engine.split("/")
    Path("descriptions").mkdir()
    for description in descriptions:
        _save(description, "descriptions")
    command = AKG_COMMAND if name == "AKG" else OUR_COMMAND
    words = ["build", "-o", "."] if interface == "build-command" else ["run"]
    call = _command([*command, *words, "descriptions"], None)()
    again = INTERFACES[interface][name].seconds
    return {"compile": _seconds_once(call), "call": again and again(call)}


def _seconds_once(call):
    return timeit.timeit(call, number=1)


def _as_command(package, prepare, command, *arguments):
    """AKG's keeps no cache, so it is not run again."""
    again = _seconds_once if command == OUR_COMMAND else None
    prepare = partial(prepare, command, *arguments)
    return Engine(package, prepare, to_numpy=lambda read: read(), seconds=again)


# Ours comes first in each.
INTERFACES = {
    "build": {name: kernel_engines.ENGINES[name] for name in ("fusewright", "AKG")},
    "jit": {
        "fusewright": Engine("fusewright", with_jit),
        "XLA": Engine("jax", with_jax_jit),
        "NumPy": kernel_engines.ENGINES["NumPy"],
    },
    "torch": {
        "fusewright": Engine("torch", partial(with_torch_compile, "fusewright")),
        "Inductor": Engine("torch", partial(with_torch_compile, "inductor")),
    },
    "mindspore": {
        name: Engine("mindspore", partial(with_mindspore, name)) for name in ("fusewright", "AKG")
    },
    "C": {
        "fusewright": Engine("fusewright", with_our_library, seconds=_seconds_in_c),
        "AKG": Engine("mindspore", with_akg_library, seconds=_seconds_in_c),
    },
    "build-command": {
        "fusewright": _as_command("fusewright", with_build_command, OUR_COMMAND, _our_library),
        "AKG": _as_command("mindspore", with_build_command, AKG_COMMAND, _akg_library),
    },
    "run-command": {
        "fusewright": _as_command("fusewright", with_run_command, OUR_COMMAND),
        "AKG": _as_command("mindspore", with_run_command, AKG_COMMAND),
    },
}
