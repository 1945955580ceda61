import ctypes
import ctypes.util
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest

from fusewright.errors import ArgumentError
from fusewright.runtime import system, threads
from fusewright.system.host import available_threads
from tests.runtime.handmade import census, run_script, take_census, workers
from tests.support.systems import on_linux

THREAD, RATIO = 2, 3  # columns of a census


@pytest.fixture(scope="module")
def kernel():
    return census()


@pytest.mark.parametrize("limit", [1, 2, 3, 7, 64])
def test_each_task_runs_once(kernel, limit):
    rng = np.random.default_rng(limit)
    with threads.num_threads(limit):
        for wanted in rng.integers(1, 2 * limit + 1, 1500):
            assert len(take_census(kernel, wanted)) == min(wanted, limit)
            if rng.random() < 0.03:
                time.sleep(rng.uniform(0, 0.001))  # around the time that workers fall asleep


def test_a_task_stays_on_its_thread(kernel):
    with threads.num_threads(6):
        # A loaded machine may make one thread stand in for another.
        runs = [tuple(take_census(kernel, 6, delay=20_000)[:, THREAD]) for _ in range(20)]
    usual = max(runs, key=runs.count)
    assert len(set(usual)) == 6 and usual[0] == threading.get_ident()


@pytest.mark.parametrize("limit", [1, 4])
def test_the_status_of_a_task_is_raised(kernel, limit):
    with threads.num_threads(limit):
        with pytest.raises(IndexError, match="the last task failed"):
            take_census(kernel, 4, status=1)
        assert len(take_census(kernel, 4)) == limit


@on_linux
def test_idle_workers_sleep(kernel):
    with threads.num_threads(4):
        take_census(kernel, 4)
    for _ in range(500):
        time.sleep(0.01)
        states = {(task / "stat").read_text().split()[2] for task in workers()}
        if states == {"S"}:
            break
    assert states == {"S"}


def test_only_a_run_of_brief_calls_starts_threads():
    script = """
        import time
        from fusewright.runtime.threads import set_num_threads

        set_num_threads(2)
        kernel = census(work=100)
        for gap, calls in ((0.002, 5), (0, 1000)):
            print(max(time.sleep(gap) or len(take_census(kernel, 2)) for _ in range(calls)))
    """
    assert run_script(script) == ["1", "2"]


LONG = 1 << 20  # so many wanted tasks that each thread gets several


@pytest.mark.parametrize("limit", [2, 5, 64, 256])
def test_a_long_job_has_more_tasks_than_threads(kernel, limit):
    with threads.num_threads(limit):
        for _ in range(20):
            tasks = take_census(kernel, LONG, delay=50)
            assert len(tasks) == min(8 * limit, 256) and len(set(tasks[:, THREAD])) <= limit


@pytest.mark.parametrize("callers", [2, 12])
def test_each_task_runs_once_whoever_else_is_calling(kernel, callers):
    def call(seed):
        rng = np.random.default_rng(seed)
        for _ in range(2400 // callers):
            limit, wanted = rng.choice([2, 3, 9, 20]), rng.choice([2, 7, 100, 8000, LONG])
            status, delay = rng.random(2) < (0.1, 0.02)
            failing = pytest.raises(IndexError) if status else nullcontext()
            with threads.num_threads(limit), failing:
                tasks = take_census(kernel, wanted, delay * 30, status)
                assert len(set(tasks[:, THREAD])) <= limit

    with ThreadPoolExecutor(callers) as executor:
        list(executor.map(call, range(callers)))


def test_a_second_caller_gets_the_workers_that_the_first_leaves(kernel):
    def threads_used(wanted, delay):
        with threads.num_threads(6):
            return len(set(take_census(kernel, wanted, delay)[:, THREAD]))

    with ThreadPoolExecutor(1) as other:
        other.submit(threads_used, 6, 100_000)
        time.sleep(0.03)
        assert threads_used(LONG, 30_000) == 6


def test_workers_make_way_for_callers():
    script = """
        from concurrent.futures import ThreadPoolExecutor
        import time
        from fusewright.runtime.threads import set_num_threads

        set_num_threads(2)
        kernel = census()
        with ThreadPoolExecutor(1) as other:
            other.submit(take_census, kernel, 1, 1_000_000)
            time.sleep(0.3)
            print(len(take_census(kernel, 2)), len(set(take_census(kernel, 1 << 20, 2000)[:, 2])))
        print(len(take_census(kernel, 2)))
    """
    assert run_script(script, OMP_NUM_THREADS="2") == ["1", "1", "2"]


@on_linux
def test_tasks_round_as_their_caller_does(kernel):
    libm = ctypes.CDLL(ctypes.util.find_library("m"))
    toward_zero = 0xC00000 if "neon" in system.host_processor().features else 0xC00
    with threads.num_threads(3):
        (nearest,) = set(take_census(kernel, 3, delay=5000)[:, RATIO])
        libm.fesetround(toward_zero)
        try:
            (truncated,) = set(take_census(kernel, 3, delay=5000)[:, RATIO])
        finally:
            libm.fesetround(0)
        assert set(take_census(kernel, 3, delay=5000)[:, RATIO]) == {nearest}
    assert truncated == nearest - 1


def test_setting_the_number_of_threads(kernel):
    default = threads.get_num_threads()
    threads.set_num_threads(5)
    try:
        with threads.num_threads(3), ThreadPoolExecutor(1) as other:
            with threads.num_threads(2):
                assert threads.get_num_threads() == 2
            assert threads.get_num_threads() == len(take_census(kernel, 100)) == 3
            assert other.submit(threads.get_num_threads).result() == 5
        assert len(take_census(kernel, 100)) == 5
    finally:
        threads.set_num_threads(None)
    assert threads.get_num_threads() == len(take_census(kernel, 300)) == default
    for bad in (0, -1, 1.5, "2"):
        with pytest.raises(ArgumentError, match="positive integer"):
            threads.set_num_threads(bad)


COUNT_THREADS = "print(len(workers()), len(take_census(kernel, 300)), len(workers()))"


@on_linux
def test_threads_start_late_and_as_many_as_allowed():
    count = min(len(os.sched_getaffinity(0)), available_threads(), 256)
    printed = run_script(f"kernel = census(); {COUNT_THREADS}", OMP_NUM_THREADS=str(count))
    assert printed == ["0", str(count), str(count - 1)]


@on_linux
def test_one_thread_means_no_pool():
    assert run_script(f"kernel = census(); {COUNT_THREADS}", OMP_NUM_THREADS="1") == ["0", "1", "0"]


@on_linux
def test_affinity_counts_even_if_set_after_the_build():
    pin = "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    assert run_script(f"kernel = census(); {pin}; {COUNT_THREADS}") == ["0", "1", "0"]


@on_linux
def test_a_pinned_caller_narrows_neither_the_pool_nor_its_workers():
    script = """
        from concurrent.futures import ThreadPoolExecutor

        def call():
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
            print(len(take_census(census(), 300)))

        with ThreadPoolExecutor(1) as other:
            other.submit(call).result()
        print(all(os.sched_getaffinity(int(w.name)) == os.sched_getaffinity(0) for w in workers()))
    """
    count = str(min(available_threads(), 256))
    assert run_script(script, OMP_NUM_THREADS=count) == [count, "True"]


def test_a_kernel_may_need_more_stack_than_threads_have():
    script = """
        from concurrent.futures import ThreadPoolExecutor
        from fusewright.runtime.threads import set_num_threads

        if sys.platform == "linux":
            libc, attributes = ctypes.CDLL(None), ctypes.create_string_buffer(64)
            libc.pthread_attr_init(attributes)
            libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(256 << 10))
            libc.pthread_setattr_default_np(attributes)  # as `ulimit -s 256` does
        set_num_threads(2)
        kernel = deep(3 << 20)
        with ThreadPoolExecutor(1) as small:
            for _ in range(3):
                print(*small.submit(kernel).result()[0])
    """
    assert run_script(script) == ["7"] * 6


@on_linux
def test_fork_during_launches_and_builds_then_exit_during_a_launch():
    script = """
        import signal, threading, time
        from fusewright.runtime.threads import set_num_threads

        def forever(action):
            while True:
                action()

        set_num_threads(3)
        kernel = census()
        launch = lambda: take_census(kernel, 3, delay=2000)
        build = lambda: (copies(1), time.sleep(0.002))
        for action in (launch, build):
            threading.Thread(target=forever, args=(action,), daemon=True).start()
        for _ in range(8):
            time.sleep(0.005)
            if os.fork() == 0:
                signal.alarm(20)
                os._exit(10 * len(take_census(census(), 3)) + len(workers()))
            print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run_script(script) == ["32"] * 8


@on_linux
def test_kernels_run_if_no_thread_can_start():
    script = """
        import resource
        from fusewright.runtime.threads import set_num_threads

        set_num_threads(64)
        kernel = census()
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (20 << 20), -1))
        print(len(take_census(kernel, 64)), len(workers()))
    """
    count, started = map(int, run_script(script))
    assert count == started + 1 < 64


@pytest.mark.skipif(not ctypes.util.find_library("gomp"), reason="needs libgomp")
def test_launch_on_openmp_threads():
    script = """
        from fusewright.runtime.threads import openmp_launcher

        gomp = ctypes.CDLL("libgomp.so.1")
        kernel, launch = census(), openmp_launcher("libgomp.so.1")
        for team, wanted, status in ((4, 9, 0), (8, 6, 0), (4, 2, 0), (1, 9, 0), (3, 9, 1)):
            gomp.omp_set_num_threads(team)
            arrays = [*map(np.array, (wanted, 0, status)), np.zeros((9, 4), np.int64)]
            try:
                kernel.run_addresses(launch, *(array.ctypes.data for array in arrays), 9)
            except IndexError:
                print("failed")
            print(arrays[3][:, 0].sum(), len(set(arrays[3][:, 2]) - {0}))
        print(len(workers()))
    """
    assert " ".join(run_script(script)) == "4 4 6 6 1 1 1 1 failed 3 3 0"


@pytest.mark.skipif(not ctypes.util.find_library("gomp"), reason="needs libgomp")
def test_a_held_team_runs_each_task_once():
    script = """
        import threading, time
        from fusewright.runtime.threads import openmp_launcher, team_holder

        gomp = ctypes.CDLL("libgomp.so.1")
        kernel, launch = census(), openmp_launcher("libgomp.so.1")
        hold, rng = team_holder(launch), np.random.default_rng(0)

        def tasks(wanted, status=0, delay=0):
            arrays = [*map(np.array, (wanted, delay, status)), np.zeros((64, 4), np.int64)]
            kernel.run_addresses(launch, *(array.ctypes.data for array in arrays), 64)
            assert arrays[3][:, 0].max() == 1
            return arrays[3][:, 0].sum(), len(set(arrays[3][:, 2]) - {0})

        def some(team):
            for wanted in rng.integers(1, 10, 8):
                assert tasks(wanted)[0] == min(wanted, team)
                time.sleep(0.001 * (rng.random() < 0.1))  # so that members fall asleep
            return team

        for team in rng.integers(1, 7, 60):
            gomp.omp_set_num_threads(int(team))
            assert hold(some, team) == team
        gomp.omp_set_num_threads(3)
        print(*hold(lambda _: tasks(9, delay=100_000), None), hold(tasks, 1 << 20)[0])
        try:
            hold(lambda _: tasks(3, status=1), None)
        except IndexError:
            print("failed")

        def beside(_):
            other = threading.Thread(target=lambda: print(hold(tasks, 9)[0]))
            other.start()
            other.join()
            return hold(some, 3)

        print(hold(beside, None), len(workers()))
    """
    assert " ".join(run_script(script, OMP_NUM_THREADS="2")) == "3 3 24 failed 2 3 0"


def test_a_library_without_openmp_gets_the_pool():
    assert threads.openmp_launcher("libnothing.so") == threads.pool_launcher()


@pytest.mark.skipif(available_threads() < 2, reason="needs two cores")
@on_linux
def test_a_worker_that_changes_core_keeps_its_affinity():
    script = """
        import os, time
        from fusewright.runtime.threads import set_num_threads

        set_num_threads(2)
        kernel, cores = census(), set(sorted(os.sched_getaffinity(0))[:2])
        take_census(kernel, 2)
        (worker,) = (int(task.name) for task in workers())
        os.sched_setaffinity(0, {min(cores)})
        for _ in range(50):
            os.sched_setaffinity(worker, {min(cores)})
            take_census(kernel, 2, delay=100)
            time.sleep(0.003)
            os.sched_setaffinity(worker, cores)
            take_census(kernel, 2, delay=100)
            while (workers()[0] / "stat").read_text().split()[2] != "S":
                time.sleep(0.001)
            assert os.sched_getaffinity(worker) == cores
        print("kept")
    """
    assert run_script(script) == ["kept"]
