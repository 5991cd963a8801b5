"""Pieces around float32 convolutions have their channels last, and no result shows it."""

import pytest
import torch
from torch import nn

import wholebatch as wb
from support import assert_exact

pytestmark = pytest.mark.cpu


class Residual(nn.Sequential):
    def forward(self, x):
        return (super().forward(x) + x).relu_()


LAYERS = {
    "batch norm": lambda: [nn.Conv2d(6, 6, 3, bias=False), nn.BatchNorm2d(6), nn.SiLU()],
    "frozen batch norm": lambda: [nn.BatchNorm2d(6).eval(), nn.ReLU(inplace=True)],
    "max pool": lambda: [nn.MaxPool2d(3, 2, 1)],
    "average pool": lambda: [nn.AvgPool2d(2)],
    "group norm": lambda: [nn.GroupNorm(2, 6)],
    "residual": lambda: [Residual(nn.Conv2d(6, 6, 3, padding=1), nn.Tanh())],
    "depthwise": lambda: [nn.Conv2d(6, 6, 3, groups=6)],
    "transposed": lambda: [nn.ConvTranspose2d(6, 6, 2, 2)],
    "pointwise": lambda: [nn.Conv2d(6, 20, 1), nn.GELU(), nn.Conv2d(20, 6, 1, bias=False)],
    "strided pointwise": lambda: [nn.Conv2d(6, 6, 1, 2)],
    "one channel": lambda: [nn.Conv2d(6, 1, 1), nn.Tanh(), nn.Conv2d(1, 6, 1)],
}


def network(name):
    return nn.Sequential(nn.Conv2d(3, 6, 3), *LAYERS[name](), nn.Conv2d(6, 4, 3))


def step(model, x):
    y = model(wb.split(x))
    y.square().mean().backward()
    return y


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_convolutions_and_their_neighbours_are_exact(name, layout):
    x = torch.randn(7, 3, 12, 11).contiguous(memory_format=layout).requires_grad_()
    assert_exact(step, network(name).to(memory_format=layout), x, micro_batch=3)


def test_values_that_are_kept_or_spilled_between_sweeps_are_exact(tmp_path):
    model, x = network("batch norm"), torch.randn(64, 3, 48, 48)
    assert assert_exact(step, model, x, memory="8MiB", spill=tmp_path).spilled_bytes > 0
    assert assert_exact(step, model, x, memory="64MiB", micro_batch=5).recompute_ratio < 1.1


def test_what_the_user_gets_has_the_strides_of_the_plain_step():
    model, x = network("residual"), torch.randn(7, 3, 12, 11, requires_grad=True)
    with wb.budget(micro_batch=3):
        y = wb.keep(step(model, x))
    assert all(t.is_contiguous() for t in (y, x.grad, *(p.grad for p in model.parameters())))
