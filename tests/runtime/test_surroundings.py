"""Processes that are set up in other ways than the usual one."""

import ctypes
import ctypes.util
import sysconfig
from pathlib import Path

import pytest

from fusewright.errors import UnsupportedError
from fusewright.runtime import system
from fusewright.runtime.native import layouts, python
from fusewright.system.host import available_threads
from tests.runtime.handmade import copies, run_script
from tests.support.systems import on_linux

needs_gomp = pytest.mark.skipif(not ctypes.util.find_library("gomp"), reason="needs libgomp")

ASK = """
    import warnings
    from fusewright import FusewrightError
    from fusewright.runtime.system import can_run_code

    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always")
        print(can_run_code(), can_run_code(), len(given))
    for refused in (lambda: can_run_code(strict=True), lambda: copies(2)):
        try:
            refused()
        except FusewrightError as error:
            print(WORD in str(error))
"""
REFUSALS = ["False", "False", "1", "True", "True"]


@on_linux
@pytest.mark.parametrize("before", ["", "copies(1)"])
def test_where_memory_may_not_be_made_executable(before):
    set_mdwe, get_mdwe = 65, 66
    if ctypes.CDLL(None).prctl(get_mdwe, 0, 0, 0, 0) < 0:
        pytest.skip("needs Linux 6.3")
    start = f"""
    {before}
    ctypes.CDLL(None).prctl({set_mdwe}, 1, 0, 0, 0)
    WORD = "executable"
    """
    assert run_script(start + ASK) == REFUSALS


def test_on_a_system_that_is_not_supported():
    start = """
    import sysconfig
    sysconfig.get_platform = lambda: "macosx-14.0-arm64"
    WORD = "macosx"
    """
    assert run_script(start + ASK) == REFUSALS


def test_this_system_is_supported():
    assert system.can_run_code(strict=True), sysconfig.get_platform()


@pytest.mark.parametrize("before", ["data", "rank", "shape", "dtype", "flags", "handler"])
def test_arrays_of_another_layout_are_refused(monkeypatch, before):
    fields = list(python.Array._fields_)
    fields.insert([name for name, _ in fields].index(before), ("new", ctypes.c_void_p))
    monkeypatch.setattr(python, "Array", type("Array", (ctypes.Structure,), {"_fields_": fields}))
    layouts.require_known_layouts.cache_clear()
    with pytest.raises(UnsupportedError, match="arrays of NumPy"):
        copies(1)


OPENMP = """
    import signal
    from fusewright.runtime.threads import openmp_launcher

    def team(library="libgomp.so.1"):
        arrays = [*map(np.array, (9, 2000, 0)), np.zeros((9, 4), np.int64)]
        addresses = (array.ctypes.data for array in arrays)
        census().run_addresses(openmp_launcher(library), *addresses, 9)
        return arrays[3][:, 0].sum()

    def own_region():
        gomp.GOMP_parallel(ctypes.CDLL(None).getpid, None, 0, 0)

    def in_child(*actions):
        if os.fork() == 0:
            signal.alarm(20)
            print(*[action() for action in actions], len(workers()), flush=True)
            os._exit(0)
        assert os.wait()[1] == 0

    gomp = ctypes.CDLL("libgomp.so.1")
"""


@needs_gomp
def test_a_forked_child_can_use_openmp_after_we_have():
    script = OPENMP + "    team(); in_child(team, own_region); print(team(), len(workers()))"
    assert run_script(script, OMP_NUM_THREADS="3") == ["3", "None", "0", "3", "0"]


@needs_gomp
def test_a_child_that_was_forked_before_we_came_leaves_the_dead_team_alone():
    script = OPENMP + "    own_region(); in_child(team, lambda: in_child(team))"
    counts = run_script(script, OMP_NUM_THREADS="2")
    assert counts[0] == counts[2] == str(min(2, available_threads()))


@needs_gomp
def test_a_preloaded_openmp_is_the_one_that_is_used(tmp_path):
    (gomp,) = run_script(
        OPENMP + "    from fusewright.system.host import SYSTEM\n"
        "    print(*(path for path in SYSTEM.mapped_files() if 'libgomp' in path.name))"
    )
    other = tmp_path / "libxomp.so.1"
    other.write_bytes(Path(gomp).read_bytes().replace(b"libgomp.so.1", b"libxomp.so.1"))
    script = OPENMP + "    ctypes.CDLL('libxomp.so.1').omp_set_num_threads(5); print(team())"
    assert run_script(script, LD_PRELOAD=str(other), OMP_NUM_THREADS="3") == ["5"]


@needs_gomp
def test_openmp_threads_are_lent_a_stack():
    script = """
        from fusewright.runtime.threads import openmp_launcher

        gomp, result = ctypes.CDLL("libgomp.so.1"), np.zeros(2, np.uint8)
        deep(3 << 20, wanted=9).run_addresses(openmp_launcher("libgomp.so.1"), result.ctypes.data)
        print(*result)
    """
    assert run_script(script, OMP_NUM_THREADS="2", OMP_STACKSIZE="64K") == ["7", "7"]
