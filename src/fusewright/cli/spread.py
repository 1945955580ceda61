"""Shares the work on many files among local processes or the workers of a Dask cluster."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, wait
from contextlib import AbstractContextManager, closing
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from fusewright.cli.programs import is_description
from fusewright.cli.terminal import EXPECTED_ERRORS, for_each, program_errors
from fusewright.errors import FusewrightError
from fusewright.frontends.description import Source, load_description, with_operators
from fusewright.frontends.description.registered import load_operators

_Result = TypeVar("_Result")


class Workers(NamedTuple):
    """`start` makes new ones, which are given `window` tasks at a time.

    `load` reads a description for them. Each first runs the `operator_files`, unless it has.
    """

    start: Callable[[], AbstractContextManager[Executor]]
    window: int
    load: Callable[[Path], Source] = load_description
    operator_files: tuple[Path, ...] = ()


@functools.cache
def register_operators(file: Path) -> None:
    """A worker that is forked has done so already, and one that is spawned has not."""
    load_operators(file)


def _after_registering(files: Sequence[Path], task: Callable[[], _Result]) -> _Result:
    for file in files:
        register_operators(file.absolute())
    return task()


def on_cluster(address: str, files: int) -> Workers:
    try:
        from fusewright.cli.cluster import connected
    except ImportError as error:
        raise FusewrightError(f"--scheduler needs fusewright[dask]: {error}") from None
    start = functools.partial(connected, address)
    return Workers(start, files, lambda path: with_operators(load_description(path)))


def spread(
    files: Sequence[Path],
    prepare: Callable[[Path], Callable[[], _Result]],
    finish: Callable[[Path, _Result], None],
    workers: Workers,
) -> None:
    """`prepare` makes a task for a worker, and `finish` gets each result as soon as it is there.

    Both run in this process, so workers need none of its files. Errors are met as by `for_each`.
    """
    tasks = _Tasks(prepare, workers)

    def finish_one(path: Path) -> None:
        future = tasks.done.pop(path)
        if _is_lost(future):
            raise FusewrightError("not done, because each worker that took it was lost")
        finish(path, future.result())

    with closing(tasks.completed(files)) as order:
        for_each(files, finish_one, order)


class _Tasks(Generic[_Result]):
    def __init__(self, prepare: Callable[[Path], Callable[[], _Result]], workers: Workers) -> None:
        self.prepare, self.workers = prepare, workers
        self.done: dict[Path, Future[_Result]] = {}

    def completed(self, files: Sequence[Path]) -> Generator[Path]:
        """A process that dies takes its pool along. What was under way is then tried alone."""
        waiting = deque(files)
        while waiting:
            lost = []
            for path in self._until_broken(waiting):
                if _is_lost(self.done[path]):
                    lost.append(path)
                else:
                    yield path
            for path in lost:
                yield from self._until_broken(deque([path]))

    def _until_broken(self, waiting: deque[Path]) -> Iterator[Path]:
        running: dict[Future[_Result], Path] = {}
        is_broken = False
        with self.workers.start() as executor:
            while running or (waiting and not is_broken):
                while waiting and not is_broken and len(running) < self.workers.window:
                    path = waiting.popleft()
                    running[future := self._submit(executor, path)] = path
                    if future.done():  # its result may be large, so it is not left waiting
                        break
                ready = wait(running, return_when=FIRST_COMPLETED).done
                for future in [future for future in running if future in ready]:
                    is_broken |= _is_lost(future)
                    path = running.pop(future)
                    self.done[path] = future
                    yield path

    def _submit(self, executor: Executor, path: Path) -> Future[_Result]:
        """A model is too large to send, and a Python program needs its own surroundings."""
        here: Future[_Result] = Future()
        try:
            if is_description(path):
                return executor.submit(
                    _after_registering, self.workers.operator_files, self.prepare(path)
                )
            with program_errors(path):
                here.set_result(self.prepare(path)())
        except (*EXPECTED_ERRORS, BrokenExecutor) as error:
            here.set_exception(error)
        return here


def _is_lost(future: Future[_Result]) -> bool:
    return isinstance(future.exception(), BrokenExecutor)
