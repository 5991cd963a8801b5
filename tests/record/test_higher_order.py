"""`flex_attention`, `torch.cond` and the loops inside a block, against the same code outside."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops import scan, while_loop
from torch._higher_order_ops.map import map as map_rows
from torch._higher_order_ops.out_dtype import out_dtype
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.flex_attention import (
    AuxRequest,
    BlockMask,
    create_block_mask,
    flex_attention,
)
from torch.utils.checkpoint import checkpoint

import wholebatch as wb
from support import assert_exact, assert_same, needs, run_step

pytestmark = [
    pytest.mark.usefixtures("float64"),
    pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile"),
    pytest.mark.filterwarnings("ignore:return_lse is deprecated"),
]

ROWS, HEADS, LENGTH, WIDTH = 7, 4, 10, 8
SPLIT = {"micro_batch": 3, "strict": True}


@pytest.fixture(autouse=True)
def backward_on_any_device(monkeypatch):
    """PyTorch refuses gradients on a CPU, where only its compiled kernel has none."""
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)


def qkv(rows=ROWS, heads=HEADS, shared=HEADS, length=LENGTH):
    return [
        torch.randn(rows, h, length, WIDTH, requires_grad=True) for h in (heads, shared, shared)
    ]


def causal(b, h, q, kv):
    return q >= kv


def blocks(mask_mod, rows=None, length=LENGTH, size=4):
    device = torch.get_default_device()
    return create_block_mask(mask_mod, rows, None, length, length, device, size)


def attend(operands, **options):
    output = flex_attention(*wb.split(operands), **options)
    output.sin().sum().backward()
    return output


def test_attention_with_grouped_queries_and_a_scale():
    assert_exact(lambda x: attend(x, enable_gqa=True, scale=0.7), qkv(shared=2), **SPLIT)


@needs("torch", "2.14", "the plain backward fails")
def test_a_score_mod_trains_what_it_captures():
    def step(operands, slopes, relative, pairs, gain):
        def score_mod(score, b, h, q, kv):
            bias = relative[h, q - kv + LENGTH] + pairs[kv, q] + pairs[q, q] + pairs[-1, kv]
            return (gain * score + slopes[h] * (q - kv)).tanh() + bias

        return attend(operands, score_mod=score_mod)

    shapes = (HEADS,), (HEADS, 2 * LENGTH), (LENGTH + 2, LENGTH + 1), ()
    captured = [torch.randn(shape, requires_grad=True) for shape in shapes]
    assert_exact(step, qkv(), *captured, **SPLIT)


def test_a_captured_tensor_is_cut_with_the_batch():
    def step(operands, features, weight):
        bias = wb.split(features) @ weight
        return attend(operands, score_mod=lambda score, b, h, q, kv: score + bias[b, q, kv])

    weight = torch.randn(3, LENGTH, requires_grad=True)
    report = assert_exact(step, qkv(), torch.randn(ROWS, LENGTH, 3), weight, **SPLIT)
    assert not report.whole_values


@pytest.mark.parametrize("is_made_inside", [False, True])
def test_a_block_mask_for_each_row(is_made_inside):
    documents = torch.randint(3, (ROWS, LENGTH)).sort().values

    def mask_of(ids):
        return blocks(lambda b, h, q, kv: (ids[b, q] == ids[b][kv]) & (q >= kv), ROWS)

    outside = mask_of(documents)

    def step(operands):
        mask = mask_of(wb.split(documents) + 1) if is_made_inside else outside
        return attend(operands, block_mask=mask)

    assert_exact(step, qkv(), **SPLIT)


def test_attention_that_is_checkpointed():
    def step(operands):
        mask = blocks(causal)
        output = checkpoint(flex_attention, *wb.split(operands), None, mask, use_reentrant=False)
        output.sin().sum().backward()

    assert_exact(step, qkv(), **SPLIT)


def test_keys_that_all_rows_share():
    def step(query, key, value):
        output = flex_attention(wb.split(query), key, value, block_mask=blocks(causal, ROWS))
        output.sin().sum().backward()
        return output

    assert_exact(step, qkv()[0], *qkv(rows=1)[1:], **SPLIT)


def test_rows_that_are_masked_entirely_and_their_log_sum_exp():
    def score_mod(score, b, h, q, kv):
        return torch.where(q == 5, -math.inf, score / (q - kv))

    def step(operands):
        mask = blocks(lambda b, h, q, kv: q > kv)
        output, aux = flex_attention(
            *wb.split(operands), score_mod, mask, return_aux=AuxRequest(lse=True)
        )
        (output.sin().sum() + aux.lse.sigmoid().sum()).backward()
        return output, aux.lse

    assert_exact(step, qkv(), **SPLIT)


def test_return_lse_and_the_layout_of_the_output():
    def step(x):
        x = wb.split(x).transpose(1, 2)
        output, lse = flex_attention(x, x, x, return_lse=True)
        return output.transpose(1, 2).view(ROWS, LENGTH, -1), lse

    assert_exact(step, torch.randn(ROWS, LENGTH, HEADS, WIDTH), **SPLIT)


def test_attention_under_autocast(device):
    def step(operands):
        with torch.autocast(device.type, torch.bfloat16):
            return flex_attention(*wb.split(operands), return_lse=True)

    torch.set_default_dtype(torch.float32)
    assert_exact(step, qkv(), **SPLIT)


def test_one_long_row_takes_far_less_than_its_scores():
    length = 1024
    slopes = torch.rand(1) / 100

    def step(operands):
        def score_mod(score, b, h, q, kv):
            return score + slopes[h] * (kv - q)

        mask = blocks(causal, None, length, 128)
        return attend(operands, score_mod=score_mod, block_mask=mask), mask.q_indices

    assert_exact(step, qkv(1, 1, 1, length), memory=length * length * 8 // 4, strict=True)


@pytest.mark.values
def test_blocks_that_mask_more_than_their_mask_mod_are_refused():
    counts, indices = torch.ones(1, 1, 2).int(), torch.tensor([[[[0, 1], [1, 0]]]]).int()
    diagonal = BlockMask.from_kv_blocks(counts, indices, BLOCK_SIZE=LENGTH // 2)
    with pytest.raises(ValueError, match="whole pattern into mask_mod"), wb.budget(**SPLIT):
        attend(qkv(), block_mask=diagonal)


@pytest.mark.filterwarnings("ignore:_compile flag on create_block_mask")
def test_a_transformers_model_with_padding():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=32,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        attn_implementation="flex_attention",
    )

    def step(model, tokens, mask):
        tokens, mask = wb.split((tokens, mask))
        logits = model(tokens, attention_mask=mask, use_cache=False).logits
        F.cross_entropy(logits.mT, tokens).backward()
        return logits

    mask = (torch.arange(LENGTH) < torch.arange(3, 3 + ROWS)[:, None]).long()
    args = transformers.LlamaForCausalLM(config), torch.randint(32, mask.shape), mask
    with torch.compiler.set_stance("force_eager"):  # It would compile a kernel with no backward.
        expected, _ = run_step(step, *args, enabled=False)
    assert_same(run_step(step, *args, **SPLIT)[0], expected)


# Control flow


def layers(count):
    return nn.ModuleList(nn.Linear(6, 6) for _ in range(count))


@pytest.mark.parametrize("flag", [False, True])
def test_cond_on_a_python_bool(flag):
    def step(model, x):
        torch.cond(flag, model[0], model[1], (wb.split(x),)).tanh().sum().backward()

    assert_exact(step, layers(2), torch.randn(ROWS, 6), **SPLIT)


@pytest.mark.parametrize("sign", [-1, 1])
def test_nested_cond_on_pending_tensors_gives_zeros_to_the_other_branches(sign):
    def step(model, x):
        def inner(h):
            return torch.cond(h.square().sum() > 0, lambda: model[1](h), lambda: model[2](h))

        h = model[0](wb.split(x))
        output = torch.cond(sign * h.square().mean() > 0, inner, lambda h: model[3](h).sin(), (h,))
        output.tanh().sum().backward()
        return output

    assert_exact(step, layers(5), torch.randn(ROWS, 6), **SPLIT)


def test_cond_saves_memory():
    def step(model, x):
        x = wb.split(x)
        torch.cond(x.sum() > 0, model[0], model[1], (x,)).sum().backward()

    wide = [nn.Sequential(nn.Linear(6, 256), nn.Tanh(), nn.Linear(256, 1)) for _ in range(2)]
    activation = 2048 * 256 * 8
    assert_exact(step, wide, torch.randn(2048, 6), memory=activation // 4, strict=True)


def test_the_other_branch_leaves_no_fake_weight_in_the_cache_of_autocast(device):
    def step(model, x):
        x = wb.split(x)
        with torch.autocast(device.type, torch.bfloat16):
            return model[1](torch.cond(x.square().sum() > 0, model[0], model[1], (x,)).float())

    torch.set_default_dtype(torch.float32)
    assert_exact(step, layers(2), torch.randn(ROWS, 6), **SPLIT)


@pytest.mark.values
def test_the_other_branch_changes_nothing_and_an_unused_operand_gets_no_gradient():
    norm, x, unused = nn.BatchNorm1d(6), torch.randn(ROWS, 6), torch.ones(1, requires_grad=True)
    with wb.budget(**SPLIT):
        x = wb.split(x)
        branches = lambda x, _: x.sin(), lambda x, _: norm(x)
        torch.cond(x.square().sum() > 0, *branches, (x, unused)).sum().backward()
    assert norm.num_batches_tracked == 0
    assert torch.equal(norm.weight.grad, torch.zeros(6))
    assert unused.grad is None


def test_cond_under_vmap_chooses_for_each_row():
    def choose(row):
        return torch.cond(row.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (row,))

    assert_exact(lambda x: torch.vmap(choose)(wb.split(x)), torch.randn(ROWS, 6), **SPLIT)


def repeat(model, x, count):
    start = torch.tensor(0), wb.split(x) * 2
    _, h = while_loop(lambda i, h: i < count, lambda i, h: (i + 1, model[0](h).tanh()), start)
    h.sum().backward()
    return h


@pytest.mark.values
def test_while_loop():
    assert_exact(repeat, layers(1), torch.randn(ROWS, 6, requires_grad=True), 3, **SPLIT)


@pytest.mark.values
def test_a_while_loop_that_never_runs_gives_zeros_to_its_weights():
    """Plain PyTorch gives them the gradient of one iteration here."""
    model, x = layers(1), torch.randn(ROWS, 6, requires_grad=True)
    with wb.budget(**SPLIT):
        repeat(model, x, 0)
    assert torch.equal(model[0].weight.grad, torch.zeros(6, 6))
    assert torch.equal(x.grad, torch.full_like(x, 2))


@needs("torch", "2.13", "the plain gradient of this scan is wrong")
def test_scan_and_map_over_time():
    def step(model, x):
        def cell(state, x):
            state = (model[0](state) + x).tanh()
            return state, state.sin()

        x = wb.split(x, dim=1)
        last, states = scan(cell, torch.zeros_like(x[0]), x, reverse=True)
        output = map_rows(lambda state: model[1](state).cos(), states)
        (last.sum() + output.sum()).backward()
        return output

    assert_exact(step, layers(2), torch.randn(4, ROWS, 6), **SPLIT)


def test_another_higher_order_operator_says_what_to_write_instead():
    x = torch.ones(ROWS, 6, dtype=torch.int8)
    with pytest.raises(NotImplementedError, match=r"out_dtype.*ordinary"), wb.budget(**SPLIT):
        out_dtype(torch.ops.aten.mm.default, torch.int32, wb.split(x), x.T)
