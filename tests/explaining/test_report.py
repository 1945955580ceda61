import json
import sys
from pathlib import Path

import numpy as np
import pytest

import fusewright as fw
from fusewright.compiler.parts import Memory
from fusewright.fuse.merge import Refusal
from fusewright.kernel.ir import LoopStep
from tests.explaining import programs
from tests.support import ROOT

EXAMPLES = ROOT / "examples"


def layer(x, w):
    h = np.maximum(x @ w, 0)
    centred = h - h.mean(0)
    return np.sort(centred) * 2


def matrices():
    return np.ones((32, 16), np.float32), np.ones((16, 8), np.float32)


def test_a_kernel_has_its_sources_bytes_and_reasons(centred):
    first, second = fw.explain(centred()).kernels
    whole, row = 64 * 48 * 4, 48 * 4
    assert [x.name for x in first.operations] == ["mul", "reduce add"]
    assert [x.operands for x in second.operations] == [[], [0], [1]]
    assert "ReduceSum x_sums" in [x.origin for x in first.sources]
    assert (first.reads, first.bytes_moved, first.bytes_saved) == (
        ["in0 (x)"],
        whole + row,
        2 * whole,
    )
    assert (second.bytes_moved, second.bytes_saved) == (2 * whole + row, 2 * (whole + 64 * 4))
    (boundary,) = first.not_fused
    assert second.not_fused == [boundary]
    assert (boundary.writer, boundary.reader, boundary.bytes) == ("kernel 0", "kernel 1", row)
    assert boundary.reason in {refusal.value for refusal in Refusal}


def test_without_fusion_nothing_is_saved(centred):
    kernels = fw.explain(centred(), {"fuse": False}).kernels
    assert [kernel.bytes_saved for kernel in kernels] == [0] * 5
    assert {x.reason for kernel in kernels for x in kernel.not_fused} == {"fusion is switched off"}


def test_a_kernel_has_the_schedule_that_was_asked_for():
    (kernel,) = fw.explain(EXAMPLES / "softmax.json", {"dim": "0 0 6 3"}).kernels
    assert "block 6 tile 3" in kernel.schedule


@pytest.mark.parametrize(
    ("target", "language", "word"),
    [("cpu", "assembly", "ret"), ("cuda", "PTX", ".entry"), ("ascend", "HIVM MLIR", "func.func")],
)
def test_json_has_each_kernels_own_code(centred, target, language, word):
    (graph,) = json.loads(fw.explain(centred(), target=target).json())["graphs"]
    (region,) = graph["steps"]
    codes = [kernel["code"] for kernel in region["kernels"]]
    assert [(x["language"], word in x["text"]) for x in codes] == [(language, True)] * 2
    assert len({region["stages"][language], *(x["text"] for x in codes)}) == 3


def test_a_function_has_its_lines_and_fallbacks_in_order():
    report = fw.explain(fw.jit(layer), *matrices())
    before, fallback, after = report.graphs[0].steps
    assert [[x.line for x in kernel.sources] for kernel in before.kernels] == [
        ["h = np.maximum(x @ w, 0)"],
        ["centred = h - h.mean(0)"],
    ]
    assert before.kernels[1].not_fused[0].reason == Refusal.CONTRACTION.value
    assert fallback.source.line == after.kernels[0].sources[0].line == "return np.sort(centred) * 2"
    assert Refusal.CONTRACTION.value in report


def test_kernels_that_run_block_by_block_are_one():
    def attention(q, k, v):
        weights = np.exp(q @ k.swapaxes(1, 2))
        return (weights / weights.sum(-1, keepdims=True)) @ v

    (kernel,) = fw.explain(attention, *np.zeros((3, 16, 768, 16), np.float32)).kernels
    assert "+" in kernel.name
    assert kernel.bytes_moved == 4 * 16 * 768 * 16 * 4


@pytest.mark.parametrize("example", ["adam.json", "dynamic_softmax.json"])
def test_time_is_measured_on_request(example):
    report = fw.explain(EXAMPLES / example)
    assert [kernel.measured for kernel in report.kernels] == [None]
    (kernel,) = (timed := report.measured(0)).kernels
    assert min(kernel.measured.seconds, kernel.measured.floor) > 0
    assert kernel.measured.bytes == (kernel.bytes_moved if example == "adam.json" else 8 * 67 * 67)
    assert "times the floor" in timed


def test_only_cpu_kernels_are_measured(centred):
    with pytest.raises(fw.FusewrightError, match="'cpu'"):
        fw.explain(centred(), target="cuda").measured()


def test_a_model_has_the_users_lines():
    torch = pytest.importorskip("torch")

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(8, 8)

        def forward(self, x):
            return self.linear(x).relu()

    with torch.no_grad():
        report = fw.explain(Model(), torch.ones(4, 8))
    (kernel,) = report.measured(0).kernels
    assert {x.line for x in kernel.sources} == {"return self.linear(x).relu()"}
    assert "aten.addmm" in report
    assert kernel.measured.seconds > 0


def test_the_command_writes_each_form(fusewright, centred, monkeypatch):
    Path("d.json").write_text(json.dumps(centred()))
    report = fw.explain("d.json")
    assert json.loads(fusewright("explain", "d.json", "--json")[1]) == json.loads(report.json())
    for name, content in ("r.html", report.html()), ("r.json", report.json()), ("r.txt", report):
        assert fusewright("explain", "d.json", "-o", name)[0] == 0
        assert Path(name).read_text() == f"{content}\n"
    assert "one FILE" in fusewright("explain", "d.json", "r.json", "-o", "both.html")[2]

    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("p.py").write_text("import numpy as np\ncase = (lambda x: np.exp(x) + 1, np.ones(9))\n")
    assert "p.py:2: case = " in fusewright("explain", "p.py:case")[1]
    assert "must be a tuple" in fusewright("explain", "p.py:np")[2]
    assert fusewright("explain", "missing.py:case")[0] == 1


def test_a_graph_break_is_a_step_with_its_line():
    torch = pytest.importorskip("torch")

    def noisy(x):
        y = x.sin()
        print("between")
        return y.cos()

    first, second = fw.explain(noisy, torch.ones(4)).graphs
    (stop,) = first.fallbacks
    assert (stop.library, stop.source.line, second.fallbacks) == ("Python", 'print("between")', [])
    assert "builtin" in stop.reason


def test_a_loop_shows_the_kernels_of_its_bodies():
    report = programs.iteration()
    (outer,) = (kernel for kernel in report.kernels if kernel.bodies)
    (choice,) = (kernel for kernel in outer.inner if kernel.bodies)
    assert outer.name.startswith("loop ") and choice.name.startswith("branch ")
    assert [body.heading.split()[0] for x in (outer, choice) for body in x.bodies] == [
        *("loop", "if", "else")
    ]
    then, otherwise = (
        [x.name for k in body.kernels for x in k.operations] for body in choice.bodies
    )
    assert (then, otherwise) == (["div"], ["tanh"])
    assert "multiply" in [x.origin for kernel in outer.inner for x in kernel.sources]
    assert len({kernel.name for kernel in outer.inner}) == len(outer.inner)
    assert "\n             shrink\n" in report
    assert "bodies" in json.loads(report.json())["graphs"][0]["steps"][0]["kernels"][0]


def test_a_schedule_shows_each_body_once():
    (outer,) = (kernel for kernel in programs.iteration().kernels if kernel.bodies)
    assert (outer.schedule.count("loop k"), outer.schedule.count("else:")) == (1, 1)


def test_a_loop_is_not_blamed_on_the_line_that_reads_its_result():
    def smooth(x):
        for k in range(1, len(x)):
            x[k] += 0.5 * x[k - 1]
        return np.tanh(x)

    (outer,) = (kernel for kernel in fw.explain(smooth, np.ones(9000)).kernels if kernel.bodies)
    assert [source.line for source in outer.sources] == ["x[k] += 0.5 * x[k - 1]"]


def test_a_loop_is_timed_from_the_same_start_each_time(monkeypatch):
    """Otherwise a condition that it leaves false would keep it from running again."""
    starts, call_of = [], Memory.call_of

    def watched(memory, part):
        def call():
            if any(isinstance(step, LoopStep) for step in part.program.steps):
                starts.append(b"".join(memory[buffer].tobytes() for buffer in part.writes))
            call_of(memory, part)()

        return call

    monkeypatch.setattr(Memory, "call_of", watched)
    programs.iteration().measured(0)
    assert len(starts) > 3 and len(set(starts)) == 1


def test_equal_layers_share_their_code_and_their_time():
    report = programs.deep_model(30).measured(0)
    layers = max((kind.kernels for kind in report.graphs[0].regions[0].kinds), key=len)
    assert len(layers) >= 28 and {x.same_as for x in layers[1:]} == {layers[0].name}
    assert len({(id(x.code), id(x.measured)) for x in layers}) == 1
    assert layers[0].bytes_moved == 4 * (2 * 48 * 64 + 64 * 64)
    assert f"{len(layers)} x {layers[0].name}: " in report
