"""Calls exported libraries from a C program, under qemu-user if need be."""

import json
import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from fusewright.api.export_files import Exported

HOST = platform.machine()


def toolchain(architecture):
    """The command that compiles C for it, and the one that runs the result."""
    compiler, emulator = ["cc"], []
    if architecture != HOST:
        compiler = [f"{architecture}-linux-gnu-gcc"]
        emulator = [f"qemu-{architecture}", "-L", f"/usr/{architecture}-linux-gnu"]
    for command in filter(None, (compiler, emulator)):
        if not shutil.which(command[0]):
            pytest.skip(f"needs {command[0]}")
    return compiler, emulator


def called_from_c(files, folder):
    """Makes an exported library's files callable like a kernel, from what their JSON says."""
    about = json.loads(files[".json"])
    architecture = about["triple"].split("-")[0]
    (compiler, emulator), caller = toolchain(architecture), folder / architecture
    if not caller.exists():
        source = Path(__file__).with_name("caller.c")
        subprocess.run([*compiler, source, "-ldl", "-o", caller], check=True)
    name = Path(about["weights"]["file"]).stem if "weights" in about else "kernel"
    Exported(name, files).write(own := folder / about["sha256"])
    command = [*emulator, caller, own / f"{name}.so", about["callName"]]

    def kernel(*inputs, out):
        slots = zip(about["outputs"], out, strict=True)
        arrays = [*inputs, *(array for slot, array in slots if "input" not in slot)]
        sizes = [inputs[size["input"]].shape[size["axis"]] for size in about["sizes"]]
        numbers = [len(arrays), *(array.nbytes for array in arrays), *sizes]
        content = b"".join(array.tobytes() for array in arrays)
        after = subprocess.check_output([*command, *map(str, numbers)], input=content)
        for array in arrays:
            own, after = after[: array.nbytes], after[array.nbytes :]
            array[...] = np.frombuffer(own, array.dtype).reshape(array.shape)

    return kernel
