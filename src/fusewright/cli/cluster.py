"""Runs tasks on a Dask cluster."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Executor, Future
from contextlib import contextmanager
from typing import Any, TypeVar

from distributed import Client, KilledWorker
from distributed.comm import resolve_address

from fusewright.errors import FusewrightError

_Result = TypeVar("_Result")


@contextmanager
def connected(address: str) -> Iterator[Executor]:
    """On leaving, the scheduler drops what waits."""
    try:
        resolve_address(address)  # the client would wait a minute before it refused one
        client = Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise FusewrightError(f"cannot reach a Dask scheduler at {address}: {error}") from None
    with client:
        yield _Cluster(client)


class _Cluster(Executor):
    """Unlike Dask's own executor, it also reports what goes wrong while a result is fetched."""

    def __init__(self, client: Client) -> None:
        self._client = client

    def submit(self, fn: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> Future[_Result]:
        local: Future[_Result] = Future()
        remote = self._client.submit(functools.partial(fn, *args, **kwargs), pure=False)
        remote.add_done_callback(functools.partial(_fetch, local))
        return local


def _fetch(local: Future[Any], remote: Any) -> None:
    try:
        local.set_result(remote.result())
    except KilledWorker:
        local.set_exception(FusewrightError("not done, because each worker that took it was lost"))
    except CancelledError:
        local.set_exception(FusewrightError("not done, because the scheduler was lost"))
    except BaseException as error:
        local.set_exception(error)
