"""Many half-precision micro-batches are about as accurate as one half-precision batch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wholebatch as wb

MICRO_BATCHES = 256
ROWS = 2 * MICRO_BATCHES


def mlp():
    layers = nn.Linear(16, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 4)
    return nn.Sequential(*layers), torch.randn(ROWS, 16)


def convnet():
    layers = nn.Conv2d(2, 8, 3, bias=False), nn.BatchNorm2d(8), nn.Tanh(), nn.Conv2d(8, 8, 3)
    layers += nn.GroupNorm(2, 8), nn.Flatten(), nn.Linear(32, 4)
    return nn.Sequential(*layers), torch.randn(ROWS, 2, 6, 6) + 1


def transformer():
    encoder = nn.TransformerEncoderLayer(16, 2, 32, 0.0, "gelu", batch_first=True)
    layers = nn.Embedding(10, 16), encoder, nn.Flatten(), nn.Linear(64, 4)
    return nn.Sequential(*layers), torch.randint(10, (ROWS, 4))


def results(model, x, y, dtype, autocast=None, **options):
    """The loss, the gradients and the running statistics, by name."""
    model = copy.deepcopy(model).to(dtype)
    x = x.to(dtype) if x.is_floating_point() else x
    with wb.budget(**options) as run:
        with torch.autocast(x.device.type, autocast, enabled=autocast is not None):
            loss = F.cross_entropy(model(wb.split(x)), y)
        loss.backward()
    if run.report:
        assert {sweep.rows // sweep.micro_batch for sweep in run.report.sweeps} == {MICRO_BATCHES}
    found = {"loss": loss, **dict(model.named_buffers())}
    found |= {name: parameter.grad for name, parameter in model.named_parameters()}
    return {name: tensor.detach().double() for name, tensor in found.items()}


@pytest.mark.parametrize("build", [mlp, convnet, transformer])
@pytest.mark.parametrize(
    "types",
    [(torch.bfloat16,), (torch.float32, torch.bfloat16), (torch.float16,)],
    ids=["bfloat16", "autocast", "float16"],
)
def test_256_micro_batches_are_within_twice_the_error_of_the_unsplit_step(build, types, device):
    model, x = build()
    # All three runs start from the same numbers. Skewed labels make the pieces of a sum share a
    # sign, which is when a narrow accumulator loses most.
    model = model.to(device, torch.bfloat16)
    x = x.to(device, torch.bfloat16 if x.is_floating_point() else x.dtype)
    y = torch.randint(2, (ROWS,), device=device)

    exact = results(model, x, y, torch.float64, enabled=False)
    unsplit = results(model, x, y, *types, enabled=False)
    split = results(model, x, y, *types, micro_batch=2, strict=True)
    for name, wanted in exact.items():
        assert (split[name] - wanted).norm() <= 2 * (unsplit[name] - wanted).norm(), name


def embedding_gradient(x):
    table = x.new_zeros(3, 1, requires_grad=True)
    return torch.autograd.grad(F.embedding(torch.zeros_like(x).long(), table), table, x[:, None])[0]


def bias_gradient(layer, *shape):
    def step(x):
        module = copy.deepcopy(layer).to(x)
        output = module(x.view(-1, 1, *[1] * len(shape)).expand(-1, 1, *shape).contiguous())
        grad = x.view(-1, *[1] * (output.dim() - 1)).expand_as(output)
        return torch.autograd.grad(output, module.bias, grad)[0]

    return step


SUMS = {
    "sum": lambda x: x.sum(),
    "nansum": lambda x: x.nansum(),
    "dot": lambda x: x @ torch.ones_like(x),
    "mm": lambda x: x[None] @ torch.ones_like(x)[:, None],
    "addmm": lambda x: torch.addmm(x.new_ones(1, 1), x[None], torch.ones_like(x)[:, None]),
    "index_add": lambda x: x.new_ones(2).index_add_(0, torch.zeros_like(x).long(), x),
    "embedding": embedding_gradient,
    "linear": bias_gradient(nn.Linear(1, 2), 1),
    "convolution": bias_gradient(nn.Conv1d(1, 2, 1), 1),
    "layer_norm": bias_gradient(nn.LayerNorm(2), 2),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", SUMS)
def test_partial_sums_neither_overflow_nor_round(name, dtype, device):
    # Each half sums to more than float16 holds, and to more digits than bfloat16 has.
    x = torch.tensor([1024.0] * 99 + [3] + [-1024] * 99 + [2], device=device)
    with wb.budget(micro_batch=100, strict=True):
        total = SUMS[name](wb.split(x.to(dtype)))
    assert total.dtype == dtype
    assert torch.equal(total.double(), SUMS[name](x.double()))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_log_sum_exp_keeps_growing(dtype, device):
    x = (torch.randn(4096, device=device) + 20).to(dtype)
    with wb.budget(micro_batch=2, strict=True):
        total = wb.split(x).logsumexp(0)
    expected = x.double().logsumexp(0).to(dtype)
    torch.testing.assert_close(total, expected, rtol=torch.finfo(dtype).eps, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_running_product_does_not_overflow(dtype, device):
    x = torch.tensor([2.0] * 200 + [0.5] * 199, dtype=dtype, device=device)
    with wb.budget(micro_batch=20, strict=True):
        product = wb.split(x).prod()
    assert product.item() == 2


@pytest.mark.parametrize("scale", [1e-25, 1e18, 1e37])
@pytest.mark.parametrize(
    ("shape", "dims"), [((512,), 0), ((512, 2), 0), ((512, 9), 0), ((512, 3, 8), (0, 2))]
)
def test_the_spread_of_extreme_values_is_found(shape, dims, scale):
    x = (torch.randn(shape) + 3) * scale
    with wb.budget(micro_batch=100, strict=True):
        found = torch.std_mean(wb.split(x), dims)
    torch.testing.assert_close(found, torch.std_mean(x, dims), rtol=1e-6, atol=0)
