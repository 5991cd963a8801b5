import copy

import pytest
import torch
from torch import nn

import wholebatch as wb
from support import assert_exact

SHAPES = {
    "1d": (nn.BatchNorm1d, (11, 3)),
    "1d-sequence": (nn.BatchNorm1d, (11, 3, 6)),
    "2d": (nn.BatchNorm2d, (11, 3, 4, 5)),
    "2d-single-pixel": (nn.BatchNorm2d, (11, 3, 1, 1)),
    "3d": (nn.BatchNorm3d, (11, 3, 2, 3, 2)),
}
OPTIONS = {
    "default": {},
    "cumulative": {"momentum": None},
    "untracked": {"track_running_stats": False},
    "no-affine": {"affine": False},
}


def step(norm, x, weights, second_order):
    x = wb.split(x.clone().requires_grad_())
    loss = (norm(x.sin()).tanh() * weights).square().mean()
    if second_order:
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        loss = loss + slope.square().sum()
    loss.backward()
    return loss.detach(), x.grad


def assert_steps_agree(norm, x, second_order=False):
    norm, weights = norm.to(x.device, torch.float64), torch.randn_like(x)
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    ours = copy.deepcopy(norm)
    for _ in range(2):
        expected = step(norm, x, weights, second_order)
        with wb.budget(micro_batch=5, strict=True) as run:
            actual = step(ours, x, weights, second_order)
        assert max(sweep.micro_batch for sweep in run.report.sweeps) == 5
        torch.testing.assert_close(
            (actual, ours.state_dict(), [p.grad for p in ours.parameters()]),
            (expected, norm.state_dict(), [p.grad for p in norm.parameters()]),
            rtol=1e-10,
            atol=1e-12,
        )


@pytest.mark.parametrize("second_order", [False, True])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("shape", SHAPES)
def test_statistics_are_those_of_the_full_batch(shape, options, training, second_order, device):
    kind, sizes = SHAPES[shape]
    x = torch.randn(sizes, dtype=torch.float64, device=device)
    assert_steps_agree(kind(3, **OPTIONS[options]).train(training), x, second_order)


def test_channels_last_is_exact(device):
    x = torch.randn(11, 3, 4, 5, dtype=torch.float64, device=device)
    assert_steps_agree(nn.BatchNorm2d(3), x.contiguous(memory_format=torch.channels_last), True)


@pytest.mark.parametrize("second_order", [False, True])
@pytest.mark.parametrize("tracked", [False, True])
def test_instance_norm_stays_per_sample(tracked, second_order, device):
    x = torch.randn(11, 3, 4, 5, dtype=torch.float64, device=device)
    assert_steps_agree(
        nn.InstanceNorm2d(3, affine=True, track_running_stats=tracked), x, second_order
    )


@pytest.mark.parametrize("shape", [(4096, 4), (256, 4, 8, 8)])
def test_float32_is_accurate_when_the_mean_dwarfs_the_spread(shape, device):
    x = (torch.randn(shape, device=device) + 1e4).requires_grad_()
    weights = torch.randn_like(x)
    norm = (nn.BatchNorm1d if len(shape) == 2 else nn.BatchNorm2d)(4, momentum=1.0, device=device)
    exact, wide = copy.deepcopy(norm).double(), x.detach().double().requires_grad_()
    expected = exact(wide)
    expected.backward(weights.double())
    with wb.budget(micro_batch=7):
        actual = wb.keep(norm(wb.split(x)))
        actual.backward(weights)
    # Float32 holds a mean of 10^4 to within 5e-4 of the spread, and nothing else may add to that.
    assert (actual - expected).abs().max() < 6e-4
    assert (x.grad - wide.grad).abs().max() < 1e-4
    torch.testing.assert_close(norm.running_var.double(), exact.running_var, rtol=1e-6, atol=0)


def test_a_single_value_for_each_channel_is_refused_as_in_pytorch():
    norm = nn.BatchNorm1d(3)
    with pytest.raises(ValueError, match="more than 1 value"), wb.budget():
        norm(wb.split(torch.randn(1, 3)))
    assert norm.num_batches_tracked == 0


@pytest.mark.parametrize("shape", [(7, 2), (7, 5), (7, 2, 40)])
@pytest.mark.parametrize("row", [0, 6])
def test_an_infinite_sample_gives_an_infinite_running_mean(shape, row, float64):
    x = torch.randn(shape)
    x[row, 0] = torch.inf
    norm = torch.nn.BatchNorm1d(shape[1])
    assert_exact(lambda norm, x: norm(wb.split(x)), norm, x, micro_batch=3)
