"""Libraries that come with a file of weights."""

import ctypes
import hashlib
import json
import os
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from fusewright.api.exporting import export_unit
from fusewright.compiler.unit import Unit
from fusewright.errors import FusewrightError
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Symbol
from fusewright.graph.nodes import Graph, parameter
from fusewright.operators.products import matmul
from fusewright.targets.cpu.export.statuses import Status
from fusewright.targets.options import Options
from tests.support.random_graphs import signature_of

ROWS = Symbol(0, 1)


def layer(seed=0, name="layer"):
    """A product whose weight is packed, and a bias that is read as it is."""
    rng = np.random.default_rng(seed)
    weights = tuple(rng.standard_normal(shape, np.float32) for shape in ((96, 80), (80,)))
    x, w, b = (parameter(shape, DType.float32) for shape in ((ROWS, 96), (96, 80), (80,)))
    graph = Graph((x, w, b), (matmul(x, w * 2.0) + b,))
    return Unit(graph, replace(signature_of(graph), name=name), weights)


def expected(unit, x):
    w, b = unit.weights
    return x @ (w * 2) + b


class Library:
    """Each is loaded from a folder of its own, so that it has its own state."""

    def __init__(self, unit, folder):
        self.unit, self.name = unit, unit.signature.name
        export_unit(unit, Options(), "cpu").write(folder)
        self.weights = folder / f"{self.name}.weights"
        self.code = ctypes.CDLL(folder / f"{self.name}.so")

    def load(self, path):
        return self.code[f"{self.name}_load"](os.fsencode(path))

    def call(self, rows=7):
        x, y = np.ones((rows, 96), np.float32), np.zeros((rows, 80), np.float32)
        arrays = (ctypes.c_void_p * 2)(x.ctypes.data, y.ctypes.data)
        status = self.code[f"{self.name}_call"](arrays, (ctypes.c_int64 * 1)(rows), None)
        wanted = expected(self.unit, x) if status == Status.OK else 0
        np.testing.assert_allclose(y, wanted, atol=1e-4)
        return status

    def mappings(self):
        with open("/proc/self/maps") as maps:
            return sum(str(self.weights.parent) in line and ".so" not in line for line in maps)


@pytest.mark.parametrize("processor", ["host", "sse", "neon"])
@pytest.mark.parametrize("rows", [1, 45])
def test_the_first_call_loads_the_file_beside_the_library(in_c, processor, rows):
    unit = layer()
    files = export_unit(unit, Options(processor=processor), "cpu").files
    x, y = np.random.default_rng(1).random((rows, 96), np.float32), np.zeros((rows, 80), "f")
    in_c(files)(x, out=[y])
    np.testing.assert_allclose(y, expected(unit, x), atol=1e-4)


def test_a_weight_is_stored_once():
    unit = layer()
    size = len(export_unit(unit, Options(), "cpu").files[".weights"])
    assert 1 <= size / sum(x.nbytes for x in unit.weights) < 1.7


def test_the_file_may_lie_elsewhere_and_can_be_released(tmp_path):
    library = Library(layer(), tmp_path)
    moved = library.weights.rename(tmp_path / "moved")
    assert library.call() == Status.NO_WEIGHTS
    assert [library.load(moved), library.load(moved), library.call()] == [Status.OK] * 3
    assert library.mappings() == 1
    library.code.layer_unload()
    assert (library.mappings(), library.call()) == (0, Status.NO_WEIGHTS)


def test_threads_that_call_at_once_share_one_mapping(tmp_path):
    library = Library(layer(), tmp_path)
    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(library.call, range(1, 33))) == {Status.OK}
    assert library.mappings() == 1


@pytest.mark.parametrize("other", [layer(seed=1), layer(name="other")])
def test_the_weights_of_another_library_are_refused(other, tmp_path):
    library = Library(layer(), tmp_path / "own")
    assert library.load(Library(other, tmp_path / "other").weights) == Status.OTHER_WEIGHTS


def test_what_is_no_file_is_refused(tmp_path):
    library = Library(layer(), tmp_path)
    os.mkfifo(tmp_path / "pipe")
    assert library.load(tmp_path / "missing") == Status.NO_WEIGHTS
    assert {library.load(path) for path in (tmp_path, tmp_path / "pipe")} == {Status.BAD_WEIGHTS}


def damaged(content, rng):
    at = rng.randrange(len(content) if rng.random() < 0.5 else 72)
    word = at // 8 * 8
    return rng.choice(
        [
            content[:at],
            content + rng.randbytes(rng.randrange(1, 99)),
            content[:at] + bytes([content[at] ^ 1 << rng.randrange(8)]) + content[at + 1 :],
            content[:at] + rng.randbytes(len(content) - at),
            content[:at] + bytes(len(content) - at),
            content[:word] + content[word + 8 :][:8] + content[word:][:8] + content[word + 16 :],
        ]
    )


def test_any_damage_is_refused_and_leaks_nothing(tmp_path):
    library, rng = Library(layer(), tmp_path), random.Random(0)
    content, descriptors = library.weights.read_bytes(), len(os.listdir("/proc/self/fd"))
    for _ in range(600):
        if (changed := damaged(content, rng)) != content:
            library.weights.write_bytes(changed)
            assert library.call() in (Status.BAD_WEIGHTS, Status.OTHER_WEIGHTS)
    assert (library.mappings(), len(os.listdir("/proc/self/fd"))) == (0, descriptors)
    library.weights.write_bytes(content)
    assert library.call() == Status.OK


def test_the_stored_format():
    files = export_unit(layer(), Options(), "cpu").files
    content, about = bytes(files[".weights"]), json.loads(files[".json"])
    words = np.frombuffer(content, "<u8").tolist()
    running = sum(word * (len(words) - k) for k, word in enumerate(words) if k >= 8)
    assert (content[:8], words[1]) == (b"FWWEIGHT", 1)
    assert words[5:8] == [len(content), sum(words[8:]) % 2**64, running % 2**64]
    stated = {"file": "layer.weights", "version": 1, "bytes": len(content)}
    assert about["weights"] == stated | {"header": content[:64].hex()}
    assert (len(about["inputs"]), about["kernelName"]) == (1, None)
    assert about["sha256"] == hashlib.sha256(files[".so"]).hexdigest()


def test_the_json_of_a_device_says_where_each_weight_lies():
    unit = layer()
    files = export_unit(unit, Options(), "cuda").files
    stated = json.loads(files[".json"])["weights"]
    assert stated["inputs"] == [1, 2]
    for offset, weight in zip(stated["offsets"], unit.weights, strict=True):
        assert files[".weights"][offset:][: weight.nbytes] == weight.tobytes()


def test_weights_of_the_users_own_are_kept(tmp_path):
    (tmp_path / "layer.weights").write_text("mine")
    with pytest.raises(FusewrightError, match="in the way"):
        export_unit(layer(), Options(), "cpu").write(tmp_path)
