"""Placeholders have the strides of PyTorch's results, so `reshape` aliases just where it would."""

import pytest
import torch
import torch.nn.functional as F

import wholebatch as wb
from support import assert_exact


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def backwards(x):
    order = range(x.dim())[::-1]
    return x.permute(*order).contiguous().permute(*order)


def convolve(x, spatial, layout=torch.Tensor.contiguous):
    x = {1: x.flatten(2), 2: x, 3: x.unflatten(3, (2, 3))}[spatial]
    weight = layout(x.new_ones(5, x.size(1), *[2] * spatial))
    return getattr(F, f"conv{spatial}d")(x, weight)


CALLS = {
    "index": lambda x: torch.ones(3, 2)[x.gt(0).long()],
    "xlogy": lambda x: torch.xlogy(x, x.contiguous().abs()),
    "copysign": lambda x: torch.copysign(x.contiguous(), x),
    "power of a number": lambda x: 2**x,
    "logsigmoid": F.logsigmoid,
    "reflect": lambda x: F.pad(x, (1, 1, 1, 1), "reflect"),
    "pixel_shuffle": lambda x: F.pixel_shuffle(x, 2),
    "batch_norm": lambda x: F.batch_norm(x, None, None, training=True),
    "batch_norm of sequences": lambda x: F.batch_norm(x.flatten(2), None, None, training=True),
    "bernoulli": lambda x: torch.bernoulli(x.sigmoid()),
    "conv1d": lambda x: convolve(x, 1),
    "conv1d with a permuted weight": lambda x: convolve(x, 1, channels_last),
    "conv2d": lambda x: convolve(x, 2),
    "conv3d": lambda x: convolve(x, 3),
    "fft2": torch.fft.fft2,
    "rfftn": lambda x: torch.fft.rfftn(x, dim=(3, 1)),
    "irfftn": lambda x: torch.fft.irfftn(x, dim=(1, 2, 3)),
    "svd": lambda x: torch.linalg.svd(x).Vh,
}


@pytest.mark.values
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last, backwards])
@pytest.mark.parametrize("name", CALLS)
def test_a_result_has_the_strides_of_the_real_kernel(name, layout, dtype):
    x = layout(torch.randn(7, 8, 5, 6, dtype=dtype))
    with wb.budget(micro_batch=3):
        strides = CALLS[name](wb.split(x)).stride()
    assert strides == CALLS[name](x).stride()


@pytest.mark.values
def test_one_row_of_permuted_pivots_is_read_rightly(float64):
    def step(factors, pivots, sides):
        return torch.linalg.lu_solve(factors, pivots, wb.split(sides, 1))

    factors, pivots = torch.linalg.lu_factor(torch.randn(2, 2, 5, 5))
    assert_exact(step, factors, channels_last(pivots), torch.randn(2, 2, 5, 3), micro_batch=1)


def test_a_write_to_a_reshaped_lookup_goes_to_a_copy(float64):
    def step(table, tokens):
        rows = table[wb.split(tokens).T]
        rows.reshape(-1, 3).mul_(2)
        return rows.sum()

    assert_exact(step, torch.randn(5, 3), torch.randint(5, (6, 4)), micro_batch=2)


def test_a_sum_with_overlapping_windows_has_the_plain_strides():
    def strides(x):
        return (torch.ones(1, 1, 2, 1) + wb.split(x).unfold(0, 2, 1)).stride()

    assert_exact(strides, torch.randn(9, 4, 2), micro_batch=2)


AMBIGUOUS = {
    "equal strides": lambda x: x.sin().unfold(1, 2, 1).unfold(1, 2, 1) - 1,
    "size of one": lambda x: x.sin()[:, :1].unfold(1, 1, 1).masked_fill(x[:, :1, None] > 0, 0),
    "either format": lambda x: F.batch_norm(x.T[None, :, None], None, None, training=True),
}


@pytest.mark.cpu
@pytest.mark.parametrize("name", AMBIGUOUS)
def test_ambiguous_strides_are_read_as_the_kernel_reads_them(name):
    x = torch.randn(6, 4)
    assert_exact(lambda x: AMBIGUOUS[name](wb.split(x)).stride(), x, micro_batch=2)
