"""Keeping, recomputing and spilling, as a user sees them."""

import copy
import errno
import os
import re
import resource
import subprocess
import sys
import textwrap
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wholebatch as wb
from support import assert_exact

MIB = 1 << 20
quiet_about_cost = pytest.mark.filterwarnings("ignore:.*times the plain one")


def normalised(depth, width=128):
    layers = [(nn.Linear(width, width), nn.BatchNorm1d(width), nn.Tanh()) for _ in range(depth)]
    return nn.Sequential(*(module for layer in layers for module in layer)).double()


def step(model, x):
    model(wb.split(x)).sum(-1).square().mean().backward()


def assert_same_state(actual, expected):
    torch.testing.assert_close(
        (actual.state_dict(), [p.grad for p in actual.parameters()]),
        (expected.state_dict(), [p.grad for p in expected.parameters()]),
        rtol=1e-9,
        atol=1e-11,
    )


@quiet_about_cost
def test_every_budget_is_exact_and_more_of_it_recomputes_less():
    start, x = normalised(8), torch.randn(1024, 128, dtype=torch.float64)
    expected = copy.deepcopy(start)
    step(expected, x)
    ratios = []
    for mebibytes in (2, 5, 10, 64):
        model = copy.deepcopy(start)
        with wb.budget(mebibytes * MIB) as run:
            step(model, x)
        assert run.report.peak_bytes <= mebibytes * MIB
        assert_same_state(model, expected)
        ratios.append(run.report.recompute_ratio)
    assert ratios == sorted(ratios, reverse=True)
    assert ratios[0] > 3
    assert ratios[-1] == pytest.approx(1)


@pytest.mark.parametrize("dim", [0, 1])
def test_spilling_replaces_recomputing_and_leaves_no_file(dim, tmp_path):
    class Normalise(nn.Module):
        def forward(self, x):
            return x - x.mean((0, 1))

    layers = [module for _ in range(8) for module in (nn.Linear(128, 128), Normalise(), nn.Tanh())]
    model = nn.Sequential(*layers).double()
    x = torch.randn((512, 3, 128) if dim == 0 else (3, 512, 128), dtype=torch.float64)
    expected, descriptors = copy.deepcopy(model), len(os.listdir("/dev/fd"))
    expected(x).square().mean().backward()
    with wb.budget(2 * MIB, spill=tmp_path) as run:
        model(wb.split(x, dim)).square().mean().backward()
    assert_same_state(model, expected)
    assert run.report.spilled_bytes > run.report.budget_bytes >= run.report.peak_bytes
    assert run.report.recompute_ratio < 2
    assert not list(tmp_path.iterdir())
    assert len(os.listdir("/dev/fd")) == descriptors


@pytest.mark.cpu
def test_a_full_disk_is_an_error_that_undoes_the_step(tmp_path):
    model, x = normalised(8), torch.randn(2048, 128, dtype=torch.float64)
    untouched = copy.deepcopy(model)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3 * MIB, limits[1]))
    try:
        with (
            pytest.raises(OSError, match="another spill= folder") as raised,
            wb.budget(2 * MIB, spill=tmp_path),
        ):
            step(model, x)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert raised.value.errno == errno.EFBIG
    assert str(tmp_path) in str(raised.value)
    assert not list(tmp_path.iterdir())
    assert_same_state(model, untouched)


@pytest.mark.cpu
def test_spilling_to_the_host_needs_a_gpu():
    model, x = normalised(8), torch.randn(4096, 128, dtype=torch.float64)
    untouched = copy.deepcopy(model)
    with pytest.raises(ValueError, match="Name a folder"), wb.budget(spill="host"):
        step(model, x)
    assert_same_state(model, untouched)


@pytest.mark.cpu
def test_a_costly_plan_warns_once_and_its_advice_holds(tmp_path):
    model, x = normalised(12), torch.randn(1024, 128, dtype=torch.float64)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            model.zero_grad()
            with wb.budget("2500KiB"):
                step(model, x)
    (warning,) = caught
    assert warning.filename == __file__
    assert "spill=" in str(warning.message)
    advised = re.search(r"A budget of ([\d.]+ \w+)", str(warning.message))[1]
    for options in ({"memory": advised}, {"memory": "2500KiB", "spill": tmp_path}):
        assert wb.plan(lambda x: step(model, x), x, **options).recompute_ratio <= 3


@pytest.mark.cpu
def test_micro_batches_are_sized_for_the_cache_unless_the_user_sizes_them():
    def step(x):
        return wb.split(x)[:, None].expand(-1, 256, -1).sin().cos().sum()

    x = torch.rand(1024, 256)  # 256 KiB a row
    sizes = [
        assert_exact(step, x, memory=128 * MIB, micro_batch=rows).sweeps[0].micro_batch
        for rows in (None, 200)
    ]
    assert sizes[0] <= 64
    assert sizes[1] == 200


def test_ten_mini_batches_are_never_held_at_once():
    model = nn.Sequential(nn.Linear(16, 512), nn.Tanh(), nn.Linear(512, 4))

    def peak(count):
        batches = [(torch.randn(256, 16), torch.randint(4, (256,))) for _ in range(count)]
        model.zero_grad()
        with wb.budget(micro_batch=128) as run:
            sum(F.cross_entropy(model(x), y) for x, y in map(wb.split, batches)).backward()
        return run.report.peak_bytes - run.report.graph_bytes

    assert peak(10) < 1.1 * peak(1)


@pytest.mark.cpu
@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
def test_running_out_of_memory_is_retried_with_smaller_micro_batches():
    # The budget allows the whole batch, and the operating system does not.
    program = """
        import resource, torch, wholebatch as wb
        torch.set_num_threads(1)
        model, x = torch.nn.Linear(4, 2048), torch.randn(40_000, 4)
        size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + (300 << 20),) * 2)
        with wb.budget("1GiB") as run:
            model(wb.split(x)).tanh().square().sum().backward()
        actual, model.weight.grad = model.weight.grad, None
        wb.empty_cache()
        for piece in x.chunk(400):
            model(piece).tanh().square().sum().backward()
        assert run.report.unsplit_bytes < 1 << 30 and run.report.sweeps[0].micro_batch < 20_000
        assert (actual - model.weight.grad).norm() < 1e-4 * actual.norm()
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(program)], check=True)


def test_workspace_that_was_not_predicted_is_met_with_smaller_micro_batches():
    @torch.library.custom_op("planning_test::hungry", mutates_args=())
    def hungry(x: torch.Tensor) -> torch.Tensor:
        return x.repeat(8, 1)[: len(x)] * 2

    hungry.register_fake(torch.empty_like)
    wb.register_rule(hungry, "x:bc -> bc")
    x = torch.randn(4096, 64, dtype=torch.float64)
    with wb.budget(4 * MIB, strict=True) as run:
        total = hungry(wb.split(x)).sum()
    torch.testing.assert_close(total, 2 * x.sum())
    assert run.report.peak_bytes <= 4 * MIB
    assert run.report.sweeps[0].micro_batch < 1024


def test_graphs_and_plans_are_dumped_with_the_users_lines(monkeypatch, capfd):
    monkeypatch.setenv("WHOLEBATCH_DUMP", "follow,plan")
    with wb.budget(micro_batch=5):
        total = wb.split(torch.ones(13, 3)).tanh().sum()
    dump = capfd.readouterr().err
    assert total > 0
    assert {line for line in dump.splitlines() if "===" in line} == {
        "=== after follow",
        "=== after plan",
    }
    assert f"%1[13, 3] 156 B = aten::tanh(%0)  cut 13@0  {__file__}:" in dump
    assert "sweep 13 by 5\n  run aten::tanh $0 -> $1[13, 3] 156 B" in dump


def test_finished_work_is_released(float64):
    def step(model, x):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(300):
            optimizer.zero_grad()
            hidden = model(wb.split(x))
            (hidden.square().mean() + hidden.amax()).backward()
            optimizer.step()
            assert hidden.sum().item()

    model = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))
    report = assert_exact(step, model, torch.randn(40, 2), micro_batch=16, tolerance=1e-8)
    assert report.graph_bytes < 1 << 20
