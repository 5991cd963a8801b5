"""Copies of weights and wide accumulators live only while they are used."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wholebatch as wb
from support import assert_exact, assert_same, random_plans, run_step

pytestmark = pytest.mark.values

LAYERS, WIDTH = 32, 192
ELEMENTS = LAYERS * WIDTH * WIDTH


class Adapted(nn.Module):
    """A frozen layer with a low-rank adapter, and a way around both."""

    def __init__(self, frozen):
        super().__init__()
        self.frozen = frozen
        self.down, self.up = nn.Linear(WIDTH, 2, bias=False), nn.Linear(2, WIDTH, bias=False)

    def forward(self, x):
        return x + (self.frozen(x) + self.up(self.down(x))).tanh() / 2


class Int8(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.randint(-99, 99, (WIDTH, WIDTH), dtype=torch.int8))
        self.register_buffer("scale", torch.rand(WIDTH, 1) / 500)

    def forward(self, x):
        return F.linear(x, self.codes.to(x.dtype) * self.scale)


def bitsandbytes_4bit(**options):
    layers = pytest.importorskip("bitsandbytes").nn
    return layers.Linear4bit(WIDTH, WIDTH, bias=False, **options).to(torch.get_default_device())


def bitsandbytes_8bit():
    layers = pytest.importorskip("bitsandbytes").nn
    layer = layers.Linear8bitLt(WIDTH, WIDTH, bias=False, has_fp16_weights=False)
    return layer.to(torch.get_default_device())


def torchao_int8():
    quantization = pytest.importorskip("torchao.quantization")
    layer = nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False))
    quantization.quantize_(layer, quantization.Int8WeightOnlyConfig())
    return layer


class TorchaoNF4(nn.Module):
    def __init__(self):
        super().__init__()
        nf4 = pytest.importorskip("torchao.quantization.quantize_.workflows.nf4.nf4_tensor")
        weight = nf4.to_nf4(torch.randn(WIDTH, WIDTH) / 12, scaler_block_size=64)
        self.forward = lambda x: nf4.linear_nf4(x, weight)


FROZEN = {
    "int8": Int8,
    "bitsandbytes_nf4": lambda: bitsandbytes_4bit(quant_type="nf4"),
    "bitsandbytes_fp4": lambda: bitsandbytes_4bit(quant_type="fp4", compress_statistics=False),
    "bitsandbytes_int8": bitsandbytes_8bit,
    "torchao_int8": torchao_int8,
    "torchao_nf4": TorchaoNF4,
}


def gradients(model, x, **options):
    """Quantised layers do not all survive `deepcopy`, so each run has the same model."""
    trained = [p for p in model.parameters() if p.requires_grad]
    with wb.budget(**options) as run:
        found = wb.keep(torch.autograd.grad(model(wb.split(x)).square().mean(), trained))
    return dict(enumerate(found)), run.report


@pytest.mark.parametrize("name", FROZEN)
def test_a_quantised_model_needs_far_less_than_its_unpacked_weights(name):
    model = nn.Sequential(*[Adapted(FROZEN[name]()) for _ in range(LAYERS)])
    x = torch.randn(48, WIDTH)
    expected, _ = gradients(model, x, enabled=False)
    graph = gradients(model, x)[1].graph_bytes
    found, report = gradients(model, x, memory=graph + 4 * ELEMENTS // 3, strict=True)
    assert_same(found, expected)
    assert report.peak_bytes <= report.budget_bytes


def test_local_copies_are_exact_in_any_plan(float64):
    model, x = nn.Sequential(*[Adapted(Int8()) for _ in range(3)]), torch.randn(5, 3, WIDTH)
    expected, _ = gradients(model, x, enabled=False)
    for seed in range(24):
        with random_plans(seed):
            assert_same(gradients(model, x)[0], expected)


def dense(dtype):
    return nn.Sequential(
        *[m for _ in range(LAYERS) for m in (nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH))]
    ).to(dtype)


def test_autocast_holds_no_second_model(device):
    def step(model, x):
        with torch.autocast(device.type, torch.bfloat16):
            loss = model(wb.split(x)).float().sin().mean()
        loss.backward()

    args = dense(torch.float32), torch.randn(16, WIDTH)
    graph = run_step(step, *args)[1].graph_bytes
    assert_exact(step, *args, memory=graph + 5 * ELEMENTS, micro_batch=4, tolerance=0.1)


def test_a_half_precision_model_has_few_wide_accumulators_at_a_time():
    model, x = dense(torch.bfloat16), torch.randn(64, WIDTH).bfloat16()
    expected, roomy = gradients(model, x, micro_batch=4)
    found, tight = gradients(model, x, micro_batch=4, memory=roomy.graph_bytes + 3 * ELEMENTS)
    assert roomy.breakdown.accumulator_bytes + roomy.breakdown.gradient_bytes > 4 * ELEMENTS
    assert len(tight.sweeps) > len(roomy.sweeps)
    assert {sweep.micro_batch for sweep in tight.sweeps} == {4}
    assert_same(found, expected, tolerance=0)  # The sums are the very same.


@pytest.mark.cpu
def test_bytes_that_were_cast_may_be_refilled_through_numpy():
    def step(image, x):
        scaled = image.float()
        image.numpy()[:] = 3
        return (wb.split(x) @ scaled).sum()

    image = torch.randint(256, (96, 96), dtype=torch.uint8)
    assert_exact(step, image, torch.rand(5, 96), micro_batch=2)
