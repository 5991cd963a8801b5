import json
import pickle
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wholebatch as wb

MIB = 1 << 20


def here(offset=0):
    return f"{__file__}:{sys._getframe(1).f_lineno + offset}"


def classifier(width=512):
    return nn.Sequential(nn.Linear(32, width), nn.GELU(), nn.Dropout(0.1), nn.Linear(width, 5))


@pytest.fixture
def report():
    model, batch = classifier(), (torch.randn(4000, 32), torch.randint(5, (4000,)))
    with wb.budget("4MiB") as run:
        x, y = wb.split(batch)
        F.cross_entropy(model(x), y).backward()
    return run.report


def test_the_prediction_is_close_to_the_peak(report):
    assert report.peak_bytes <= report.budget_bytes == 4 * MIB < report.unsplit_bytes
    assert report.predicted_bytes == pytest.approx(report.peak_bytes, rel=0.05)
    assert report.recompute_ratio < 1.01


def test_the_table_says_that_draws_were_counter_based(report):
    assert report.counter_draws == 1
    assert 'random="torch"' in str(report)
    assert "4.0 MiB" in str(report)


def test_json_has_a_version_and_the_fields(report):
    fields = json.loads(report.to_json())
    assert fields["version"] == 1
    for name in ("budget", "peak", "predicted", "unsplit", "graph", "spilled"):
        assert fields[f"{name}_bytes"] == getattr(report, f"{name}_bytes")
    assert fields["sweeps"] == [vars(sweep) for sweep in report.sweeps]
    assert pickle.loads(pickle.dumps(report)) == report


def test_barriers_reads_and_whole_operators_are_named_by_the_users_line():
    with wb.budget(micro_batch=4) as run:
        x = wb.split(torch.randn(12, 3)).sin()
        centred, barrier = x - x.mean(0), here()
        _, read = centred.square().sum().item(), here()
        total, whole = centred.cumsum(0).sum(), here()
    causes = "\n".join(sweep.cause for sweep in run.report.sweeps)
    assert f"aten::mean at {barrier}" in causes
    assert f"read by aten::_local_scalar_dense at {read}" in causes
    assert [(op.name, op.where) for op in run.report.whole_ops] == [("aten::cumsum", whole)]
    assert whole in str(run.report)
    assert total.isfinite()


def test_trivial_reads_share_one_row():
    model = classifier()
    with wb.budget(micro_batch=100) as run:
        x = wb.split(torch.randn(400, 32))
        _, first = [x[:, column].isfinite().all().item() for column in range(5)], here()
        loss = model(x).square().mean()
        _, costly = loss.item(), here()
        loss.backward()
    causes = [sweep.cause for sweep in run.report.sweeps]
    assert causes[0] == f"read by aten::_local_scalar_dense at {first}, and 4 more small reads"
    assert causes[1].startswith(f"read by aten::_local_scalar_dense at {costly}, for ")
    assert len(causes) == 3


def test_the_breakdown_adds_up_to_the_predicted_peak(report):
    parts = vars(report.breakdown).copy()
    largest = parts.pop("largest")
    assert sum(parts.values()) == report.predicted_bytes
    assert max(parts, key=parts.get) == "activation_bytes"
    assert largest[0].shape == [report.sweeps[-1].micro_batch, 512]
    assert f" at {__file__}:" in largest[0].cause
    assert largest[0].cause in str(report)
    assert json.loads(report.to_json())["breakdown"]["largest"] == [vars(one) for one in largest]


def test_the_plot_shows_the_breakdown_and_leaves_a_path_as_text(tmp_path):
    matplotlib = pytest.importorskip("matplotlib")
    step = eval(compile("lambda x: x.exp().sum()", "$\\frac{$.py", "eval"))
    with wb.budget(micro_batch=10) as run:
        total = step(wb.split(torch.zeros(100, 300)))
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        run.report.plot(tmp_path / "memory.svg")
    picture = (tmp_path / "memory.svg").read_text()
    assert total == 30_000
    assert ">activations<" in picture
    assert "[10, 300] from aten::exp at $\\frac{$.py:1<" in picture


def test_the_plot_marks_the_budget(report, tmp_path):
    pytest.importorskip("matplotlib")
    from PIL import Image  # It comes with matplotlib.

    report.plot(tmp_path / "memory.png")
    colours = {colour for _, colour in Image.open(tmp_path / "memory.png").getcolors(1 << 20)}
    assert {(0xD6, 0x27, 0x28, 255), (0x9E, 0xCA, 0xE1, 255)} <= colours


def test_a_model_on_the_meta_device_is_planned_like_a_real_one():
    def plan(device, width, rows, **options):
        with torch.device(device):
            model, x, y = classifier(width).eval(), torch.empty(rows, 32), torch.zeros(rows).long()
        return wb.plan(lambda x, y: F.cross_entropy(model(x), y).backward(), x, y, **options)

    real, imagined = plan("cpu", 512, 4000), plan("meta", 512, 4000)
    assert imagined.unsplit_bytes == pytest.approx(real.unsplit_bytes, rel=0.02)

    huge = plan("meta", 1 << 26, 4096, memory="80GiB")
    assert huge.predicted_bytes <= 80 << 30 < 1 << 40 < huge.unsplit_bytes
    assert huge.is_estimate
    assert "estimate" in str(huge)
