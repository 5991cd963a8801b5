"""How the memory of second-order meta-learning grows."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wholebatch as wb

WIDTH = 128


def make_maml():
    torch.manual_seed(0)
    layers = (nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.Tanh())
    return wb.meta.MAML(nn.Sequential(*layers).double(), lr=0.1)


PARAMETER_BYTES = 2 * (WIDTH + 1) * WIDTH * 8


def meta_step(maml, tasks, steps, reads):
    total = 0
    for x, y in map(wb.split, tasks):
        learner = maml.clone()
        for _ in range(steps):
            loss = F.mse_loss(learner(x), y)
            learner.adapt(loss)
            if reads:
                loss.item()
        total = total + F.mse_loss(learner(x), y)
    del learner, loss
    total.backward()


def run(rows=128, steps=2, tasks=1, reads=False, **options):
    maml = make_maml()
    data = [tuple(torch.randn(2, rows, WIDTH, dtype=torch.float64)) for _ in range(tasks)]
    with wb.budget(**{"micro_batch": 32} | options) as block:
        meta_step(maml, data, steps, reads)
    return block.report, [p.grad for p in maml.parameters()]


def test_the_peak_is_flat_when_the_support_set_grows_tenfold():
    for rows in (1000, 10_000):
        report, _ = run(rows=rows, memory="4MiB", micro_batch=None)
        assert report.peak_bytes <= 4 << 20 < report.unsplit_bytes
        assert report.recompute_ratio < 1.5


@pytest.mark.parametrize("reads", [False, True])
def test_an_inner_step_adds_only_parameter_sized_state(reads):
    for steps in (2, 20):
        memory = (8 + 1.3 * steps) * PARAMETER_BYTES
        report, _ = run(rows=1000, steps=steps, reads=reads, memory=memory, micro_batch=None)
        assert report.peak_bytes <= memory < report.unsplit_bytes / 4
        assert report.recompute_ratio < 1.6


@pytest.mark.parametrize("reads", [False, True])
def test_spill_takes_the_state_of_early_inner_steps(reads, tmp_path):
    options = {"steps": 20, "reads": reads, "memory": 12 * PARAMETER_BYTES}
    with pytest.raises(wb.BudgetError, match="spill="):
        run(**options)
    report, actual = run(**options, spill=tmp_path)
    assert report.spilled_bytes > 10 * PARAMETER_BYTES
    _, expected = run(steps=20, enabled=False)
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-14)


def test_a_meta_batch_holds_one_task_at_a_time():
    # One task alone fits in this, and the state of twelve would not.
    report, actual = run(steps=3, tasks=12, memory=18 * PARAMETER_BYTES)
    assert report.unsplit_bytes > 36 * PARAMETER_BYTES
    _, expected = run(steps=3, tasks=12, enabled=False)
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-14)
