"""Scheduling, export and refusals, none of which needs the vendor's tools."""

import json
import math
import re
import sys

import pytest

import fusewright as fw
from fusewright.api.exporting import export_description
from fusewright.frontends.description import read_description
from fusewright.graph.control import branch, counter, loop, with_sizes
from fusewright.graph.dtypes import DType
from fusewright.graph.index import Bounded, coordinates
from fusewright.graph.nodes import Graph, parameter, view
from fusewright.graph.reductions import reduce
from fusewright.targets.ascend.compilation import AscendCompilation
from fusewright.targets.ascend.schedule.cube import CubeProduct
from fusewright.targets.ascend.schedule.device import BLOCK_BYTES, DEVICES
from fusewright.targets.ascend.schedule.tiles import Loop, instructions
from fusewright.targets.options import Options
from tests.support.describing import Writer
from tests.support.random_graphs import signature_of
from tests.targets.ascend.kernels import KERNELS


def compiled(description, **options):
    read = read_description(description)
    return AscendCompilation(read.graph, read.signature, Options(**options))


def exported(description, folder, attrs=None):
    code, manifest = export_description(description, folder, attrs, target="ascend")
    assert (code.suffix, manifest.suffix) == (".mlir", ".json")
    return code.read_text(), json.loads(manifest.read_text())


def unary(name, shape=(8,), dtype="float32", **top_level):
    d = Writer(**top_level)
    return d.finish(d.op(name, d.op("Neg", d.input(shape, dtype))))


def remainder():
    d = Writer()
    return d.finish(d.op("Mod", d.input([8]), d.input([8])))


@pytest.mark.parametrize("chip", ["Ascend910B1", "Ascend910B3"])
@pytest.mark.parametrize("name", KERNELS)
def test_tiles_fit_and_large_kernels_use_every_core(name, chip):
    compilation, device = compiled(KERNELS[name], soc_version=chip), DEVICES[chip]
    for schedule in compilation.scheduled.schedules:
        if isinstance(schedule, CubeProduct):
            continue
        assert schedule.buffer_bytes <= device.buffer_bytes
        moves = [x for x in instructions(schedule.body) if x.opcode in ("load", "store")]
        for tile in (move.tiles[0] for move in moves if len(move.tiles[0].axes) > 1):
            assert schedule.padded[tile.axes[-1]] * tile.dtype.itemsize % BLOCK_BYTES == 0
    blocks = max(entry.blocks for entry in compilation.module.entries)
    is_large = any(math.prod(port.shape) >= 200_000 for port in compilation.signature.inputs)
    assert blocks == device.cores if is_large else blocks <= device.cores


def test_rows_that_fit_are_loaded_once():
    (short,) = compiled(KERNELS["softmax"]).scheduled.schedules
    assert [x.opcode for x in short.body].count("load") == 1
    (long,) = compiled(KERNELS["softmax of long rows"]).scheduled.schedules
    assert sum(isinstance(item, Loop) for item in long.body) == 3


def test_independent_kernels_share_a_launch():
    (launch,) = compiled(KERNELS["parallel"]).scheduled.launches
    assert len(launch.steps) == 3


def test_the_json_says_how_to_launch(tmp_path):
    code, manifest = exported(KERNELS["column sums"], tmp_path)
    first, second = manifest["launches"]
    assert re.findall(r"func\.func @(\w+)", code) == [first["kernelName"], second["kernelName"]]
    assert first["args"] == [{"input": 0}, {"workspace": 0}]
    assert second["args"] == [{"output": 0}, {"workspace": 0}]
    assert first["blockDim"] == 48
    partial = int(re.search(r"%arg1 : memref<(\d+)xf32", code)[1])
    assert manifest["workspaceBytes"] >= 4 * partial


def test_each_launch_names_its_kind_of_core(tmp_path):
    d = Writer()
    product = d.op("MatMul", d.input([2048, 70]), d.input([70, 512]), shape=[2048, 512])
    _, manifest = exported(d.finish(d.op("Exp", product)), tmp_path)
    kinds = [(launch["coreType"], launch["blockDim"]) for launch in manifest["launches"]]
    assert (manifest["coreType"], kinds) == ("MIX", [("CubeCore", 24), ("VectorCore", 48)])


def test_sizes_follow_the_pointers(tmp_path):
    _, manifest = exported(unary("Abs", ["s0", 8]), tmp_path)
    assert manifest["launches"][0]["args"] == [{"input": 0}, {"output": 0}, {"size": "s0"}]


def test_control_flow_is_refused_by_name():
    x, k = parameter([4], DType.float32), counter(0, 300)
    carried, size = parameter([4], DType.float32), Bounded(0, 4)
    for what, (result,) in {
        "a loop": loop(k, [carried], [x], [carried * carried + x]),
        "a branch": branch(view(x, (), [0]), [x + 1], [reduce("add", x, [0]) * x]),
        "a size that comes from data": with_sizes(
            {size: view(x, (), [0])}, [reduce("add", view(x, [size], coordinates([size])), [0])]
        ),
    }.items():
        graph = Graph((x,), (result,), origins={result: "line 7"})
        with pytest.raises(fw.FusewrightError, match=f"line 7: .* cannot express {what}"):
            AscendCompilation(graph, signature_of(graph), Options()).export()


def test_outputs_are_numbered_as_in_the_description(tmp_path):
    d = Writer()
    x, y = d.input([8]), d.input([8])
    _, manifest = exported(d.finish(d.op("Assign", x, y), d.op("Neg", y)), tmp_path)
    arguments = [argument for launch in manifest["launches"] for argument in launch["args"]]
    assert {"output": 1} in arguments and {"output": 0} not in arguments


def test_the_chip_is_the_users_else_the_descriptions(tmp_path):
    description = unary("Exp", [10**6], process="aicore", target_info={"arch": "Ascend910B4"})
    for attrs, cores in ((None, 40), ({"soc_version": "Ascend910B2"}, 48)):
        assert exported(description, tmp_path, attrs)[1]["launches"][0]["blockDim"] == cores
    with pytest.raises(fw.FusewrightError, match=r"Ascend310.*Ascend910B1"):
        exported(description, tmp_path, {"soc_version": "Ascend310"})


def test_a_name_stays_a_name(tmp_path):
    d = Writer("a() { evil")
    code, _ = exported(d.finish(d.op("Neg", d.input([8]))), tmp_path)
    assert "func.func @a_____evil_kernel0(" in code


@pytest.mark.parametrize(
    ("description", "message"),
    [
        (remainder(), "Mod output_0: .* rem of float32"),
        (unary("Abs", dtype="float64"), "Neg output_0: .* the type float64"),
    ],
)
def test_a_refusal_names_the_operator(description, message, tmp_path):
    with pytest.raises(fw.FusewrightError, match=message):
        exported(description, tmp_path)
    assert not list(tmp_path.iterdir())


def test_ascend_only_exports():
    with pytest.raises(fw.FusewrightError, match="ascend-sim"):
        fw.build(unary("Abs"), target="ascend")


def test_a_missing_toolchain_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ascendnpuir", None)
    with pytest.raises(fw.FusewrightError, match=r"fusewright\[ascend\]"):
        fw.build(unary("Abs"), target="ascend-sim")


@pytest.mark.parametrize(
    ("dim", "message"),
    [
        ("0 0 130 1 0 1 250 1", "bytes of the unified buffer"),
        ("0 1 251 1", "from 1 to 250"),
        ("0 1 64 8", "the only level"),
    ],
)
def test_a_tiling_that_cannot_be_had_is_refused(dim, message, tmp_path):
    with pytest.raises(fw.FusewrightError, match=message):
        exported(KERNELS["softmax"], tmp_path, {"dim": dim})


def test_the_space_ends_where_the_buffer_does():
    compilation = compiled(KERNELS["float32 with a tail"])
    (space,) = compilation.bands()[0].axes
    assert space.chosen.outer in space.outer
    (largest,) = compilation.with_options(dim=f"0 0 {space.outer.most} 1").scheduled.schedules
    assert 0.8 < largest.buffer_bytes / compilation.device.buffer_bytes <= 1
    with pytest.raises(fw.FusewrightError, match="no more fits"):
        compilation.with_options(dim=f"0 0 {space.outer.most + 1} 1")
