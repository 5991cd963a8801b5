"""A value that is computed in several sweeps still equals the maximum that was found in it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wholebatch as wb
from support import assert_exact, assert_same


def pooled_pairs(h):
    codes = h.unflatten(1, (-1, 37)).amax(2)
    return (codes - codes.mean(0)).sin().sum()


def read_first(h):
    largest = h.amax(0)
    assert largest.sum().item() > 0
    return largest.square().sum()


def read_twice(h):
    size = torch.linalg.vector_norm(h, torch.inf, dim=0)
    assert size.tolist() and h.sum().item()
    return size.sum()


LOSSES = {
    "amax": lambda h: h.amax(0).sum(),
    "norm": lambda h: torch.linalg.vector_norm(h, torch.inf, dim=0).sum(),
    "range": lambda h: ((h - h.amin(0)) / (h.amax(0) - h.amin(0))).square().mean(),
    "clamp": lambda h: F.relu(h.clamp(max=h.detach().amax(0))).sum(),
    "pooled": pooled_pairs,
    "read first": read_first,
    "read twice": read_twice,
}


@pytest.mark.filterwarnings("ignore:wholebatch. under a budget")
@pytest.mark.parametrize("name", LOSSES)
def test_the_gradient_finds_the_maximum_under_any_budget(name, float64):
    model = nn.Sequential(nn.Linear(21, 101), nn.ReLU(), nn.Linear(101, 185), nn.Tanh())
    for index in range(12):
        x = torch.randn(900 + 17 * index, 21)
        expected = torch.autograd.grad(LOSSES[name](model(x)), list(model.parameters()))
        model.zero_grad()
        with wb.budget(500_000 + 40_000 * index):
            LOSSES[name](model(wb.split(x))).backward()
        assert_same(dict(enumerate(p.grad for p in model.parameters())), dict(enumerate(expected)))


def test_a_maximum_that_numpy_has_seen_is_found_again(float64):
    def step(model, x, handed_out):
        largest = model(wb.split(x)).amax(0)
        handed_out(largest.detach()).numpy()
        largest.sum().backward()

    model = nn.Sequential(nn.Linear(21, 101), nn.ReLU(), nn.Linear(101, 185), nn.Tanh())
    x = torch.randn(900, 21)
    assert_exact(step, model, x, torch.clone, memory=600_000)
    assert_exact(step, model, x, torch.detach, micro_batch=7)
    assert_exact(step, model, x, torch.detach)
    assert_exact(step, model, x, torch.detach, memory=600_000)


def test_indices_alone_leave_each_sweep_its_own_micro_batch():
    model = nn.Sequential(nn.Linear(8, 512), nn.BatchNorm1d(512), nn.ReLU(), nn.Linear(512, 4))
    x, y = torch.randn(2000, 8), torch.randint(4, (2000,))
    with wb.budget("1MiB") as run:
        logits = model(wb.split(x))
        correct = (logits.max(1).indices == y).sum()
        F.cross_entropy(logits, y).backward()
    assert 0 < correct < len(y)
    assert len({sweep.micro_batch for sweep in run.report.sweeps}) > 1
