"""Operators that are cut along the dimension that they work on, or along positions."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import wholebatch as wb
from support import assert_exact, assert_same, run_step
from wholebatch import _C

pytestmark = pytest.mark.usefixtures("float64")

SOFTMAXES = [torch.softmax, torch.log_softmax, torch.ops.aten._safe_softmax]


def leaf(*shape, device):
    return torch.randn(shape, device=device, requires_grad=True)


def backward(output):
    """With a gradient that differs from element to element. Returns the output."""
    (output.nan_to_num(0, 0, 0) + 1).sin().sum().backward()
    return output


@pytest.mark.parametrize("dim", [0, 1, 2])
@pytest.mark.parametrize("softmax", SOFTMAXES)
def test_a_softmax_is_cut_along_its_own_dimension(device, softmax, dim):
    def step(x):
        return backward(softmax(wb.split(x, dim) * 2, dim))

    assert_exact(step, leaf(7, 5, 8, device=device), micro_batch=3, strict=True)


@pytest.mark.parametrize("softmax", SOFTMAXES)
def test_a_softmax_of_masked_and_extreme_rows(device, softmax):
    x = torch.randn(8, 7, device=device)
    x[0] = -math.inf
    x[1, :4] = -math.inf
    x[2, 3:] = -math.inf
    x[3] = torch.finfo(x.dtype).min
    x[4] += 1e12
    x[5, 4] = math.inf
    x[6, 4] = math.nan
    assert_exact(lambda x: softmax(wb.split(x, 1), 1), x, micro_batch=3, strict=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("softmax", SOFTMAXES)
def test_a_long_softmax_in_half_precision_is_rounded_once(device, softmax, dtype):
    x = (torch.randn(2, 100_000, device=device) / 10).to(dtype)
    with wb.budget(micro_batch=30_000, strict=True):
        found = wb.keep(softmax(wb.split(x, 1), 1))
    info = torch.finfo(dtype)
    assert found.dtype == dtype
    torch.testing.assert_close(
        found.double(), softmax(x.double(), 1), rtol=0.51 * info.eps, atol=info.tiny * info.eps
    )


NORMS = {
    "layer": lambda: nn.LayerNorm([6, 7, 5]),
    "layer of the last two": lambda: nn.LayerNorm([7, 5], bias=False),
    "layer without parameters": lambda: nn.LayerNorm([4, 6, 7, 5], elementwise_affine=False),
    "rms": lambda: nn.RMSNorm([6, 7, 5]),
    "group": lambda: nn.GroupNorm(3, 6),
    "group without parameters": lambda: nn.GroupNorm(2, 6, affine=False),
    "batch": lambda: nn.BatchNorm2d(6),
    "instance": lambda: nn.InstanceNorm2d(6, affine=True, track_running_stats=True),
}


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("dim", [2, 3])
@pytest.mark.parametrize("name", NORMS)
def test_a_norm_is_cut_in_space(device, name, dim, layout):
    def step(norm, x):
        return backward(norm(wb.split(x, dim) + 100))

    norm = NORMS[name]().to(device)
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    x = torch.randn(4, 6, 7, 5, device=device).contiguous(memory_format=layout)
    assert_exact(step, norm, x.requires_grad_(), micro_batch=2, strict=True)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("shape", [(5, 7), (5, 7, 3, 2)])
def test_cross_entropy_is_cut_along_the_classes(device, shape, reduction):
    def step(logits, target, weight):
        options = {"ignore_index": 4, "reduction": reduction}
        return backward(F.cross_entropy(wb.split(logits, 1) * 2, target, weight, **options))

    target = torch.randint(7, (shape[0], *shape[2:]), device=device)
    target.view(-1)[:3] = torch.tensor([4, 0, 6])
    weight = torch.rand(7, device=device)
    assert_exact(step, leaf(*shape, device=device), target, weight, micro_batch=3, strict=True)


@pytest.mark.cpu
@pytest.mark.parametrize("label", [-1, 7])
def test_a_label_that_no_piece_has_is_refused(label):
    with pytest.raises(IndexError, match="out of bounds"), wb.budget(micro_batch=3):
        wb.keep(F.nll_loss(wb.split(torch.randn(2, 7), 1), torch.tensor([0, label])))


def test_a_symmetric_contrastive_loss_never_holds_its_logits(device):
    def step(a, b):
        a, b = wb.split((a, b))
        logits, target = a.tanh() @ b.tanh().T, torch.arange(len(a), device=device)
        loss = F.cross_entropy(logits, target) + F.cross_entropy(logits.T, target)
        loss.backward()
        return loss

    rows = 1024
    towers = [leaf(rows, 4, device=device) for _ in range(2)]
    assert_exact(step, *towers, memory=rows * rows * 8 // 2, strict=True)


POSITIONS = {
    "triu": lambda x: x.triu(1),
    "tril": lambda x: x.tril(-2),
    "tril of all": lambda x: x.tril(2**62),
    "tril_": lambda x: x.tril_(),
    "eye": lambda x: x * torch.eye(len(x), device=x.device),
    "diagonal": lambda x: x.diagonal() * 2,
    "diag": lambda x: x.diag(),
    "fill_diagonal_": lambda x: x.fill_diagonal_(3),
}


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("name", POSITIONS)
def test_an_operator_that_depends_on_position(device, name, dim):
    def step(x):
        return backward(POSITIONS[name](wb.split(x, dim) * 2))

    assert_exact(step, leaf(200, 200, device=device), micro_batch=70, strict=True)


def masks(queries, keys, device):
    distance = torch.arange(queries, device=device)[:, None] - torch.arange(keys, device=device)
    padding = torch.arange(keys, device=device) >= torch.tensor([0, 4], device=device)[:, None]
    return {
        "none": {},
        "causal": {"is_causal": True},
        "window": {"attn_mask": (distance >= 0) & (distance < 3)},
        "padding": {"attn_mask": padding[:, None, None]},
        "bias": {"attn_mask": torch.randn(2, 6, queries, keys, device=device)},
    }


@pytest.mark.parametrize("mask", ["none", "causal", "window", "padding", "bias"])
@pytest.mark.parametrize(("keys", "key_heads"), [(8, 6), (5, 3), (11, 1)])
@pytest.mark.parametrize("micro_batch", [1, 3])
def test_fused_attention_is_cut_along_the_queries(device, mask, keys, key_heads, micro_batch):
    def step(query, key, value, options):
        query = wb.split(query, 2)
        return backward(F.scaled_dot_product_attention(query, key, value, **options))

    shared = [leaf(2, key_heads, keys, 4, device=device) for _ in "kv"]
    options = masks(8, keys, device)[mask] | {"enable_gqa": True}
    query = leaf(2, 6, 8, 4, device=device)
    assert_exact(step, query, *shared, options, micro_batch=micro_batch, strict=True)


@pytest.mark.cpu
def test_fused_attention_with_a_causal_mask_and_another():
    def step(query, key, value, mask):
        attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        return backward(attend(wb.split(query, 2), key, value, 0, True, attn_mask=mask)[0])

    mask = torch.zeros(2, 1, 1, 8)
    mask[1, ..., :4] = -math.inf
    tensors = [leaf(2, 3, 8, 4, device="cpu") for _ in "qkv"]
    assert_exact(step, *tensors, mask, micro_batch=3, strict=True)


@pytest.mark.parametrize("mask", ["causal", "bias"])
@pytest.mark.parametrize("key_heads", [3, 1])
def test_grouped_queries_are_cut_along_the_heads(device, key_heads, mask):
    def step(query, key, value, options):
        wb.split(query.unflatten(1, (3, 2)), 1)
        return backward(F.scaled_dot_product_attention(query, key, value, **options))

    shared = [leaf(2, key_heads, 8, 4, device=device) for _ in "kv"]
    options = masks(8, 8, device)[mask] | {"enable_gqa": True}
    assert_exact(
        step, leaf(2, 6, 8, 4, device=device), *shared, options, micro_batch=2, strict=True
    )


def test_written_out_attention_with_dropout_and_its_second_order(device):
    def step(x, weight):
        tokens = wb.split(x, 2)
        query, key, value = ((tokens @ part).tanh() for part in weight)
        with sdpa_kernel(SDPBackend.MATH):
            out = F.scaled_dot_product_attention(query, key, value, dropout_p=0.3, is_causal=True)
        (grad,) = torch.autograd.grad(out.square().sum(), weight, create_graph=True)
        grad.square().sum().backward()
        return out

    args = leaf(2, 3, 11, 4, device=device), leaf(3, 4, 4, device=device)
    whole, _ = run_step(step, *args, micro_batch=11)
    assert_same(run_step(step, *args, micro_batch=3, strict=True)[0], whole)


@pytest.mark.parametrize("seed", range(1, 9))
def test_nested_cuts_give_the_same_result(device, seed):
    def step(x, weight, norm, target):
        hidden = F.dropout(wb.split(x) @ weight, 0.2)
        key = hidden[:, :2]
        hidden = F.scaled_dot_product_attention(hidden, key, key, is_causal=True, enable_gqa=True)
        scores = norm(hidden).triu(-3).softmax(2).mean(1)
        loss = F.cross_entropy(scores, target)
        loss.backward()
        return loss

    args = leaf(3, 4, 7, 5, device=device), leaf(5, 6, device=device)
    args += nn.GroupNorm(2, 4, device=device), torch.randint(7, (3, 6), device=device)
    whole, _ = run_step(step, *args, micro_batch=3)
    _C.set_trial(seed=seed)
    try:
        assert_same(run_step(step, *args, memory="64MiB")[0], whole)
    finally:
        _C.set_trial()
