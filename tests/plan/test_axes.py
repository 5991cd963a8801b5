"""Steps whose single row is too large: other axes, nested sweeps, and whole values made again."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import wholebatch as wb
from support import assert_exact, run_step

pytestmark = [
    pytest.mark.usefixtures("float64"),
    pytest.mark.filterwarnings("ignore:wholebatch. under a budget"),
]


class Block(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.mlp = nn.Sequential(nn.Linear(width, 64), nn.GELU(), nn.Linear(64, width))

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        x = x + ((q @ k.mT / 3).softmax(-1) @ v).transpose(1, 2).flatten(2)
        return x + self.mlp(x)


def transformer(depth=2):
    return nn.Sequential(*(Block() for _ in range(depth)))


def mlp(width=256):
    return nn.Sequential(nn.Linear(8, width), nn.Tanh(), nn.Linear(width, 8))


def train(model, x):
    loss = model(wb.split(x)).square().mean()
    loss.backward()
    return loss


def plain_peak(step, *args):
    return run_step(step, *args)[1].unsplit_bytes


def floor(step, *args, **options):
    with pytest.raises(wb.BudgetError) as refusal:
        wb.plan(step, *args, in_dims=None, memory=300_000, **options)
    return refusal.value.needed_bytes


def test_one_row_is_cut_along_its_tokens():
    args = transformer(), torch.randn(1, 512, 16)
    memory = plain_peak(train, *args) // 10
    report = assert_exact(train, *args, memory=memory, strict=True)
    assert report.peak_bytes <= memory
    assert {(sweep.rows, sweep.axis[:11]) for sweep in report.sweeps} == {(512, "dimension 1")}
    assert "along dimension 1 of [1, 512, " in str(report)


def test_a_capped_batch_has_the_tokens_nested_inside_it():
    args = transformer(), torch.randn(3, 400, 16)
    memory = plain_peak(train, *args) // 20
    report = assert_exact(train, *args, memory=memory, micro_batch=2, strict=True)
    assert report.peak_bytes <= memory
    assert {(s.axis, s.micro_batch) for s in report.sweeps if s.depth == 0} == {("batch", 1)}
    assert {s.rows for s in report.sweeps if s.depth == 1} == {400}


def test_nested_sweeps_keep_batch_statistics_exact(tmp_path):
    def step(model, x):
        hidden = model[0](wb.split(x))
        model[1]((hidden - hidden.mean((0, 1))) / hidden.std((0, 1))).sin().mean().backward()

    args = nn.Sequential(mlp(), mlp()), torch.randn(3, 2000, 8)
    for spill in (None, tmp_path):
        report = assert_exact(step, *args, memory="2MiB", micro_batch=2, spill=spill)
        assert any(sweep.depth == 1 for sweep in report.sweeps)


def test_a_step_that_splits_nothing_is_planned_and_gets_no_warning(recwarn):
    def step(model, x):
        loss = model(x).square().mean()
        loss.backward()
        return loss.item()

    report = assert_exact(step, mlp(), torch.randn(8000, 8), memory="2MiB")
    assert report.peak_bytes <= 2 << 20
    assert report.recompute_ratio < 1.1
    assert not recwarn


@pytest.mark.cpu
def test_a_step_with_no_axis_to_cut_is_checkpointed(tmp_path):
    def step(weights, x):
        hidden = wb.split(x)
        for weight in weights:
            hidden = (hidden * weight).cumsum(1).sin().cumsum(2).sin()
        hidden.sum().backward()

    weights = [torch.rand(()).mul(0.01).requires_grad_() for _ in range(24)]
    args = weights, torch.randn(1, 128, 128)
    memory = plain_peak(step, *args) // 3
    report = assert_exact(step, *args, memory=memory)
    assert report.peak_bytes <= memory
    assert 1 < report.recompute_ratio < 2
    assert floor(step, *args, spill=tmp_path) < floor(step, *args) < memory
    assert_exact(step, *args, memory=floor(step, *args, spill=tmp_path), spill=tmp_path)


def test_the_budget_that_a_refusal_names_is_enough():
    args = transformer(), torch.randn(2, 256, 16)
    needed = floor(train, *args)
    assert needed < plain_peak(train, *args) // 8
    assert assert_exact(train, *args, memory=needed).peak_bytes <= needed


@pytest.mark.parametrize("rows", [1, 2])
def test_the_users_own_checkpointing_does_not_raise_the_floor(rows):
    def checkpointed(model, x):
        hidden = wb.split(x)
        for block in model:
            hidden = checkpoint(block, hidden, use_reentrant=False)
        hidden.square().mean().backward()

    args = transformer(depth=6), torch.randn(rows, 2048, 16)
    plans = []
    for step in (train, checkpointed):
        plans.append(wb.plan(step, *args, in_dims=None, memory=floor(step, *args)))
    # Checkpointing records more operators, and that alone may cost memory.
    plain, theirs = (plan.predicted_bytes - plan.graph_bytes for plan in plans)
    assert theirs <= 1.02 * plain


@pytest.mark.parametrize("dims", [(0, 1), (1,), (2,)])
def test_a_maximum_is_found_again_along_any_axis(dims):
    def step(model, x):
        hidden = model(wb.split(x))
        (hidden - hidden.mean(1, keepdim=True)).amax(dims).square().sum().backward()

    for rows, options in ((1, {}), (3, {"micro_batch": 2})):
        assert_exact(step, mlp(301), torch.randn(rows, 1901, 8), memory="2MiB", **options)


def test_a_loss_over_labels_is_cut_with_its_logits():
    def step(head, x, labels):
        x, labels = wb.split((x, labels))
        F.cross_entropy(head(x).flatten(0, 1), labels.flatten()).backward()

    args = nn.Linear(8, 2000), torch.randn(2, 1000, 8), torch.randint(2000, (2, 1000))
    assert assert_exact(step, *args, memory="3MiB").recompute_ratio < 1.1


@pytest.mark.parametrize("split", [wb.split, lambda x: x])
def test_a_read_before_backward_holds_no_activations_of_a_single_row(split):
    def step(model, x):
        loss = model(split(x)).square().mean()
        assert loss.item()
        loss.backward()

    layers = [layer for _ in range(12) for layer in (nn.Linear(128, 128), nn.Tanh())]
    report = assert_exact(step, nn.Sequential(*layers), torch.randn(1, 300, 128), memory="5MiB")
    assert report.breakdown.earlier_bytes < (5 << 20) // 8
