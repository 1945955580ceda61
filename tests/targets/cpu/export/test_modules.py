"""PyTorch modules and functions, exported and called from C."""

import json
import subprocess

import numpy as np
import pytest

import fusewright as fw

torch = pytest.importorskip("torch")
nn = torch.nn


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(50, 32), nn.Embedding(12, 32)
        self.layer = nn.TransformerEncoderLayer(32, 2, 48, batch_first=True)
        self.register_buffer("scale", torch.rand(32, 2)[:, 1], persistent=False)

    def forward(self, ids, padding, gain=2.0):
        x = self.words(ids) + self.places.weight[: ids.shape[1]]
        x = self.layer(x, src_key_padding_mask=padding) * self.scale * gain
        return {"states": x.transpose(0, 1), "nothing": None, "first": x[:, 0]}


def sentences(batch, length):
    return torch.randint(50, (batch, length)), torch.zeros(batch, length, dtype=torch.bool)


@pytest.fixture
def export(in_c, tmp_path):
    """Gives a function that runs the library, and compares with what PyTorch has returned."""

    def load(subject, *examples):
        paths = fw.export_function(subject, tmp_path, *examples, name="model")
        kernel = in_c({path.suffix: path.read_bytes() for path in paths})

        def compare(arguments, expected):
            expected = [x.detach().numpy() for x in expected if x is not None]
            out = [np.zeros(x.shape, x.dtype) for x in expected]
            kernel(*(x.numpy() for x in arguments), out=out)
            for found, wanted in zip(out, expected, strict=True):
                np.testing.assert_allclose(found, wanted, atol=2e-5)

        return compare

    return load


def test_an_encoder_runs_at_other_sizes(export, tmp_path):
    model = Encoder().eval()
    compare = export(model, sentences(1, 5), sentences(3, 9))
    about = json.loads((tmp_path / "model.json").read_text())
    assert [x["name"] for x in about["inputs"] + about["outputs"]] == [
        *("ids", "padding", "states", "first")
    ]
    for arguments in (sentences(1, 12), sentences(7, 2)):
        compare(arguments, model(*arguments).values())
    with pytest.raises(subprocess.CalledProcessError, match="status 255"):
        compare(sentences(1, 13), [torch.zeros(13, 1, 32), torch.zeros(1, 32)])


def test_a_saved_program_keeps_its_dimensions_and_their_limits(export, tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()).eval()
    model.to(memory_format=torch.channels_last)
    batch = torch.export.Dim("batch", max=6)
    program = torch.export.export(model, (torch.rand(2, 3, 9, 9),), dynamic_shapes=({0: batch},))
    torch.export.save(program, tmp_path / "model.pt2")
    compare = export(torch.export.load(tmp_path / "model.pt2"))
    for x in (torch.rand(1, 3, 9, 9), torch.rand(6, 3, 9, 9)):
        compare([x], [model(x)])
    with pytest.raises(subprocess.CalledProcessError, match="status 255"):
        compare([x := torch.rand(7, 3, 9, 9)], [model(x)])


def test_a_function_may_write_to_an_argument(export):
    def step(unused, x, change):
        x -= change
        return x

    x = torch.ones(5)
    export(step, {"unused": x, "x": x, "change": x})([x * 0, x, x / 4], [x * 0.75])
    assert x.tolist() == [0.75] * 5


def test_a_branch_on_a_size_is_guarded(export):
    def scaled(x):
        return x * 3 if x.shape[0] == 7 else x * 2

    compare = export(scaled, (torch.ones(2),), (torch.ones(4),))
    compare([torch.ones(8)], [torch.full((8,), 2.0)])
    with pytest.raises(subprocess.CalledProcessError, match="status 255"):
        compare([torch.ones(7)], [torch.ones(7)])


def test_a_shortcut_for_one_row_is_let_in_by_an_example(export):
    def spread(x, row):
        return x + (row if x.shape[0] == 1 else row.expand_as(x))

    row = torch.rand(1, 3)
    export(spread, (torch.ones(1, 3), row), (torch.ones(4, 3), row))([row, row], [row * 2])


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_resizing(export, mode):
    def resized(x):
        return nn.functional.interpolate(x, scale_factor=1.5, mode=mode)

    export(resized, (x := torch.rand(1, 2, 6, 8),))([x], [resized(x)])


class Settling(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 6)

    def forward(self, x):
        x = torch.cond(x.sum() > 0, lambda y: self.layer(y), lambda y: y.exp(), (x,))
        return torch.while_loop(lambda y: y.abs().max() > 0.01, lambda y: (y / 2,), (x,))


def test_branches_and_loops_run_in_the_library(export):
    model = Settling().requires_grad_(False)
    compare = export(model, (torch.ones(2, 6),), (torch.ones(3, 6),))
    for x in (torch.rand(5, 6), -torch.rand(4, 6)):
        y = model.layer(x) if x.sum() > 0 else x.exp()
        while y.abs().max() > 0.01:
            y = y / 2
        compare([x], [y])


def written_through_unfold(x):
    y = x.clone()
    y.unfold(1, 1, 2)[..., 0] = 5
    return y


@pytest.mark.parametrize(
    ("subject", "cause"),
    [
        (lambda x: x * 3 if x.shape[0] == 1 else x * 2, "another path"),
        (lambda x: x * x if x.shape[0] == 1 else x + 0, "another path"),
        (lambda x: x / len(x), "Python number"),
        (lambda x: x if x.sum() > 0 else -x, "torch.export fails"),
        (lambda x: torch.linalg.svdvals(x), "svd"),
        (lambda x: (x, "text"), "returns a str"),
        (written_through_unfold, "unfold"),
        (lambda x: x.cfloat(), "complex|Complex"),
        (nn.Dropout(), "eval"),
        (nn.BatchNorm1d(3), "eval"),
    ],
)
def test_what_no_library_can_do_is_refused(subject, cause, tmp_path):
    rows = 2 if isinstance(subject, nn.Module) else 1
    with pytest.raises(fw.FusewrightError, match=cause):
        fw.export_function(subject, tmp_path, (torch.ones(rows, 3),), (torch.ones(4, 3),))
    assert not [*tmp_path.iterdir()]


def test_a_small_module_can_be_described():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.rand(3, 4)
    (y,) = fw.build(fw.describe(model, x))(x.numpy())
    np.testing.assert_allclose(y, model(x).detach(), atol=1e-6)
    with pytest.raises(fw.FusewrightError, match="fixed array"):
        fw.describe(nn.Linear(4, 100), x)


def test_a_program_can_be_described_and_explained():
    program = torch.export.export(nn.Linear(4, 4), (torch.rand(3, 4),))
    assert fw.describe(program)["input_desc"][0][0]["shape"] == [3, 4]
    assert "aten.addmm" in fw.explain(program)
