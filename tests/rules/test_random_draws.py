"""Counter-based draws: the same under every budget, with PyTorch's distributions."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wholebatch as wb
from support import assert_exact, assert_same, run_step

pytestmark = pytest.mark.usefixtures("float64")

ROWS, WIDTH = 64, 4096
#: Bounds are this many standard errors wide, and the seed is fixed.
SIGMAS = 5


def draw(function, device, seed=0, **options):
    ones = torch.ones(ROWS, WIDTH, device=device)
    if seed is not None:
        torch.manual_seed(seed)
    with wb.budget(**options):
        return wb.keep(function(wb.split(ones)))


def mask(x):
    return F.dropout(x, 0.3) != 0


def correlations(rows):
    """Of each pair of rows, in standard errors."""
    matrix = torch.corrcoef(rows.double()).fill_diagonal_(0)
    return matrix.abs() * math.sqrt(rows.size(1))


LAYOUTS = {
    "batch first": mask,
    "batch last": lambda x: mask(x.t().contiguous()),
    "transposed": lambda x: mask(x.t()),
    "merged with time": lambda x: mask(x.view(-1, 64)),
    "time major": lambda x: mask(x.view(ROWS, 64, 64).transpose(0, 1).reshape(-1, 64)),
    "concatenated": lambda x: mask(torch.cat([x, x])),
    "by channel": lambda x: F.dropout2d(x.view(ROWS, 256, 4, 4), 0.3) != 0,
}


@pytest.mark.parametrize("function", LAYOUTS.values(), ids=LAYOUTS)
def test_masks_are_the_same_under_every_budget(function, device):
    whole = draw(function, device)
    assert 0.65 < whole.double().mean() < 0.75
    for options in ({"micro_batch": 1}, {"micro_batch": 7}, {"memory": "1.5MiB"}):
        assert torch.equal(draw(function, device, **options), whole)


def test_a_read_in_mid_step_does_not_change_the_masks(device):
    def two_masks(x, read):
        hidden = F.dropout(x, 0.3)
        if read:
            hidden.sum().item(), hidden.untyped_storage()
        return mask(hidden)

    quiet = draw(lambda x: two_masks(x, False), device, micro_batch=5)
    assert torch.equal(draw(lambda x: two_masks(x, True), device, micro_batch=9), quiet)


def test_backward_and_recomputation_see_the_mask_of_the_forward_pass(device):
    x = torch.ones(ROWS, 32, device=device, requires_grad=True)
    with wb.budget(micro_batch=5):
        out = wb.keep(F.dropout(wb.split(x), 0.3))
        (out.sum() * out.mean().detach()).backward()
    torch.testing.assert_close(x.grad, out.detach() * out.detach().mean())


def test_training_with_dropout_does_not_depend_on_the_budget(device):
    model = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.2, batch_first=True, device=device)
    x = torch.randn(9, 5, 8, device=device)

    def step(model):
        model(wb.split(x)).tanh().mean().backward()

    expected, report = run_step(step, model)
    assert report.counter_draws > 0
    assert_same(run_step(step, model, micro_batch=2)[0], expected)


@pytest.mark.parametrize("p", [0.0, 0.01, 0.5, 0.9, 1.0])
def test_dropout_keeps_the_right_share_and_scales_it(p, device):
    out = draw(lambda x: F.dropout(x, p), device, micro_batch=7)
    share = (out == 0).double().mean().item()
    assert abs(share - p) <= SIGMAS * math.sqrt(p * (1 - p) / out.numel())
    torch.testing.assert_close(out * (1 - p), (out != 0).double())


DISTRIBUTIONS = {
    "uniform": (lambda x: torch.empty_like(x).uniform_(-1, 3), lambda t: (t + 1) / 4),
    "rand_like": (torch.rand_like, lambda t: t),
    "normal": (lambda x: torch.normal(x, 2.0), lambda t: torch.special.ndtr((t - 1) / 2)),
    "randn_like": (lambda x: torch.randn_like(x.float()), torch.special.ndtr),
    "exponential": (lambda x: torch.empty_like(x).exponential_(2), lambda t: 1 - (-2 * t).exp()),
    "integer": (lambda x: torch.randint_like(x, 3, 10) + torch.rand_like(x), lambda t: (t - 3) / 7),
}


@pytest.mark.parametrize(("function", "cdf"), DISTRIBUTIONS.values(), ids=DISTRIBUTIONS)
def test_draws_pass_the_kolmogorov_smirnov_test(function, cdf, device):
    sample = draw(function, device, micro_batch=7)
    assert torch.equal(sample, draw(function, device, micro_batch=20))
    levels = cdf(sample.double().flatten().sort().values)
    distance = (levels - torch.linspace(0, 1, len(levels), device=device)).abs().max()
    assert distance * math.sqrt(len(levels)) < 2.2  # Passed by all but 1 sample in 8,000.


def test_rows_and_neighbours_are_not_correlated(device):
    masks = draw(mask, device, micro_batch=8)
    assert correlations(masks).max() < SIGMAS
    shifted = torch.stack([masks.flatten().roll(lag) for lag in range(8)])
    assert correlations(shifted).max() < SIGMAS


def test_layers_steps_and_seeds_are_not_correlated(device):
    def layers(x):
        return [mask(x).flatten() for _ in range(3)]

    masks = [m for seed in (0, None, None, 1) for m in draw(layers, device, seed, micro_batch=8)]
    assert correlations(torch.stack(masks)).max() < SIGMAS


def test_a_generator_of_ones_own_decides_the_draw(device):
    def noise(x):
        return torch.empty_like(x).normal_(generator=torch.Generator(device).manual_seed(7))

    assert torch.equal(draw(noise, device, seed=1), draw(noise, device, seed=2, micro_batch=3))


def test_random_torch_draws_the_numbers_of_plain_pytorch(device):
    def step(model, x):
        out = model(wb.split(x) + torch.randn_like(x))
        out.square().mean().backward()
        return out, torch.rand(3, device=device)

    model = nn.Sequential(nn.Linear(4, 32), nn.Dropout(), nn.Linear(32, 4), nn.Dropout()).to(device)
    x = torch.randn(9, 4, device=device)
    assert_exact(step, model, x, micro_batch=2, random="torch", strict=True)


def test_draws_that_owe_nothing_to_the_batch_are_those_of_plain_pytorch(device):
    def step(x):
        large = torch.zeros(300, 300, device=device).uniform_()
        return wb.split(x) * torch.randn(9, 4, device=device) + F.dropout(large).mean()

    assert assert_exact(step, torch.randn(9, 4, device=device), micro_batch=2).counter_draws == 0


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("window", [[], [40, 30, 1000]])
@pytest.mark.parametrize(
    "distribution",
    [(0, 0.3, 0), (1, -1, 2), (2, 1, 2), (3, 2, 0), (4, 3, 10)],
    ids=["bernoulli", "uniform", "normal", "exponential", "integer"],
)
def test_the_kernel_of_a_gpu_gives_the_numbers_of_the_cpu(distribution, window, dtype, device):
    def numbers(where, as_gpu):
        out = torch.empty(6, 500, dtype=dtype, device=where)
        return torch.ops.wholebatch.draw_(out, -(2**62) + 12345, *distribution, window, as_gpu)

    # Another device's erfinv and log may round differently.
    exactly = {"rtol": 0, "atol": 0} if device.type == "cpu" else {}
    torch.testing.assert_close(numbers(device, True).cpu(), numbers("cpu", False), **exactly)


@pytest.mark.parametrize("as_gpu", [False, True])
@pytest.mark.parametrize("distribution", [(0, 0.3, 0), (2, 1, 2)], ids=["bernoulli", "normal"])
@pytest.mark.parametrize("dims", list(itertools.permutations(range(3))), ids=str)
def test_a_piece_of_a_piece_has_the_numbers_of_the_full_tensor(dims, distribution, as_gpu):
    def numbers(shape, window):
        out = torch.empty(shape, dtype=torch.float64)
        return torch.ops.wholebatch.draw_(out, 12345, *distribution, window, as_gpu)

    piece, window = numbers((5, 7, 9), []), []
    for dim in dims:
        row = piece.stride(dim)
        window += [1 * row, 3 * row, piece.size(dim) * row]
        piece = piece.narrow(dim, 1, 3).contiguous()
        assert torch.equal(numbers(piece.shape, window), piece)
