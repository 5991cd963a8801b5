"""CPU kernels for operators that only GPUs have, so that their rules can be checked without one.

They follow the GPU kernels' conventions, not their code. They show that a rule describes the
operator, and that each backward call gets what its own forward call returned.
"""

import math

import torch
from torch import Tensor


def lstm_cell(input_gates, hidden_gates, cx, input_bias=None, hidden_bias=None):
    gates = input_gates + hidden_gates + (0 if input_bias is None else input_bias + hidden_bias)
    i, f, g, o = gates.chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    cy = f * cx + i * g
    return o * cy.tanh(), cy, torch.cat([i, f, g, o], 1)


def lstm_cell_backward(grad_hy, grad_cy, cx, cy, workspace, has_bias):
    i, f, g, o = workspace.chunk(4, 1)
    grad_hy = torch.zeros_like(cy) if grad_hy is None else grad_hy
    grad_c = grad_hy * o * (1 - cy.tanh() ** 2) + (0 if grad_cy is None else grad_cy)
    parts = [grad_c * g * i * (1 - i), grad_c * cx * f * (1 - f), grad_c * i * (1 - g * g)]
    gates = torch.cat([*parts, grad_hy * cy.tanh() * o * (1 - o)], 1)
    return gates, grad_c * f, gates.sum(0) if has_bias else None


def gru_cell(input_gates, hidden_gates, hx, input_bias=None, hidden_bias=None):
    ir, iz, in_ = (input_gates + (0 if input_bias is None else input_bias)).chunk(3, 1)
    hr, hz, hn = (hidden_gates + (0 if hidden_bias is None else hidden_bias)).chunk(3, 1)
    r, z = (ir + hr).sigmoid(), (iz + hz).sigmoid()
    n = (in_ + r * hn).tanh()
    return n + z * (hx - n), torch.cat([r, z, n, hx, hn], 1)


def gru_cell_backward(grad_hy, workspace, has_bias):
    r, z, n, hx, hn = workspace.chunk(5, 1)
    grad_n = grad_hy * (1 - z) * (1 - n * n)
    shared = [grad_n * hn * r * (1 - r), grad_hy * (hx - n) * z * (1 - z)]
    gates = torch.cat([*shared, grad_n], 1), torch.cat([*shared, grad_n * r], 1)
    return *gates, grad_hy * z, *(gate.sum(0) if has_bias else None for gate in gates)


def _scores(query, key, bias, is_causal, scale) -> Tensor:
    scores = query @ key.mT * (scale or 1 / math.sqrt(query.size(-1)))
    if is_causal:
        scores = scores + torch.full_like(scores, -math.inf).triu(1)
    return scores if bias is None else scores + bias


def _attention(query, key, value, bias, is_causal, scale):
    """The output, the log-sum-exps, and a generator state by which to know this very call."""
    scores = _scores(query, key, bias, is_causal, scale)
    return scores.softmax(-1) @ value, scores.logsumexp(-1), query.sum(), torch.tensor(len(query))


def _attention_backward(grad, query, key, value, bias, out, lse, seed, offset, is_causal, scale):
    assert torch.isclose(seed, query.sum()) and offset.item() == len(query)
    lse = lse.flatten(2)[..., : query.size(2), None]
    weights = (_scores(query, key, bias, is_causal, scale) - lse).exp()
    scores = weights * (grad @ value.mT - (grad * out).sum(-1, keepdim=True))
    scale = scale or 1 / math.sqrt(query.size(-1))
    return scores @ key * scale, scores.mT @ query * scale, weights.mT @ grad, scores


def flash(query, key, value, dropout_p=0.0, is_causal=False, debug=False, *, scale=None):
    out, lse, seed, offset = _attention(query, key, value, None, is_causal, scale)
    return out, lse, None, None, query.size(2), key.size(2), seed, offset, torch.empty(0)


def flash_backward(grad, query, key, value, out, lse, *rest, scale=None):
    *_, is_causal, seed, offset = rest
    saved = out, lse, seed, offset
    return _attention_backward(grad, query, key, value, None, *saved, is_causal, scale)[:3]


def efficient(query, key, value, bias, wants_lse, dropout_p=0.0, is_causal=False, *, scale=None):
    out, lse, seed, offset = _attention(query, key, value, bias, is_causal, scale)
    return out, torch.nn.functional.pad(lse, (0, -lse.size(2) % 32)), seed, offset


def efficient_backward(grad, query, key, value, bias, *rest, scale=None):
    saved, wanted, is_causal = rest[:4], rest[5], any(rest[6:])
    *grads, scores = _attention_backward(grad, query, key, value, bias, *saved, is_causal, scale)
    return *grads, scores if wanted[3] else None


def cudnn(query, key, value, bias, wants_lse, p=0.0, is_causal=False, debug=False, *, scale=None):
    out, lse, seed, offset = _attention(query, key, value, bias, is_causal, scale)
    return out, lse[..., None], None, None, query.size(2), key.size(2), seed, offset, None


def cudnn_backward(grad, query, key, value, out, lse, seed, offset, bias, *rest, scale=None):
    saved = out, lse, seed, offset
    return _attention_backward(grad, query, key, value, bias, *saved, rest[-1], scale)[:3]


def install() -> torch.library.Library:
    """The kernels last as long as the library that this returns."""
    library = torch.library.Library("aten", "IMPL")
    kernels = {
        "_thnn_fused_lstm_cell": lstm_cell,
        "_thnn_fused_lstm_cell_backward_impl": lstm_cell_backward,
        "_thnn_fused_gru_cell": gru_cell,
        "_thnn_fused_gru_cell_backward": gru_cell_backward,
        "_scaled_dot_product_flash_attention": flash,
        "_scaled_dot_product_flash_attention_backward": flash_backward,
        "_scaled_dot_product_efficient_attention": efficient,
        "_scaled_dot_product_efficient_attention_backward": efficient_backward,
        "_scaled_dot_product_cudnn_attention": cudnn,
        "_scaled_dot_product_cudnn_attention_backward": cudnn_backward,
    }
    for name, kernel in kernels.items():
        library.impl(name, kernel, "CPU")
    return library
