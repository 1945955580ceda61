import json
import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from fusewright.export.files import Exported

HOST = platform.machine()


@pytest.fixture(scope="session")
def toolchain():
    """For an architecture: the command that compiles C, and the one that runs the result."""

    def find(architecture):
        compiler, emulator = ["cc"], []
        if architecture != HOST:
            compiler = [f"{architecture}-linux-gnu-gcc"]
            emulator = [f"qemu-{architecture}", "-L", f"/usr/{architecture}-linux-gnu"]
        for command in filter(None, (compiler, emulator)):
            if not shutil.which(command[0]):
                pytest.skip(f"needs {command[0]}")
        return compiler, emulator

    return find


@pytest.fixture(scope="session")
def in_c(toolchain, tmp_path_factory):
    """Makes an exported library's files callable like a kernel, from what their JSON says."""
    folder = tmp_path_factory.mktemp("callers")

    def load(files):
        about = json.loads(files[".json"])
        architecture = about["triple"].split("-")[0]
        (compiler, emulator), caller = toolchain(architecture), folder / architecture
        if not caller.exists():
            source = Path(__file__).with_name("caller.c")
            subprocess.run([*compiler, source, "-ldl", "-o", caller], check=True)
        Exported(about["sha256"], files).write(folder)
        command = [*emulator, caller, folder / f"{about['sha256']}.so", about["callName"]]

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

    return load
