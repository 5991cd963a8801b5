"""Random calls on images, volumes and sequences that are long enough to be cut with halos."""

import random
from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from rule_samples import real

from wholebatch._check import Axis, Case

#: The modes of interpolation, with their dimensions and whether they antialias.
FILTERS = [
    *((mode, dims, False) for mode in ("nearest", "nearest-exact") for dims in (1, 2, 3)),
    ("linear", 1, False),
    ("trilinear", 3, False),
    *((mode, 2, antialias) for mode in ("bilinear", "bicubic") for antialias in (False, True)),
    *([("lanczos", 2, True)] if hasattr(torch.ops.aten, "_upsample_lanczos2d_aa") else []),
]


class ThinAxis(Axis):
    """A sweep counts the rows of its shortest value, so a stride leaves it few."""

    micro_batch = 7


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
    weight, bias = real(4, 4 // groups, *pick(rng, dims, 1, 4)), real(4)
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


def interpolation(rng, dims, mode, antialias):
    factors = [1, 2, 2, 3, 4, 1 / 2, 1 / 3] if dims < 3 else [1, 2, 1 / 2]
    factor = rng.choice(factors[1:] if "nearest" in mode else factors)  # That would be a copy.
    aligns = "linear" in mode and factor >= 1 and not antialias and rng.random() < 0.5
    options = {"mode": mode, "align_corners": aligns or None, "antialias": antialias}
    by_size = rng.random() < 0.5

    def function(x):
        sizes = [round(length * factor) for length in x.shape[2:]]
        return F.interpolate(
            x, **{"size": sizes} if by_size else {"scale_factor": factor}, **options
        )

    return function, [], max(1, round(1 / factor))


def shuffle(rng, dims, function):
    return lambda x: function(x, 2), [], 2


def shift(rng, dims):
    rows = slice(rng.randint(1, 3), rng.choice([None, -2]))
    return lambda x: x.exp()[..., *[rows] * dims].tanh(), [], 1


def global_pool(rng, dims, name):
    if name.startswith("adaptive"):
        return partial(functional(name, dims), output_size=1), [], 1
    return lambda x: functional(name, dims)(x, x.shape[2:]), [], 1


def families() -> Iterator[tuple[str, int, partial]]:
    for dims in (1, 2, 3):
        yield "conv", dims, partial(convolution)
        yield "conv_transpose", dims, partial(convolution, transposed=True)
        yield "shifted slice", dims, partial(shift)
        for name in ("max", "avg"):
            yield f"{name}_pool", dims, partial(pool, name=f"{name}_pool")
            yield f"adaptive_{name}_pool", dims, partial(adaptive_pool, name=name)
        for name in ("max_pool", "avg_pool", "adaptive_max_pool"):
            yield f"global {name}", dims, partial(global_pool, name=name)
        for mode in ("constant", "reflect", "replicate"):
            yield f"pad {mode}", dims, partial(pad, mode=mode)
    for mode, dims, antialias in FILTERS:
        yield f"interpolate {mode}", dims, partial(interpolation, mode=mode, antialias=antialias)
    for function in (F.pixel_shuffle, F.pixel_unshuffle):
        yield function.__name__, 2, partial(shuffle, function=function)


def cases(seed: int, count: int) -> Iterator[tuple[str, Case, Axis]]:
    """`count` calls of each family, each with the long dimension of its first tensor."""
    for name, dims, family in families():
        for index in range(count):
            rng = random.Random(f"{name} {dims} {family.keywords.get('antialias')} {seed} {index}")
            function, others, multiple = family(rng, dims)
            dim = rng.randrange(dims)
            lengths = pick(rng, dims, 7, 9)
            lengths[dim] = rng.randint(60, 75)
            x = real(rng.randint(1, 2), 4, *(n // multiple * multiple for n in lengths))
            if dims > 1 and rng.random() < 0.3:
                x = x.detach().movedim(1, -1).contiguous().movedim(-1, 1).requires_grad_()
            axis = ThinAxis(0, 2 + dim, x.size(2 + dim))
            yield f"{name} {dims}d", Case(function, (x, *others), {}), axis
