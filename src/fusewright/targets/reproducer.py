"""Saves what the compiler has failed on as one file, and compiles a saved graph again."""

from __future__ import annotations

import io
import pickle
import shlex
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from fusewright.errors import FusewrightError, InternalError
from fusewright.graph.printing import format_graph
from fusewright.graph.signature import Failure
from fusewright.runtime.cache import COMPILER_VERSION
from fusewright.system.signals import is_from_signal_handler

if TYPE_CHECKING:
    from fusewright.targets.pipeline import Compilation

# The method of the compilation that failed, unless it was one of the stages.
Action = Literal["artefact", "start_halves", "export"] | None

# A reproducer may come from a stranger, so it can name nothing but the classes of these modules.
_MODULES = tuple(
    f"fusewright.{name}"
    for name in (
        "graph.",
        "compiler.",
        "errors",
        "llvm.processor",
        "targets.options",
        "targets.platform",
        *(f"targets.{target}.compilation" for target in ("cpu", "cuda", "ascend")),
    )
)


class Reproducer(msgspec.Struct, frozen=True):
    """`error` and `graph` are lines for people to read. `compilation` is a pickle."""

    error: list[str]
    graph: list[str]
    compiler: str
    action: Action
    compilation: bytes


@contextmanager
def reproduced_by(
    command: str, suffix: str, content: Callable[[Exception], bytes]
) -> Iterator[None]:
    """Turns a fault of the compiler into an `InternalError` that names a command and its file."""
    try:
        yield
    except (FusewrightError, InternalError, MemoryError):
        raise
    except Exception as error:
        if is_from_signal_handler(error):
            raise
        cause = f"internal error: {type(error).__name__}: {error}"
        try:
            path = _save(suffix, content(error))
        except Exception as obstacle:  # it must not hide the error that matters
            raise InternalError(f"{cause}; no reproducer was written: {obstacle}") from error
        raise InternalError(f"{cause}; to reproduce: {command} {shlex.quote(path)}") from error


def _save(suffix: str, content: bytes) -> str:
    descriptor, path = tempfile.mkstemp(suffix, "fusewright-reproducer-")  # for its owner alone
    with open(descriptor, "wb") as file:
        file.write(content)
    return path


def traceback_lines(error: Exception) -> list[str]:
    return "".join(traceback.format_exception(error)).encode(errors="replace").decode().splitlines()


def reproducible(compilation: Compilation, action: Action = None) -> AbstractContextManager[None]:
    return reproduced_by("fusewright replay", ".json", partial(_encoded, compilation, action))


def _encoded(compilation: Compilation, action: Action, error: Exception) -> bytes:
    """Graphs hold no array data."""
    graph, signature = compilation.graph, compilation.signature
    failures = tuple(Failure(FusewrightError, failure.message) for failure in signature.failures)
    bare = compilation.restarted(signature=replace(signature, failures=failures))
    # With operands first, pickling goes no deeper than one node.
    nodes = graph.nodes()
    live = {node: graph.origins[node] for node in nodes if node in graph.origins}
    reproducer = Reproducer(
        traceback_lines(error),
        format_graph(graph, origins=True).splitlines(),
        COMPILER_VERSION,
        action,
        pickle.dumps((nodes, bare.restarted(graph=replace(graph, origins=live)))),
    )
    return msgspec.json.format(msgspec.json.encode(reproducer))


def replay(path: Path) -> Iterator[str]:
    """Compiles again, with no cache and no kernel run. Gives a line for each stage that passes."""
    try:
        reproducer = msgspec.json.decode(path.read_bytes(), type=Reproducer)
        _, compilation = _Unpickler(io.BytesIO(reproducer.compilation)).load()
        stages = compilation.stages()
    except OSError as error:
        raise FusewrightError(f"cannot read {path}: {error.strerror}") from None
    except Exception as error:  # a damaged pickle can raise anything
        raise FusewrightError(f"{path} is no reproducer that this version reads: {error}") from None
    if reproducer.compiler != COMPILER_VERSION:
        yield "the file was written by another version of the compiler"
    for name, _ in stages:
        yield f"{name}: ok"
    if reproducer.action:
        getattr(compilation, reproducer.action)()
    yield "the error did not come back"


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("numpy", "dtype") or (module, name) == ("ml_dtypes", "bfloat16"):
            return super().find_class(module, name)
        if module.startswith(_MODULES) and module != __name__ and name.isidentifier():
            found = super().find_class(module, name)
            if isinstance(found, type) and found.__module__ == module:
                return found
        raise pickle.UnpicklingError(f"it names {module}.{name}")
