"""Reads in mid-step keep what later ones need, and give it up when room is short."""

import pytest
import torch
from torch import nn

import wholebatch as wb
from support import assert_exact, run_step

pytestmark = [pytest.mark.values, pytest.mark.usefixtures("float64")]

ROWS, WIDTH = 2048, 32
STATE = ROWS * WIDTH * 8
READS = {
    "mean": lambda h: h.mean().item(),
    "maximum": lambda h: h.abs().max().item(),
    "row": lambda h: h[3].tolist(),
    "count": lambda h: len((h[:, 0] > 0).nonzero()),
}


def loop(read, steps, splits=True):
    def step(w, x):
        h, seen = wb.split(x) if splits else x, []
        for _ in range(steps):
            h = (h @ w).tanh()
            seen.append(read(h))
        h.square().sum().backward()
        return seen

    return step


def arguments():
    return (torch.randn(WIDTH, WIDTH) * 0.2).requires_grad_(), torch.randn(ROWS, WIDTH)


@pytest.mark.parametrize("splits", [True, False])
@pytest.mark.parametrize("name", READS)
def test_a_step_that_fits_computes_nothing_twice(name, splits):
    report = assert_exact(loop(READS[name], 40, splits), *arguments(), memory=52 * STATE)
    assert report.recompute_ratio < 1.02


@pytest.mark.parametrize("name", READS)
def test_the_work_of_a_step_that_does_not_fit_does_not_grow_with_its_reads(name):
    for steps in (30, 120):
        report = assert_exact(loop(READS[name], steps), *arguments(), memory=16 * STATE)
        assert report.peak_bytes <= 16 * STATE
        assert report.recompute_ratio < 2.2


def test_micro_batch_keeps_memory_low_whatever_the_budget():
    report = assert_exact(loop(READS["mean"], 60), *arguments(), micro_batch=32)
    assert report.peak_bytes < 6 * STATE
    assert report.recompute_ratio < 2.2


def test_a_loss_that_reads_for_each_image_runs_the_trunk_twice_at_most():
    def step(trunk, x):
        scores = trunk(wb.split(x))
        loss = sum(image[image > image.mean()].square().mean() for image in scores)
        loss.backward()
        return loss

    trunk = nn.Sequential(nn.Linear(4, 256), nn.Tanh(), nn.Linear(256, 256), nn.Linear(256, 2))
    report = assert_exact(step, trunk, torch.randn(48, 100, 4), memory="4MiB")
    assert report.recompute_ratio < 2.2


@pytest.mark.cpu
def test_what_reads_have_kept_makes_way_for_an_operator_that_runs_at_once():
    def step(w, x):
        h = wb.split(x)
        for _ in range(8):
            h = (h @ w).tanh()
        h.sum().item()
        scale = torch.rand(6 * ROWS, WIDTH).sum()
        (h * scale).sum().backward()

    assert assert_exact(step, *arguments(), memory=12 * STATE).peak_bytes <= 12 * STATE


@pytest.mark.parametrize("states", [3, 6, 12, 24])
def test_a_maximum_that_was_read_is_found_again_after_what_was_kept_is_given_up(states):
    def step(model, x):
        h = model(wb.split(x))
        h.mean().item()
        most = h.max().item()
        torch.rand(states * ROWS // 2, WIDTH).sum().item()
        return (h == most).sum()

    model = nn.Sequential(nn.Linear(300, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH)).float()
    found, _ = run_step(step, model, torch.randn(ROWS, 300).float(), memory=states * STATE)
    assert found["result"] == 1


@torch.library.custom_op("testing::rounded_by_size", mutates_args=())
def rounded_by_size(scores: torch.Tensor) -> torch.Tensor:
    """Stands for a kernel whose last bit depends on how many rows it gets."""
    return scores + 1e-9 * torch.eye(2)[int(len(scores) > 100)]


rounded_by_size.register_fake(torch.empty_like)
wb.register_rule(rounded_by_size, "scores:b_ -> b_")


@pytest.mark.cpu
@pytest.mark.parametrize("reads", [False, True])
@pytest.mark.parametrize("rows", [1, 64])
def test_all_readers_of_a_routing_see_the_same(rows, reads):
    """Two experts are equal, so rounding decides. The sweep that is wide takes fewer rows."""

    def step(x):
        chosen = rounded_by_size(wb.split(x)[:, :1].repeat(1, 2)).argmax(1)
        if reads:
            first = torch.zeros(len(x)).index_fill(0, chosen.nonzero()[:, 0], 1)
        else:
            first = chosen.sort().values
        wide = (chosen - first)[:, None, None] * torch.ones(256, 64 // rows * 8)
        return wide.abs().sum(), chosen.sum()

    found, _ = run_step(step, torch.randn(1000, 2), memory="512KiB")
    assert found["result.0"] == 0


@pytest.mark.cpu
def test_a_routing_that_an_earlier_read_has_left_is_held_once_it_is_read():
    def step(x):
        chosen = rounded_by_size(wb.split(x)[:, :1].repeat(1, 2)).argmax(1)
        other_work = (x[:, :1, None] * torch.ones(256, 8)).sin().sum()
        chosen.double().mean().item()
        first = torch.zeros(len(x)).index_fill(0, chosen.nonzero()[:, 0], 1)
        x.sin().max().item()  # A read that selects gives up what others have left.
        return ((chosen - first)[:, None, None] * torch.ones(256, 8)).abs().sum(), other_work

    assert run_step(step, torch.randn(1000, 2), memory="512KiB")[0]["result.0"] == 0


def test_a_maximum_is_found_in_what_a_later_read_has_left():
    def step(model, x):
        h = model(wb.split(x))
        most, positive = h.max(), h.relu()
        h.mean().item()
        positive[3].tolist()
        return (positive == most).sum()

    for index in range(20):
        model = nn.Sequential(nn.Linear(300, 600), nn.Tanh(), nn.Linear(600, 8))
        args = model.float().requires_grad_(False), torch.randn(512, 300).float()
        assert run_step(step, *args, memory=int(70e3 * 1.3 ** (index // 2)))[0]["result"] == 1


@pytest.mark.cpu
@pytest.mark.parametrize("memory", [300_000, 500_000, 600_000])
def test_a_read_whose_workspace_is_more_than_predicted_is_cut_after_all(memory):
    def step(x):
        return torch.tensor(torch.fft.rfft(wb.split(x)).abs().sum().item()).float()

    assert_exact(step, torch.randn(512, 128).float(), memory=memory)


@pytest.mark.cpu
def test_a_large_value_that_a_read_has_left_can_be_handed_to_numpy():
    def step(x):
        h = wb.split(x).sin()
        h.max().item()
        return float(h.numpy().sum())

    assert_exact(step, torch.randn(12 * ROWS, WIDTH), memory=20 * STATE)


@pytest.mark.cpu
def test_what_reads_have_left_makes_way_for_a_tensor_that_no_operator_makes():
    def step(w, x):
        h = (wb.split(x) @ w).repeat(1, 8).tanh()
        h.sum().item()
        (h.sum() * torch.tensor([1.0] * (4 * ROWS * WIDTH)).sum()).backward()

    assert assert_exact(step, *arguments(), memory=18 * STATE).peak_bytes <= 18 * STATE
