"""Answers MindSpore's requests for kernels. Its arguments are the two pipes to MindSpore.

Each line gets one in reply. A batch is `AKG/START` and three settings, `AKG/ATTR` and the build
attributes, `AKG/DATA` and a line for each description, and then `AKG/WAIT`.
"""

from __future__ import annotations

import json
import os
import signal
import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from fusewright.api.exporting import exported
from fusewright.errors import FusewrightError, UnsupportedError
from fusewright.frontends.description import Source, read_document
from fusewright.frontends.description.registered import load_operators
from fusewright.graph.printing import printable
from fusewright.mindspore.environment import KERNELS, ROOT, operator_files
from fusewright.system.host import available_threads
from fusewright.system.workers import workers


def replies(requests: Iterable[str]) -> Iterator[str]:
    previous, attrs = "", {}
    descriptions: list[str] = []
    for request in map(str.strip, requests):
        if previous == "AKG/ATTR":
            attrs = json.loads(request)
        elif request.startswith("{"):
            descriptions.append(request)
        if request == "AKG/WAIT":
            _build_all(descriptions, Path(attrs.pop("compile_cache"), KERNELS), attrs)
            descriptions = []
        # Of a kernel that has no files, MindSpore tries to run the operators one by one.
        yield "True" if request == "AKG/WAIT" else "ACK"
        if request in ("FINISH", ""):
            return
        previous = request


def _build_all(descriptions: Sequence[str], folder: Path, attrs: dict[str, object]) -> None:
    sources = [
        Source(str(folder / f"{json.loads(text)['op']}.info"), text.encode())
        for text in descriptions
    ]
    with workers(available_threads(), len(sources)) as executor:
        builds = [executor.submit(_build, source, folder, attrs) for source in sources]
        for source, build in zip(sources, builds, strict=True):
            if error := build.exception():
                if not isinstance(error, FusewrightError):
                    traceback.print_exception(error)
                cause = str(error).removeprefix(f"{source.name}: ") or type(error).__name__
                message = f"fusewright: cannot compile {source.name}: {cause}"
                print(printable(message), file=sys.stderr, flush=True)


def _build(source: Source, folder: Path, attrs: dict[str, object]) -> None:
    if folder.parent != Path(os.environ.get(ROOT, "")):
        raise FusewrightError("MindSpore chose this folder before fusewright was enabled")
    document = read_document(source)
    process = document.process
    if process not in ("cpu", "cuda"):
        raise UnsupportedError(f"MindSpore cannot load what fusewright makes for {process}")
    if any(size < 0 for tensor in document.inputs for size in tensor.shape):
        raise UnsupportedError("MindSpore would not pass its dynamic sizes")
    exported(source, {"processor": "host"} | attrs, process).write(folder)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the program's; its end is ours
    for file in operator_files():
        load_operators(file)
    with os.fdopen(int(sys.argv[1])) as requests, os.fdopen(int(sys.argv[2]), "wb", 0) as pipe:
        for reply in replies(requests):
            pipe.write(f"[~]{reply}\n".encode())


if __name__ == "__main__":
    main()
