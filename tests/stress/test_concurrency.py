import faulthandler
import itertools
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fusewright as fw
from tests.runtime.handmade import run_script
from tests.stress.strain import SCALE, X, check_build, check_jit, fork, in_own_process, status_of


@fw.jit(strict=True)
def shifted(x, by):
    return x - x.max(1, keepdims=True) + by


def check_shared(number):
    """One function, at sizes on both sides of what threads share."""
    x = np.tile(X, (1 + number % 5 * 200, 1 + number % 3))
    assert np.array_equal(shifted(x, number), shifted.__wrapped__(x, number))


CHECKS = check_build, check_jit, check_shared


def compile_and_call_in_threads():
    def work(seed):
        rng = random.Random(seed)
        for _ in range(10 * SCALE):
            rng.choice(CHECKS)(rng.randrange(20 * SCALE))

    faulthandler.dump_traceback_later(100, exit=True)
    sys.setswitchinterval(1e-5)
    fw.set_num_threads(4)
    with ThreadPoolExecutor(16) as executor:
        list(executor.map(work, range(16)))


def test_sixteen_threads_compile_and_call(tmp_path):
    in_own_process(compile_and_call_in_threads, tmp_path)


def fork_amid_work():
    numbers, rng, stop = itertools.count(), random.Random(0), threading.Event()

    def keep_doing(check):
        while not stop.is_set():
            check(next(numbers))

    def do_all():
        faulthandler.dump_traceback_later(15, exit=True)
        for check in CHECKS:
            check(next(numbers))

    sys.setswitchinterval(1e-4)
    fw.set_num_threads(3)
    for check in CHECKS:
        check(next(numbers))
    with ThreadPoolExecutor(len(CHECKS)) as executor:
        running = [executor.submit(keep_doing, check) for check in CHECKS]
        try:
            for _ in range(6 * SCALE):
                time.sleep(rng.random() / 100)
                assert status_of(fork(do_all)) == 0
        finally:
            stop.set()
    for future in running:
        future.result()


def test_a_fork_amid_tracing_compiling_and_launches(tmp_path):
    in_own_process(fork_amid_work, tmp_path)


@pytest.mark.parametrize(
    "module", ["api.descriptions", "targets.cpu.compilation", "frontends.numpy.trace"]
)
def test_a_fork_amid_the_first_use_of_a_module(module):
    script = f"""
        import signal, sys, threading, time
        import fusewright as fw

        def use():
            x = np.ones((2, 3), np.float32)
            fw.build("examples/dynamic_softmax.json")(x)
            return fw.jit(lambda x: x.sum(), strict=True)(x)

        class Delay:
            def find_spec(name, *_):
                if name == "fusewright.{module}":
                    reached.set(), time.sleep(0.2)

        reached = threading.Event()
        sys.meta_path.insert(0, Delay)
        threading.Thread(target=use).start()
        assert reached.wait(60)
        if os.fork() == 0:
            signal.alarm(30)
            os._exit(int(use()))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run_script(script) == ["6"]


def interrupt_builds():
    """An alarm sends Ctrl-C's signal, so that it can come at any moment of a build."""
    rng, interrupted = random.Random(0), 0
    faulthandler.dump_traceback_later(20 * SCALE, exit=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
    sys.unraisablehook = lambda _: None  # Python drops an interrupt that meets a finaliser
    for check in CHECKS:
        check(0)
    with ThreadPoolExecutor(1) as other_thread:
        for number in range(1, 20 * SCALE):
            check = CHECKS[number % 2]
            for longest in (0.02, *[0.001] * 20):  # a compilation, and then loads from the cache
                try:
                    signal.setitimer(signal.ITIMER_REAL, 1e-5 + rng.random() * longest)
                    check(number)
                    signal.setitimer(signal.ITIMER_REAL, 0)
                except KeyboardInterrupt:
                    interrupted += 1
                other_thread.submit(check, number).result()  # which finds no lock left held
    print(interrupted)


def test_ctrl_c_at_any_moment_of_a_build(tmp_path):
    assert int(*in_own_process(interrupt_builds, tmp_path)) > 0
