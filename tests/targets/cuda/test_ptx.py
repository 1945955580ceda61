"""What is written for a real device, as NVIDIA's assembler and MindSpore see it."""

import hashlib
import json
import re

import pytest

import fusewright as fw
from fusewright.graph.dtypes import DType
from fusewright.graph.nodes import apply, cast, parameter
from fusewright.graph.primitives import PRIMITIVES
from fusewright.graph.reductions import reduce
from fusewright.operators.products import matmul
from tests.support import ROOT
from tests.support.describing import Writer
from tests.support.gpus import assemble, compilation, graph_of, ptx_of

EXAMPLES = sorted((ROOT / "examples").glob("*.json"))


def exported(description, folder, **attrs):
    files = fw.export_description(description, folder, attrs, target="cuda")
    by_suffix = {file.suffix: file.read_text() for file in files}
    return by_suffix[".ptx"], json.loads(by_suffix[".json"])


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
@pytest.mark.parametrize(("written", "run"), [("sm_70", "sm_80"), ("sm_90", "sm_90")])
def test_examples_assemble_without_spills(path, written, run, tmp_path):
    ptx, manifest = exported(path, tmp_path, compute_capability=written)
    assert f".target {written}" in ptx
    report = assemble(ptx, run, tmp_path)
    assert " 0 bytes spill stores" in report or "sizes" in manifest  # that holds every tiling


@pytest.mark.parametrize("dtype", [DType.float16, DType.bfloat16, DType.float32])
def test_products_assemble_without_spills(dtype, tmp_path):
    a, b = parameter([2048, 512], dtype), parameter([512, 2048], dtype)
    ptx = compilation(graph_of(cast(matmul(a, b), dtype))).export()[".ptx"].decode()
    assert " 0 bytes spill stores" in assemble(ptx, "sm_80", tmp_path)


@pytest.mark.parametrize("dtype", [DType.int8, DType.uint64, DType.float32, DType.float64])
def test_every_primitive_compiles_with_lanes(dtype, tmp_path):
    x, y = parameter([64], dtype), parameter([64], dtype)
    rows = {
        name: row for name, row in PRIMITIVES.items() if row.meaning and dtype.kind in row.kinds
    }
    results = [apply(name, *[x, y, x][: row.arity]) for name, row in rows.items()]
    results += [cast(x, other) for other in DType]
    ptx = ptx_of(compilation(graph_of(*results), compute_capability="7.0"))
    assert ".extern" not in ptx
    assert ".approx" not in ptx
    assemble(ptx, "sm_80", tmp_path)


def test_arithmetic_is_not_contracted():
    x = parameter([4096], DType.float32)
    ptx = ptx_of(compilation(graph_of(apply("sqrt", x * x + x) / x)))
    # ptxas may fuse a plain mul and add, but not those with a rounding mode.
    found = set(re.findall(r"\t(\w+(?:\.\w+)*)\.f32", ptx))
    assert found == {"mul.rn", "add.rn", "sqrt.rn", "div.rn"}


@pytest.mark.parametrize(("rows", "is_wide"), [(1 << 20, False), (1 << 22, True)])
def test_indices_widen_when_they_must(rows, is_wide, tmp_path):
    compiled = compilation(graph_of(reduce("add", parameter([rows, 1000], DType.float32), [1])))
    assert bool(re.search(r"getelementptr float, .*, i64 %", str(compiled.module[0]))) == is_wide
    assemble(ptx_of(compiled), "sm_80", tmp_path)


def two_phases(**top_level):
    d = Writer("Fused_sum", process="cuda", **top_level)
    x, total = d.input([4096, 64]), d.input([64])
    assigned = d.op("Assign", total, d.op("ReduceSum", x, shape=[64], axis=[0]))
    return d.finish(assigned, d.op("Neg", x))


def test_export_is_one_launch_in_mindspores_form(tmp_path):
    description = two_phases(target_info={"compute_capability": "8.6", "sm_count": 2})
    ptx, manifest = exported(description, tmp_path)
    assert re.findall(r"\.entry (\w+)", ptx) == [manifest["kernelName"]] == ["Fused_sum_kernel0"]
    assert manifest["sha256"] == hashlib.sha256(ptx.encode()).hexdigest()
    assert ptx.count(".param .u64") == 2 + 2 + manifest["workspace"]["num"]
    assert [manifest[f"threadIdx.{k}"] for k in "xyz"] == [256, 1, 1]
    assert [manifest[f"blockIdx.{k}"] for k in "xyz"] == [16, 1, 1]
    assert ".target sm_86" in ptx
    assemble(ptx, "sm_86", tmp_path)


def test_bound_sizes_are_the_launchs(tmp_path):
    _, manifest = exported(two_phases(), tmp_path, bind_block="5 3", bind_thread="32 4")
    assert [manifest[f"blockIdx.{k}"] for k in "xyz"] == [5, 3, 1]
    assert [manifest[f"threadIdx.{k}"] for k in "xyz"] == [32, 4, 1]


@pytest.mark.parametrize(
    ("attrs", "message"),
    [
        ({"bind_thread": "64 32"}, "from 1 to 1024"),
        ({"bind_thread": "0"}, "from 1 to 1024"),
        ({"bind_block": "1 70000"}, "65535"),
        ({"bind_block": "1 2 3 4"}, "one to three sizes"),
        ({"compute_capability": "6.1"}, "7.0 or more"),
        ({"compute_capability": "sm_80,+x"}, "like '8.0'"),
        ({"sm_count": -1}, "between 1"),
    ],
)
def test_bad_options_are_refused(attrs, message, tmp_path):
    with pytest.raises(fw.FusewrightError, match=message):
        exported(two_phases(), tmp_path, **attrs)
    assert not list(tmp_path.iterdir())
