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


@pytest.mark.cpu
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


@torch.library.custom_op("test_ties::jitter", mutates_args=())
def jitter(x: torch.Tensor) -> torch.Tensor:
    """Rounds by the number of rows, as real kernels may."""
    return x * (1 + 2.0**-51 * (len(x) % 7))


jitter.register_fake(torch.empty_like)
jitter.register_autograd(lambda ctx, grad: grad)
wb.register_rule(jitter, "x:. -> .")


def logged_slice(h):
    largest = h[1:].amax(0)
    assert largest.sum().item()
    return largest.sum()


def held_then_read(h):
    largest = h.max()
    assert (largest * h.detach().mean()).sum().item()
    return (h * (h == largest.item())).sum()


def of_two(combine):
    def loss(h):
        first, second = h * 1, h * -2
        largest = combine([first.detach().max(), second.detach().max()])
        assert (largest * h.detach().mean()).sum().item()
        return (h * (first == largest)).sum() + (h * (second == largest)).sum()

    return loss


def above_logged_minimum(h):
    least = h.detach().amin(0)
    assert least.tolist()
    return (h - least).pow(1.5).sum()


def above_logged_row(h):
    row = h[5].clone()
    assert row.sum().item()
    return (h * (h > row)).sum()


OUTLIVING = {
    "power": above_logged_minimum,
    "root": lambda h: (h * (h.detach() - h.min().item()).sqrt()).sum(),
    "masked": lambda h: (h * (h >= h[h > 0].max())).sum(),
    "unique": lambda h: (h * (h >= h[:, 0].detach().unique()[-1])).sum(),
    "row": lambda h: (h * (h > torch.tensor(h[5].tolist()))).sum(),
    "held row": above_logged_row,
    "sorted": lambda h: (h * (h >= sorted(h[:, 0].tolist())[-3])).sum(),
    "maximum": of_two(lambda pair: torch.maximum(*pair)),
    "stacked": of_two(lambda pair: torch.stack(pair).max()),
    "slice": logged_slice,
    "number": lambda h: (h * (h == h.max().item())).sum(),
    "difference": lambda h: (h * (h - h.min().item() == 0)).sum(),
    "list": lambda h: (h * (h >= torch.tensor(h.amax(0).tolist()))).sum(),
    "stack": lambda h: (h * (h == torch.stack([h.max(), h.min()]).tolist()[1])).sum(),
    "held": held_then_read,
}


@pytest.mark.parametrize("name", OUTLIVING)
def test_a_maximum_that_outlives_its_evaluation_is_found_again(name, float64):
    def step(model, x):
        loss = OUTLIVING[name](jitter(model(wb.split(x))))
        ballast = torch.arange(60_000)  # The exit has less room than the read had.
        loss.backward()
        return ballast

    model = nn.Sequential(nn.Linear(21, 501), nn.ReLU(), nn.Linear(501, 37))
    for index in range(4):
        assert_exact(
            step, model, torch.randn(900 + 17 * index, 21), memory=2_000_000 + 10**5 * index
        )


def test_a_maximum_that_cannot_be_found_again_is_refused(float64):
    def step(small, large, x, read):
        hidden = small(wb.split(x))
        large((hidden * (hidden == read(hidden.max()))).view(900, 4, -1).sum(2)).sum().backward()

    def arguments(width):
        large = nn.Sequential(nn.Linear(4, 2000), nn.Tanh(), nn.Linear(2000, 1))
        return nn.Linear(4, width), large, torch.randn(900, 4)

    assert_exact(step, *arguments(4), torch.Tensor.item, memory="2MiB")  # The values are kept.
    args = arguments(320)
    with pytest.raises(RuntimeError, match="Compare with the tensor itself"), wb.budget("2MiB"):
        step(*args, torch.Tensor.item)
    assert_exact(step, *args, torch.Tensor.item, memory="2MiB", micro_batch=20)
    assert_exact(step, *args, lambda largest: largest.item() and largest, memory="2MiB")
