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
