"""The built-in rules. tools/check_rules.py compares each of them with plain PyTorch."""

import json
import math
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import wholebatch as wb
from support import TOLERANCE, assert_exact, random_plans

TOOLS = Path(__file__).parents[2] / "tools"
aten = torch.ops.aten

#: Entries for operators that the oldest supported PyTorch does not have.
RECENT = {"_upsample_lanczos2d_aa", "_upsample_lanczos2d_aa_backward"}


def run_survey(*flags):
    command = [sys.executable, TOOLS / "check_rules.py", "--quick", "--json", *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def survey():
    return run_survey()


@pytest.mark.cpu
@pytest.mark.slow
def test_the_same_operators_split_without_the_meta_kernels_of_python(survey):
    assert run_survey("--libtorch") == survey


@pytest.mark.cpu
def test_every_sample_gives_the_unsplit_result(survey):
    assert survey["failures"] == []


@pytest.mark.cpu
def test_every_rule_and_lowering_is_exercised(survey):
    assert survey["unexercised"] == []
    assert set(survey["unreachable"]) <= RECENT


@pytest.mark.cpu
@pytest.mark.parametrize("functional", [True, False], ids=["nn.functional", "tensor methods"])
def test_nine_tenths_split_along_the_batch(survey, functional):
    group = {n: ops for n, ops in survey["lacking"].items() if n.startswith("nn.") == functional}
    missing = {name: ops for name, ops in group.items() if ops}
    assert len(group) > 100
    assert len(missing) <= len(group) / 10, missing


@pytest.mark.cpu
def test_the_operator_table_is_current():
    tool = runpy.run_path(str(TOOLS / "operator_table.py"))
    assert tool["PAGE"].read_text() == tool["page"](), "Run tools/operator_table.py"


def test_alpha_counts_in_a_sum_of_batch_sums(float64, device):
    def step(x):
        x = wb.split(x)
        return [torch.add(x.sum(0), x.square().sum(0), alpha=alpha) for alpha in (1.0, 3.0)]

    assert_exact(step, torch.randn(7, 13, device=device), micro_batch=2)


def test_a_mean_loss_of_unsplit_tensors_keeps_its_divisor(float64, device):
    def step(x, weight, target):
        penalty = torch.autograd.grad(F.mse_loss(weight, target), weight)[0]
        return (wb.split(x) * penalty).sum(1)

    x, weight, target = torch.randn(3, 7, 8192, device=device)
    assert_exact(step, x.clone(), weight.clone().requires_grad_(), target.clone(), micro_batch=2)


def test_a_loss_on_logits_has_the_dtype_of_its_target(device):
    def step(x, weight, target):
        x, target = wb.split((x, target))
        loss = F.binary_cross_entropy_with_logits(x @ weight, target)
        loss.backward()
        return loss

    x = torch.randn(7, 3, dtype=torch.float64, device=device)
    weight = torch.randn(3, dtype=torch.float64, device=device, requires_grad=True)
    target = torch.rand(7, device=device)
    assert_exact(step, x, weight, target, micro_batch=2, tolerance=TOLERANCE[torch.float32])


def test_a_kernel_that_reads_by_pointer_gets_dense_rows(float64, device):
    def step(grad, x):
        _, mean, rstd = aten.native_layer_norm(x, [4], None, None, 1e-5)
        grad = wb.split(grad, dim=1)
        wanted = [True, False, False]
        return aten.native_layer_norm_backward(grad, x, [4], mean, rstd, None, None, wanted)[0]

    grad, x = (torch.randn(3, 7, 4, device=device) for _ in range(2))
    assert_exact(step, grad, x, micro_batch=2, strict=True)


def test_byte_labels_are_not_mistaken_for_the_ignored_index(float64, device):
    def step(logits, labels):
        return F.nll_loss(*wb.split((logits, labels)))

    labels = torch.tensor([256 - 100, 3, 7], dtype=torch.uint8, device=device)
    assert_exact(step, torch.randn(3, 200, device=device), labels, micro_batch=2)


def test_a_block_of_a_concatenation_splits_in_both_directions(float64, device):
    def step(first, second, weight):
        both = torch.cat(wb.split((first, second))) @ weight
        (both[:7] * both[7:]).sum().backward()

    views = [torch.randn(7, 3, device=device) for _ in range(2)]
    weight = torch.randn(3, 4, device=device, requires_grad=True)
    assert_exact(step, *views, weight, micro_batch=2, strict=True)


@pytest.mark.parametrize("how", ["diag", "index"])
def test_the_diagonal_of_contrastive_logits_splits(float64, device, how):
    def step(queries, keys):
        logits, rows = wb.split(queries) @ keys.t(), torch.arange(7, device=device)
        matches = logits.diag() if how == "diag" else logits[rows, rows]
        (logits.logsumexp(1) - matches).mean().backward()

    leaves = [torch.randn(7, 3, device=device, requires_grad=True) for _ in range(2)]
    assert_exact(step, *leaves, micro_batch=2, strict=True)


def test_rrelu_scales_negative_inputs_and_their_gradients_alike(float64, device):
    x = torch.randn(101, 8, device=device, requires_grad=True)
    with wb.budget(micro_batch=7, strict=True):
        y = wb.keep(F.rrelu(wb.split(x), 0.2, 0.4, training=True))
        y.sum().backward()
    torch.testing.assert_close(y, x * x.grad)
    assert (x.grad[x > 0] == 1).all()
    assert 0.2 <= x.grad[x < 0].min() < 0.21 and 0.39 < x.grad[x < 0].max() <= 0.4


def test_multinomial_draws_by_its_probabilities(device):
    weights = torch.tensor([1.0, 0.0, 3.0, 4.0], device=device).repeat(20_000, 1)
    with wb.budget(micro_batch=3_000, strict=True):
        samples = wb.keep(torch.multinomial(wb.split(weights), 2))
    assert (samples[:, 0] != samples[:, 1]).all() and (samples != 1).all()
    torch.testing.assert_close(
        samples[:, 0].bincount() / 20_000, weights[0] / 8, atol=0.015, rtol=0
    )


@pytest.mark.cpu
@pytest.mark.parametrize("weight", [-1.0, 0.0, math.nan, math.inf])
def test_multinomial_still_refuses_bad_probabilities(weight):
    weights = torch.ones(7, 2)
    weights[5] = weight
    with pytest.raises(RuntimeError, match="probabilities must be"), wb.budget(micro_batch=3):
        wb.keep(torch.multinomial(wb.split(weights), 1))


@pytest.fixture
def stand_ins():
    """CPU kernels for the operators that only GPUs have."""
    library = runpy.run_path(str(TOOLS / "gpu_stand_ins.py"))["install"]()
    yield
    library._destroy()


@pytest.mark.cpu
@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("queries", [5, 1200], ids=["one tile", "two tiles"])
def test_attention_with_dropout_has_the_gradients_of_its_own_mask(
    float64, stand_ins, kernel, is_causal, queries
):
    rows, keys = (7, 6) if queries == 5 else (2, 2000)
    shapes = (4, queries, 3), (2, keys, 3), (2, keys, 3), (4, queries, keys)
    query, key, value, bias = (torch.randn(rows, *s, requires_grad=True) for s in shapes)
    bias = {"flash": 0, "efficient": bias, "cudnn": bias.detach()}[kernel]
    leaves = [query, key, value, bias][: 4 if kernel == "efficient" else 3]
    weights = torch.randn(query.shape)
    op = getattr(aten, f"_scaled_dot_product_{kernel}_attention")
    with random_plans(queries + is_causal), wb.budget(strict=True):
        rest = () if kernel == "flash" else (bias, True)
        returns = op(*wb.split((query, key, value)), *rest, 0.25, is_causal)
        grads = torch.autograd.grad(returns[0], leaves, weights)
        output, seed, grads = wb.keep(
            (returns[0], returns[2 if kernel == "efficient" else 6], grads)
        )

    scores = query @ key.repeat_interleave(2, 1).mT / math.sqrt(3) + bias
    kept = torch.ops.wholebatch.draw_(torch.empty(scores.shape), seed.item(), 0, 0.75, 0, [], False)
    if is_causal:  # FlashAttention aligns the last query with the last key.
        diagonal = keys - queries if kernel == "flash" else 0
        scores = scores + torch.full_like(scores, -math.inf).triu(1 + diagonal)
    expected = (scores.softmax(-1) * kept / 0.75) @ value.repeat_interleave(2, 1)
    torch.testing.assert_close(output, expected, rtol=1e-12, atol=1e-12)
    torch.testing.assert_close(
        grads, torch.autograd.grad(expected, leaves, weights), rtol=1e-12, atol=1e-12
    )


def test_a_cudnn_rnn_with_dropout_has_the_gradients_of_its_own_masks(float64, stand_ins, device):
    layers = [torch.nn.RNN(size, 3, bidirectional=True, device=device) for size in (2, 6, 6)]
    parameters = [parameter for layer in layers for parameter in layer.parameters()]
    x = torch.randn(4, 7, 2, device=device, requires_grad=True)
    first = torch.zeros(6, 7, 3, device=device)
    with wb.budget(micro_batch=3, strict=True):
        options = 1, 3, 0, 3, False, 0.25, True, True, [], None
        output, _, _, masks, _ = aten._cudnn_rnn(
            wb.split(x, 1), parameters, 4, None, first, None, *options
        )
        grads = torch.autograd.grad(output.square().sum(), [x, *parameters])
        wb.keep((masks, grads))

    expected = layers[0](x)[0]
    for layer, mask in zip(layers[1:], masks, strict=True):
        expected = layer(expected * mask / 0.75)[0]
    expected_grads = torch.autograd.grad(expected.square().sum(), [x, *parameters])
    torch.testing.assert_close(grads, expected_grads, rtol=1e-12, atol=1e-12)
    assert masks.double().mean().item() == pytest.approx(0.75, abs=0.08)
