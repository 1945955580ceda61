import errno
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from fusewright.llvm.processor import PROCESSORS
from fusewright.runtime import cache
from fusewright.targets.options import Options
from tests.runtime.handmade import run_script
from tests.support.systems import on_linux


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_CACHE_DIR", str(tmp_path / "new" / "cache"))
    return tmp_path / "new" / "cache"


def store(key, value):
    return cache.cached(key, lambda: value)


def from_disk(key):
    """What a new process would find; on a miss it stores "miss"."""
    cache._recent.clear()
    return store(key, "miss")


def entries():
    return sorted(cache.folder().glob("*.entry"))


def test_a_hit_does_not_make_again():
    assert store("a", None) is None
    assert store("a", 2) is None and from_disk("a") is None


def test_work_that_has_begun_is_not_begun_again():
    first = cache.cached_later("a", lambda: lambda: 1)
    second = cache.cached_later("a", lambda: lambda: 2)
    assert (second(), first(), from_disk("a")) == (1, 1, 1)


def test_work_that_nobody_waits_for_is_forgotten():
    cache.cached_later("a", lambda: lambda: 1)
    assert cache.cached_later("a", lambda: lambda: 2)() == 2


def test_keys_that_differ_have_entries_of_their_own(monkeypatch):
    keys = [1, 1.0, True, "1", b"1", 0.0, -0.0, ("a", "b"), ("ab",), "\ud800", 2**70, None]
    keys += [Options(), Options(fuse=False), *PROCESSORS.values()]
    for k, key in enumerate(keys):
        store(key, k)
    assert [from_disk(key) for key in keys] == list(range(len(keys)))
    with pytest.raises(TypeError, match="cache key"):
        store(object(), 0)
    monkeypatch.setattr(cache, "COMPILER_VERSION", "later")
    assert from_disk(1) == "miss"


def test_the_version_follows_the_source(tmp_path, monkeypatch):
    (tmp_path / "runtime").mkdir()
    monkeypatch.setattr(cache, "__file__", str(tmp_path / "runtime" / "cache.py"))
    versions = []
    for text in ("a = 1", "a = 2", "a = 1"):
        (tmp_path / "module.py").write_text(text)
        versions.append(cache._compiler_version())
    assert versions[0] == versions[2] != versions[1]


def test_without_source_files_no_version_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "__file__", str(tmp_path / "app.zip" / "runtime" / "cache.py"))
    assert cache._compiler_version() != cache._compiler_version()


def test_another_process_finds_a_kernel_and_the_runtime():
    script = """
        from fusewright.runtime.cache import cached, info
        binary = cached(("x", host_processor()), lambda: print("made") or differences().binary)
        print(*Kernel(binary)(np.float32([1, 3]))[0], info().entries)
    """
    assert run_script(script, PYTHONHASHSEED="1") == ["made", "2.0", "2"]
    assert run_script(script, PYTHONHASHSEED="2") == ["2.0", "2"]


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[:-1], lambda b: b + b"0", lambda b: b.replace(b"lu", b"ul")],
)
def test_damage_is_a_miss_and_is_repaired(damage):
    store("a", "value")
    (entry,) = entries()
    entry.write_bytes(damage(entry.read_bytes()))
    assert from_disk("a") == "miss"
    cache._recent.clear()
    assert store("a", "again") == "miss"


def test_an_entry_under_another_name_is_a_miss():
    store("a", 1), store("b", 2)
    first, second = entries()
    first.replace(second)
    assert from_disk("a") == from_disk("b") == "miss"


@on_linux
def test_what_others_can_write_is_not_read():
    store("a", 1)
    (entry,) = entries()
    assert not (cache.folder().stat().st_mode | entry.stat().st_mode) & 0o077
    cache.folder().chmod(0o770)
    assert from_disk("a") == from_disk("b") == "miss" and entries() == [entry]
    cache.folder().chmod(0o700)
    assert from_disk("a") == 1
    entry.chmod(0o606)
    assert from_disk("a") == "miss"


def test_a_folder_that_cannot_be_made_means_memory_only(root):
    root.parent.write_text("a file")
    assert store("a", 1) == store("a", 2) == 1
    assert cache.info().entries == 0
    cache.clear()
    assert store("a", 3) == 3


@on_linux
def test_a_user_without_a_home_has_memory_only(monkeypatch, tmp_path):
    for name in ("FUSEWRIGHT_CACHE_DIR", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    monkeypatch.chdir(tmp_path)
    assert store("a", 1) == store("a", 2) == 1
    assert not cache.info().entries and not [*tmp_path.iterdir()]


def test_a_full_disk_leaves_nothing_behind(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(os, "replace", full)
    assert store("a", 1) == store("a", 2) == 1
    assert cache.info().size == 0


def test_the_disk_is_bounded_and_keeps_what_is_used(monkeypatch):
    monkeypatch.setattr(cache, "DISK_BYTES", 1 << 20)
    store("used", "kept")
    for k in range(300):
        store(k, bytes(10_000))
        assert cache.info().size <= 1 << 20
        assert from_disk("used") == "kept"
    assert cache.info().size > 1 << 19


def test_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(cache, "MEMORY_BYTES", 100_000)
    for k in range(300):
        store(k, k)
    assert len(cache._recent) == cache.MEMORY_ENTRIES
    for k in range(20):
        store(str(k), bytes(30_000))
    assert len(cache._recent) == 3


def test_clear_removes_only_entries(root):
    store("a", 1)
    (cache.folder() / "killed.partial").touch()
    for home in (root, cache.folder()):
        (home / "notes.txt").touch()
    cache.clear()
    assert cache.info()[1:3] == (0, 0) and len(list(root.rglob("notes.txt"))) == 2
    assert store("a", 2) == 2


def test_writers_readers_and_eviction_at_once(monkeypatch):
    monkeypatch.setattr(cache, "DISK_BYTES", 1 << 18)
    monkeypatch.setattr(cache, "MEMORY_ENTRIES", 3)

    def is_right(k):
        value = bytes([k % 50]) * 9000
        return store(k % 50, value) == value

    with ThreadPoolExecutor(8) as executor:
        assert all(executor.map(is_right, range(1500)))
