"""Invalid data is refused where plain PyTorch refuses it, even if only a gradient is wanted."""

import math

import pytest
import torch
import torch.nn.functional as F

import wholebatch as wb

# On a GPU a failed check is a device-side assertion, after which the process cannot use it.
pytestmark = pytest.mark.cpu

ROWS, WIDTH = 7, 4


TABLE = torch.ones(WIDTH, 3, requires_grad=True)


def ones(*shape):
    return torch.ones(ROWS, *shape)


#: Each takes activations, and indices of which one may be out of range.
INDEXED = {
    "embedding": lambda h, i: F.embedding(i, TABLE),
    "embedding by frequency": lambda h, i: F.embedding(i, TABLE, scale_grad_by_freq=True),
    "sparse embedding": lambda h, i: F.embedding(i, TABLE, sparse=True),
    "cross_entropy": lambda h, i: F.cross_entropy(h, i),
    "nll_loss": lambda h, i: F.nll_loss(h, i, reduction="none"),
    "weighted nll_loss": lambda h, i: F.nll_loss(h, i, torch.ones(WIDTH)),
    "nll_loss2d": lambda h, i: F.nll_loss(h[..., None, None], i[:, None, None], reduction="none"),
    "multi_margin_loss": lambda h, i: F.multi_margin_loss(h, i),
    "gather": lambda h, i: h.gather(1, i[:, None]),
    "index": lambda h, i: TABLE[i],
    "index_select": lambda h, i: TABLE.index_select(0, i),
    "take": lambda h, i: TABLE[:, 0].take(i),
    "scatter": lambda h, i: h.scatter(1, i[:, None], 1.0),
    "scatter_add": lambda h, i: h.scatter_add(1, i[:, None], ones(1)),
    "scatter_reduce": lambda h, i: h.scatter_reduce(1, i[:, None], ones(1), "sum"),
    "index_add": lambda h, i: TABLE.index_add(0, i, ones(3)),
    "index_put": lambda h, i: TABLE.index_put((i,), ones(3), accumulate=True),
    "put": lambda h, i: TABLE[:, 0].put(i, ones(), accumulate=True),
    "masked_scatter": lambda h, i: h.masked_scatter(i[:, None] > 0, torch.ones(2)),
}

#: Each takes probabilities, of which one may be invalid.
PROBABLE = {
    "input of binary_cross_entropy": lambda p: F.binary_cross_entropy(p, ones(WIDTH)),
    "target of binary_cross_entropy": lambda p: F.binary_cross_entropy(ones(WIDTH) / 2, p),
    "bernoulli": lambda p: torch.bernoulli(p.detach()) * p * p,
    "bernoulli_": lambda p: torch.empty_like(p).bernoulli_(p.detach()) * p * p,
    "normal": lambda p: torch.normal(0.0, p.detach()) * p * p,
    "multinomial": lambda p: p.gather(1, p.detach().multinomial(1)),
}


def differentiate(function, *batch, **options):
    """Wants no value but the gradient."""
    TABLE.grad = None
    with wb.budget(micro_batch=3, **options):
        function(*wb.split(batch)).sum().backward()


@pytest.mark.parametrize("name", INDEXED)
def test_an_index_out_of_range_is_refused(name):
    hidden = torch.randn(ROWS, WIDTH, requires_grad=True)
    indices = torch.zeros(ROWS, dtype=torch.long)
    differentiate(INDEXED[name], hidden, indices)
    indices[5] = WIDTH
    for enabled in (False, True):
        with pytest.raises((IndexError, RuntimeError), match=r"out of|number of ones"):
            differentiate(INDEXED[name], hidden, indices, enabled=enabled)


@pytest.mark.parametrize("invalid", [-0.5, math.nan])
@pytest.mark.parametrize("name", PROBABLE)
def test_an_invalid_probability_is_refused(name, invalid):
    probabilities = torch.rand(ROWS, WIDTH, requires_grad=True)
    differentiate(PROBABLE[name], probabilities)
    probabilities.detach()[5, 1] = invalid
    for enabled in (False, True):
        with pytest.raises(RuntimeError, match=r"between 0 and 1|p_in|expects all|probabilit"):
            differentiate(PROBABLE[name], probabilities, enabled=enabled)


@pytest.mark.parametrize("name", [name for name in PROBABLE if not name.startswith("target")])
def test_a_check_takes_no_sweep_of_its_own(name):
    weight = torch.randn(WIDTH, WIDTH, requires_grad=True)
    with wb.budget(micro_batch=3, strict=True) as run:
        loss = PROBABLE[name]((wb.split(torch.randn(ROWS, WIDTH)) @ weight).sigmoid()).sum()
        loss.backward()
        assert math.isfinite(loss.item())
    assert len(run.report.sweeps) == 1


@pytest.mark.parametrize(
    "call",
    [
        lambda x: torch.empty_like(x).half().uniform_(0, 1e9) * x,
        lambda x: torch.empty_like(x).bool().random_(0, 100) * x,
        lambda x: x.index_copy(1, torch.tensor([-1]), ones(1)),
    ],
    ids=["uniform_", "random_", "index_copy"],
)
def test_an_argument_out_of_bounds_is_refused(call):
    for enabled in (False, True):
        with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
            differentiate(call, torch.randn(ROWS, WIDTH, requires_grad=True), enabled=enabled)


def test_a_result_that_nothing_uses_is_not_computed():
    with wb.budget(micro_batch=3):
        invalid = wb.split(ones(WIDTH) + 1)
        F.binary_cross_entropy(invalid, ones(WIDTH))
        total = invalid.sum()
    assert total == 2 * ROWS * WIDTH


MISTYPED = {
    "linear": lambda x: F.linear(x.double(), TABLE.T),
    "bmm": lambda x: x.double()[:, None].bmm(TABLE.expand(ROWS, -1, -1)),
    "convolution": lambda x: F.conv1d(x.double()[:, None], TABLE[:, None]),
    "fill value": lambda x: (x @ TABLE).half().masked_fill(x[:, :3] > 0, -1e9),
}


@pytest.mark.parametrize("name", MISTYPED)
def test_an_operand_of_the_wrong_dtype_is_refused(name):
    for enabled in (False, True):
        with pytest.raises(RuntimeError, match="type"):
            differentiate(MISTYPED[name], ones(WIDTH), enabled=enabled)
