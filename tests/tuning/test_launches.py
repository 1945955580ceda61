"""The simulator stands in for the device, and the clock is replaced."""

import pytest

import fusewright as fw
from fusewright.targets.cuda.compilation import CudaCompilation, SimulatedCudaCompilation
from fusewright.tuning import launches, search
from tests.support.systems import on_linux


@pytest.fixture
def simulated(monkeypatch):
    """Its fastest launch has 128 threads, and eight blocks for each multiprocessor."""

    def load(artefact):
        kernel = SimulatedCudaCompilation.load(artefact)
        kernel.launches = artefact[1]
        return kernel

    def seconds(_, kernel):
        (launch,) = kernel.launches.launches
        return 1 + (launch.block[0] != 128) + (launch.grid[0] != 8 * 4)

    monkeypatch.setattr(CudaCompilation, "machine", staticmethod(lambda options: None))
    monkeypatch.setattr(CudaCompilation, "artefact", SimulatedCudaCompilation.artefact)
    monkeypatch.setattr(CudaCompilation, "load", staticmethod(load))
    monkeypatch.setattr(launches, "OnGpu", lambda kernel: kernel)
    monkeypatch.setattr(search.Bench, "time", seconds)


@on_linux
def test_the_fastest_launch_serves_later_builds_for_that_gpu(simulated, row_sums, repository):
    description, gpu = row_sums(), {"sm_count": 4}
    tuned = fw.tune(description, gpu, seconds=600, target="cuda")
    assert tuned.attrs == {"bind_block": "32", "bind_thread": "128"}
    assert fw.tune(description, gpu, target="cuda") == tuned._replace(candidates=None)

    def shape(attrs):
        (launch,) = fw.build(description, attrs, target="cuda").launches.launches
        return launch.grid[0], launch.block[0]

    assert shape(gpu) == (32, 128) != shape({"sm_count": 5})
    assert shape(gpu | {"bind_thread": 64})[1] == 64
    assert "skipped the entry tuned on sm_" in fw.explain(description)


def test_what_cannot_be_tuned_is_refused(row_sums):
    with pytest.raises(fw.FusewrightError, match="only cpu and cuda"):
        fw.tune(row_sums(), target="ascend")
    with pytest.raises(fw.FusewrightError, match="for cpu only"):
        fw.tune("model.onnx", target="cuda")
