"""The environment switches. They are read at each compilation, before the cache is asked."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fusewright.graph.printing import format_graph
from fusewright.runtime.cache import is_checking
from fusewright.system.files import replacing
from fusewright.targets.manifest import identifier
from fusewright.targets.pipeline import Compilation
from fusewright.targets.reproducer import reproducible

_LONGEST_NAME = 100


def dump(start: Callable[[], Compilation]) -> None:
    """Writes each stage as soon as it is made, so that a failure leaves those before it."""
    if not (root := os.environ.get("FUSEWRIGHT_DUMP")):
        return
    compilation = start()
    subject = format_graph(compilation.graph, origins=True), type(compilation), compilation
    digest = hashlib.sha256(ascii(subject).encode()).hexdigest()[:12]
    name = identifier(compilation.signature.name)[:_LONGEST_NAME]
    with reproducible(compilation):
        for number, (stage, text) in enumerate(compilation.stages()):
            file_name = f"{number}-{stage.lower().replace(' ', '-')}.txt"
            with replacing(Path(root, f"{name}-{digest}", file_name).expanduser()) as file:
                file.write(f"{text}\n".encode())


def checked(kernel: Any, start: Callable[[], Compilation]) -> Any:
    """The kernel itself, unless the switch is on."""
    if not is_checking():
        return kernel
    from fusewright.compiler.debugging.checking import CheckedKernel

    return CheckedKernel(kernel, start())
