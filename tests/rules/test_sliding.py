"""The factors that cut an image, a volume or a sequence in space, with halos."""

import contextlib
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from wholebatch import _C
from wholebatch._check import Axis, Case

pytestmark = pytest.mark.usefixtures("float64")


@contextlib.contextmanager
def sliding_batch():
    """Lets `split` name a dimension of space."""
    _C.set_trial(batch_slides=True)
    try:
        yield
    finally:
        _C.set_trial()


def functional(name, dims):
    return getattr(F, f"{name}{dims}d")


def pick(rng, dims, low, high):
    return [rng.randint(low, high) for _ in range(dims)]


# Each of these gives a function of a tensor with four channels, its further tensors, and a number
# that the lengths must be multiples of.


def convolution(rng, dims, transposed=False):
    groups = rng.choice([1, 1, 2, 4])
    options = {
        "stride": pick(rng, dims, 1, 3),
        "padding": pick(rng, dims, 0, 3),
        "dilation": pick(rng, dims, 1, 2),
        "groups": groups,
    }
    if transposed:
        options["output_padding"] = [rng.randrange(stride) for stride in options["stride"]]
    weight, bias = torch.randn(4, 4 // groups, *pick(rng, dims, 1, 4)), torch.randn(4)
    function = functional("conv_transpose" if transposed else "conv", dims)
    return partial(function, **options), [weight, bias][: rng.randint(1, 2)], 1


def pool(rng, dims, name):
    size = pick(rng, dims, 1, 4)
    options = {
        "kernel_size": size,
        "stride": pick(rng, dims, 1, 3),
        "padding": [rng.randint(0, taps // 2) for taps in size],
        "ceil_mode": rng.random() < 0.5,
    }
    if name == "max_pool":
        options |= {"dilation": pick(rng, dims, 1, 2), "return_indices": True}
    else:
        options["count_include_pad"] = rng.random() < 0.5
    return partial(functional(name, dims), **options), [], 1


def adaptive_pool(rng, dims, name):
    parts, whole = rng.choice([(1, 1), (1, 2), (1, 3), (2, 3), (3, 2)])
    options = {"return_indices": True} if name == "max" else {}

    def function(x):
        sizes = [length // whole * parts for length in x.shape[2:]]
        return functional(f"adaptive_{name}_pool", dims)(x, sizes, **options)

    return function, [], whole


def pad(rng, dims, mode):
    value = {"value": 1.5} if mode == "constant" else {}
    return partial(F.pad, pad=pick(rng, 2 * dims, -1, 3), mode=mode, **value), [], 1


def interpolation(rng, dims, modes):
    mode = rng.choice(modes[dims - 1])
    factor = rng.choice([1, 2, 2, 3, 4, 1 / 2, 1 / 3] if dims < 3 else [1, 2, 1 / 2])
    antialias = mode.startswith("bi") and rng.random() < 0.3
    aligns = "linear" in mode and factor >= 1 and not antialias and rng.random() < 0.5
    by_size = rng.random() < 0.5

    def function(x):
        sizes = [round(length * factor) for length in x.shape[2:]]
        target = {"size": sizes} if by_size else {"scale_factor": factor}
        return F.interpolate(x, mode=mode, align_corners=aligns or None, antialias=antialias, **target)

    return function, [], max(1, round(1 / factor))


FAMILIES = {
    "convolution": convolution,
    "transposed convolution": partial(convolution, transposed=True),
    "max pool": partial(pool, name="max_pool"),
    "average pool": partial(pool, name="avg_pool"),
    "adaptive max pool": partial(adaptive_pool, name="max"),
    "adaptive average pool": partial(adaptive_pool, name="avg"),
    "constant pad": partial(pad, mode="constant"),
    "reflection pad": partial(pad, mode="reflect"),
    "replication pad": partial(pad, mode="replicate"),
    "nearest": partial(interpolation, modes=[["nearest", "nearest-exact"]] * 3),
    "smooth": partial(interpolation, modes=[["linear"], ["bilinear", "bicubic"], ["trilinear"]]),
}
KERNELS = ("conv", "pool", "pad", "upsample")


def kernels_in(names):
    return {name for name in names if any(word in name for word in KERNELS)}


class ThinAxis(Axis):
    """A sweep counts the rows of its shortest value, so a stride leaves it few."""

    micro_batch = 7


def check(case, dim, order):
    """Returns the operators that ran in pieces."""
    with sliding_batch():
        outcome = case.check(order, ThinAxis(0, dim, case.args[0].size(dim)))
    return {name.split(".")[0] for name, use in outcome.uses if use == "rule"}


@pytest.mark.parametrize("dims", [1, 2, 3])
@pytest.mark.parametrize("family", FAMILIES)
def test_pieces_of_space_give_the_whole_result(family, dims, device, pytestconfig):
    first = pytestconfig.getoption("--first-program")
    for seed in range(first, first + max(1, pytestconfig.getoption("--programs") // 25)):
        rng = random.Random(f"{family} {dims} {seed}")
        function, others, multiple = FAMILIES[family](rng, dims)
        dim = rng.randrange(dims)
        lengths = pick(rng, dims, 7, 9)
        lengths[dim] = rng.randint(60, 75)
        x = torch.randn(rng.randint(1, 2), 4, *(n // multiple * multiple for n in lengths))
        if dims > 1 and rng.random() < 0.3:
            x = x.movedim(1, -1).contiguous().movedim(-1, 1)
        tensors = [tensor.to(device).requires_grad_() for tensor in (x, *others)]
        case = Case(function, tuple(tensors), {})
        for order in case.orders():
            cut = kernels_in(check(case, 2 + dim, order))
            # Constant padding is its own backward.
            assert len(cut) == (1 if family == "constant pad" else 2), (seed, function, cut)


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
        check(case, 1, order)
