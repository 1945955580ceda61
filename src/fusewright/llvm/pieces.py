"""Cuts a large module into pieces while it is written, so that LLVM can start on the first ones."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from fusewright.llvm.builder import Module
from fusewright.llvm.parallel import Job
from fusewright.llvm.processor import Processor

Objects = tuple[bytes, ...]  # object files that call one another

# A piece of this many instructions takes about 20 ms. Larger ones leave threads idle at the end.
PIECE_LINES = 750


class Pieces:
    """Of one module. They depend neither on the number of threads nor on when `advance` is called.

    The first object file has the entries, and calls into the others.
    """

    def __init__(self, processor: Processor) -> None:
        self._processor = processor
        self._jobs: list[Job] = []
        self._moved: set[str] = set()
        self._group: list[str] = []
        self._seen = self._lines = 0

    def advance(self, module: Module) -> None:
        """Takes the separable functions that have been finished since the last call."""
        for name in module.separable[self._seen :]:
            needed = _reached(module, [name], self._moved)
            if not any(_is_variable(module, x) for x in needed):
                self._group.append(name)
                own = needed & module.functions.keys()
                self._lines += sum(module.functions[x].lines for x in own)
            if self._lines >= PIECE_LINES:
                self._add(_piece(module, self._group, self._moved)).start()
                self._moved.update(self._group)
                self._group, self._lines = [], 0
        self._seen = len(module.separable)

    def finish(self, module: Module) -> Callable[[], Objects]:
        """Gives a function that waits for the code. A small module starts no thread."""
        self.advance(module)
        entries = [x.name for x in module.functions.values() if not x.prefix]
        self._add(_piece(module, entries, self._moved) if self._moved else module)
        return self._objects

    def _add(self, piece: Module) -> Job:
        self._jobs.append(Job(piece, self._processor))
        return self._jobs[-1]

    def _objects(self) -> Objects:
        for job in reversed(self._jobs):  # The workers come from the other end.
            if not job.is_claimed:
                job.code()
        *others, last = (job.code() for job in self._jobs)
        return last, *others


def _is_variable(module: Module, name: str) -> bool:
    return name in module.globals and " constant " not in module.globals[name]


def _reached(module: Module, roots: Iterable[str], ends: Iterable[str]) -> set[str]:
    found, waiting = set(ends), list(roots)
    while waiting:
        if (name := waiting.pop()) not in found:
            found.add(name)
            waiting += module.functions[name].symbols if name in module.functions else ()
    return found.difference(ends)


def _piece(module: Module, roots: list[str], elsewhere: set[str]) -> Module:
    """It has its own copy of each helper and constant that it uses."""
    piece, own = Module(module.features, module.triple), _reached(module, roots, elsewhere)
    piece.globals = {name: text for name, text in module.globals.items() if name in own}
    piece.declarations = {name: text for name, text in module.declarations.items() if name in own}
    piece.optimised = module.optimised & own
    for name, fn in module.functions.items():
        if name in own:
            piece.functions[name] = fn.exported() if name in roots else fn
    for name in sorted(elsewhere & {x for fn in piece.functions.values() for x in fn.symbols}):
        piece.declarations[name] = module.functions[name].declaration
    return piece
