"""A refusal says what would be enough, and where the memory goes."""

import re
import sys

import pytest
import torch
from torch import nn

import wholebatch as wb
from support import assert_same, run_step, snapshot

MIB = 1 << 20

pytestmark = pytest.mark.filterwarnings("ignore:wholebatch. under a budget")


def budgets_tried(step, *args, memory):
    """Retries with `needed_bytes` until the step runs. Returns the budgets and the last report."""
    budgets = [memory]
    while len(budgets) < 10:
        try:
            return budgets, run_step(step, *args, memory=budgets[-1])[1]
        except wb.BudgetError as error:
            budgets.append(error.needed_bytes)
    raise AssertionError(budgets)


class PackedLinear(nn.Module):
    """Holds two weights in a byte, and unpacks them for each call."""

    def __init__(self, width):
        super().__init__()
        self.register_buffer("packed", torch.randint(256, (width, width // 2), dtype=torch.uint8))
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, x):
        halves = torch.cat([self.packed >> 4, self.packed & 15], 1)
        return nn.functional.linear(x, (halves.float() - 7.5) / 50, self.bias).tanh()


def packed_model(layers):
    return nn.Sequential(*(PackedLinear(128) for _ in range(layers)))


def fit(model, x):
    model(wb.split(x)).square().mean().backward()


@pytest.mark.cpu
def test_one_retry_is_enough_where_the_graph_is_what_does_not_fit():
    def step(model, x):
        model(wb.split(x))[0].square().mean().backward()

    model = nn.GRU(8, 16, batch_first=True)
    budgets, report = budgets_tried(step, model, torch.randn(16, 30, 8), memory=50_000)
    assert len(budgets) == 2
    assert report.graph_bytes > budgets[1] / 2


@pytest.mark.parametrize("memory", [1, 300_000, 600_000])
def test_one_retry_is_enough_where_operators_run_at_once(memory):
    budgets, report = budgets_tried(fit, packed_model(40), torch.randn(16, 128), memory=memory)
    assert len(budgets) == 2
    assert report.peak_bytes > budgets[1] * 0.7


def test_one_retry_is_enough_where_the_block_frees_an_older_tensor():
    layer, x = nn.Linear(512, 512), torch.randn(16, 512)

    def attempt(memory):
        older = [torch.empty(MIB)]
        with wb.budget(memory):
            fit(layer, x)
            older.clear()

    with pytest.raises(wb.BudgetError) as refusal:
        attempt(500_000)
    attempt(refusal.value.needed_bytes)
    assert layer.weight.grad is not None


def test_an_older_tensor_that_the_block_frees_does_not_lower_the_reports_figures():
    layer, x = nn.Linear(512, 512), torch.randn(16, 512)
    older = [torch.empty(32 * MIB)]
    with wb.budget("64MiB") as run:
        fit(layer, x)
        older.clear()
    assert min(run.report.unsplit_bytes, run.report.predicted_bytes) >= layer.weight.nbytes


def test_a_block_that_is_refused_at_its_end_changes_nothing_and_names_the_cause():
    model, count = packed_model(20), torch.zeros(2000)
    before = snapshot(model=model, count=count)
    with pytest.raises(wb.BudgetError, match="first ran out for") as caught, wb.budget(300_000):
        fit(model, torch.randn(16, 128))
        count.add_(1)
        cached = torch.arange(2000.0)
    assert "not known yet" not in str(caught.value)
    assert_same(snapshot(model=model, count=count), before, tolerance=0)
    assert torch.equal(cached, torch.arange(2000.0))


def test_what_would_run_at_once_is_counted_and_not_made():
    weight, made = torch.ones(50_000), []
    with pytest.raises(wb.BudgetError) as caught, wb.budget(MIB):
        x = wb.split(torch.ones(2, 50_000))
        total = sum((x * (weight + i)).sum() for i in range(500))
        made.append(total)
    assert made  # The body ran to its end, although it would hold 100 MB.
    assert 100e6 < caught.value.needed_bytes < 130e6


def test_a_few_retries_are_enough_where_the_step_reads_data():
    def step(model, x):
        x = wb.split(x)
        for layer in model:
            x = layer(x)
            assert layer.bias.sum().item() == 0
            assert x.isfinite().all()
        x.square().mean().backward()

    budgets, _ = budgets_tried(step, packed_model(25), torch.randn(16, 128), memory=100_000)
    assert 2 < len(budgets) <= 5


@pytest.mark.cpu
def test_a_step_without_end_is_refused():
    with pytest.raises(wb.BudgetError, match="not known yet") as caught, wb.budget(MIB):
        kept = []
        while True:
            kept.append(torch.rand(1 << 14) * 2)
    assert len(kept) < 1000
    assert caught.value.needed_bytes >= 4 * MIB


@pytest.mark.cpu
def test_the_refusal_breaks_the_floor_down_and_names_the_largest_tensor():
    model, x = nn.Linear(512, 1024), torch.randn(64, 512)
    with pytest.raises(wb.BudgetError) as caught, wb.budget(MIB):
        y, line = model(wb.split(x)), sys._getframe().f_lineno
        y.square().mean().backward()
    message = str(caught.value)
    assert re.search(r"(accumulators|gradients and results) +2\.[01] MiB", message)
    assert re.search(r"graph +[\d.]+ KiB", message)
    assert f"2.0 MiB  [1024, 512] from aten::mm at {__file__}:{line}" in message
