"""Networks that are cut in space. tools/check_rules.py checks each operator's halos."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wholebatch as wb
from support import assert_exact, random_plans
from wholebatch._check import Axis, Case

pytestmark = [
    pytest.mark.usefixtures("float64"),
    pytest.mark.filterwarnings("ignore:wholebatch. under a budget"),
]

NORMS = {
    "batch": lambda dims: getattr(nn, f"BatchNorm{dims}d"),
    "instance": lambda dims: partial(
        getattr(nn, f"InstanceNorm{dims}d"), affine=True, track_running_stats=True
    ),
    "group": lambda dims: partial(nn.GroupNorm, 2),
}
SHAPES = {1: (32768,), 2: (512, 64), 3: (256, 16, 8)}


class UNet(nn.Module):
    def __init__(self, dims, norm):
        super().__init__()
        conv = partial(getattr(nn, f"Conv{dims}d"), kernel_size=3, padding=1, bias=False)

        def stage(inputs, outputs, **options):
            return nn.Sequential(conv(inputs, outputs, **options), norm(outputs), nn.SiLU())

        self.first, self.middle = stage(1, 8, padding_mode="reflect"), stage(8, 8)
        self.pool = getattr(nn, f"MaxPool{dims}d")(2)
        self.up = getattr(nn, f"ConvTranspose{dims}d")(8, 4, 2, stride=2)
        self.last = nn.Sequential(stage(20, 8), conv(8, 3))

    def forward(self, x):
        skip = self.first(x)
        low = self.middle(self.pool(skip))
        return self.last(torch.cat([skip, self.up(low), F.interpolate(low, scale_factor=2)], 1))


def segment(model, x, labels):
    x, labels = wb.split((x, labels))
    loss = F.cross_entropy(model(x), labels)
    loss.backward()
    return loss


def problem(dims, norm, shape, device):
    model = UNet(dims, NORMS[norm](dims)).to(device)
    return model, torch.randn(1, 1, *shape, device=device), torch.randint(3, (1, *shape)).to(device)


@pytest.mark.parametrize("dims", SHAPES)
@pytest.mark.parametrize("norm", NORMS)
def test_a_u_net_in_training_mode_fits_in_a_quarter(norm, dims, device):
    args = problem(dims, norm, SHAPES[dims], device)
    plain = wb.plan(segment, *args, in_dims=None, memory="4GiB")
    memory = plain.unsplit_bytes // 4 + plain.graph_bytes
    report = assert_exact(segment, *args, memory=memory)
    assert report.peak_bytes <= memory
    assert {sweep.rows for sweep in report.sweeps} == {SHAPES[dims][0], SHAPES[dims][0] // 2}


@pytest.mark.parametrize("seed", range(12))
def test_a_u_net_under_any_plan(seed, device):
    dims, norm = 1 + seed % 3, list(NORMS)[seed // 3 % 3]
    with random_plans(seed):
        assert_exact(segment, *problem(dims, norm, (40, 12, 6)[:dims], device), memory="1GiB")


SLICES = {
    "all but the last": lambda x: x[:, :-1],
    "all but the first": lambda x: x[:, 1:],
    "centre": lambda x: x[:, 4:-4, 2:-2],
    "transposed": lambda x: x.mT[:, :, 3:],
    "of one row": lambda x: x[1:, 2:-1].sin()[0, 1:],
    "of a product": lambda x: (x @ x.new_ones(12, 5))[:, :-1],
    "difference": lambda x: x[:, 1:] - x[:, :-1],
    "written": lambda x: x.cos().slice_scatter(x[:, :-2] * 2, 1, 2),
}


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("name", SLICES)
def test_a_shifted_slice_passes_the_axis_on(name, rows, device):
    x = torch.randn(rows + (name == "of one row"), 48, 12, device=device, requires_grad=True)
    case = Case(lambda x: SLICES[name](x.exp()).tanh(), (x,), {})
    for order in case.orders():
        outcome = case.check(order, Axis(0, 1, 48), halos=True)
        takes_half = name == "of one row" and rows == 1  # That is no shift.
        assert order == 2 or takes_half or not outcome.whole_ops


# Only float32 and examples of some size reach oneDNN. See Note [Thin pieces].
THIN = {
    "strided bias": lambda x, w, b: F.conv2d(x, w, b[:, 0]),
    "bias added once": lambda x, w, b: F.conv2d(x, w, b[:, 0].clone()),
    "padded by a stride": lambda x, w, b: F.conv_transpose2d(x, w, dilation=2, output_padding=1),
}


@pytest.mark.parametrize("name", THIN)
@pytest.mark.parametrize("trains", [False, True])
def test_a_thin_piece_is_convolved_as_the_whole_is(name, trains):
    def step(x, w, b):
        loss = THIN[name](wb.split(x).tanh(), w, b).tanh().square().mean()
        if trains:
            loss.backward()
        return loss

    x, w, b = (torch.randn(size).float() / 3 for size in [(1, 8, 128, 32), (8, 8, 3, 3), (8, 2)])
    for seed in range(12):
        with random_plans(seed):
            assert_exact(step, x, w.requires_grad_(trains), b.requires_grad_(trains))
