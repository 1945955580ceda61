import _thread
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

from fusewright.graph.signature import Port, Signature
from fusewright.llvm.builder import I32, I64
from fusewright.runtime import threads
from fusewright.runtime.abi import INTERRUPTED, POLL
from tests.runtime.handmade import INT, Draft, census, pause_for, take_census

TASKS = 3
FOR_EVER = 1 << 60
SOON = 0.15  # seconds


@pytest.fixture(scope="module")
def countdown():
    """Task k counts `rounds[k]` down to 0, and polls after each round."""
    draft = Draft(Signature("countdown", (Port("rounds", INT, (TASKS,)),), (), (0,)), work=10**9)
    with draft.task(draft.run.const(I32, TASKS)) as fn:
        left = draft.buffer(0, fn).offset(I64, fn.parameters[0])
        with fn.repeat() as again:
            pause_for(fn.const(I32, 1000))
            left.store(left.load(I64) - 1)
            with fn.when(fn.call(POLL, I32, []).ne(0)):
                fn.ret(fn.const(I32, INTERRUPTED))
            again.value = left.load(I64) > 0
        fn.ret(fn.const(I32, 0))
    with threads.num_threads(TASKS):
        yield draft.finish()


@contextmanager
def interrupted_soon(handler=signal.default_int_handler):
    before = signal.signal(signal.SIGINT, handler)
    timer = threading.Timer(SOON, _thread.interrupt_main)
    timer.start()
    try:
        yield
    finally:
        timer.join()
        signal.signal(signal.SIGINT, before)


ROUTES = {
    "call": lambda kernel, x: kernel(x),
    "attempt": lambda kernel, x: kernel.attempt(x),
    "attempt_into": lambda kernel, x: kernel.attempt_into(None, x),
    "copied": lambda kernel, x: kernel(x[::-1]),
    "addresses": lambda kernel, x: kernel.run_addresses(threads.pool_launcher(), x.ctypes.data),
}


@pytest.mark.parametrize("route", ROUTES)
def test_ctrl_c_ends_a_call_and_keeps_its_writes(countdown, route):
    rounds = np.full(TASKS, FOR_EVER)
    with interrupted_soon(), pytest.raises(KeyboardInterrupt):
        ROUTES[route](countdown, rounds)
    assert (rounds < FOR_EVER).all()
    countdown(rounds := np.full(TASKS, 2))
    assert not rounds.any()


def test_ctrl_c_reaches_a_caller_that_waits_for_its_workers(countdown):
    with interrupted_soon(), pytest.raises(KeyboardInterrupt):
        countdown(np.array([10, FOR_EVER, FOR_EVER]))


def test_a_handler_that_returns_lets_the_call_go_on_and_may_call_kernels(countdown):
    other, seen = census(), []

    def handler(*_):
        if seen:
            raise TimeoutError
        countdown(rounds := np.full(TASKS, 30))
        seen.extend([rounds[0], take_census(other, 1)[0, 0]])
        threading.Timer(SOON, _thread.interrupt_main).start()

    with interrupted_soon(handler), pytest.raises(TimeoutError):
        countdown(np.full(TASKS, FOR_EVER))
    assert seen == [0, 1]


def test_the_calls_of_other_threads_go_on(countdown):
    def call():
        with threads.num_threads(TASKS):
            countdown(rounds)

    rounds = np.full(TASKS, 300)
    with ThreadPoolExecutor(1) as other:
        other.submit(call)
        with interrupted_soon(), pytest.raises(KeyboardInterrupt):
            countdown(np.full(TASKS, FOR_EVER))
    assert not rounds.any()
