"""CPU kernels for operators that only GPUs have, so that their rules can be checked without one.

They follow the GPU kernels' conventions, not their code. They show that a rule describes the
operator, and that each call gets its arguments in the form that its kernel wants.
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


def _for_each_head(query, *tensors):
    return (tensor.repeat_interleave(query.size(1) // tensor.size(1), 1) for tensor in tensors)


def _scores(query, key, bias, diagonal, scale) -> Tensor:
    """Under a causal mask, the first query sees the keys up to `diagonal`."""
    scores = query @ key.mT * (scale or 1 / math.sqrt(query.size(-1)))
    if diagonal is not None:
        scores = scores + torch.full_like(scores, -math.inf).triu(1 + diagonal)
    return scores if bias is None else scores + bias


def _attention(query, key, value, bias, diagonal, scale):
    """The output, the log-sum-exps, and the state of a generator."""
    key, value = _for_each_head(query, key, value)
    scores = _scores(query, key, bias, diagonal, scale)
    return scores.softmax(-1) @ value, scores.logsumexp(-1), torch.tensor(0), torch.tensor(0)


def _attention_backward(grad, query, key, value, bias, out, lse, diagonal, scale):
    heads = key.size(1)
    key, value = _for_each_head(query, key, value)
    weights = (_scores(query, key, bias, diagonal, scale) - lse).exp()
    scores = weights * (grad @ value.mT - (grad * out).sum(-1, keepdim=True))
    scale = scale or 1 / math.sqrt(query.size(-1))
    shared = scores.mT @ query * scale, weights.mT @ grad
    return scores @ key * scale, *(x.unflatten(1, (heads, -1)).sum(2) for x in shared), scores


def flash(query, key, value, dropout_p=0.0, is_causal=False, debug=False, *, scale=None):
    diagonal = key.size(2) - query.size(2) if is_causal else None
    out, lse, seed, offset = _attention(query, key, value, None, diagonal, scale)
    return out, lse, None, None, query.size(2), key.size(2), seed, offset, torch.empty(0)


def flash_backward(grad, query, key, value, out, lse, *rest, scale=None):
    _, _, queries, keys, _, is_causal, _, _ = rest
    assert (queries, keys) == (query.size(2), key.size(2)) and lse.is_contiguous()
    saved, diagonal = (out, lse[..., None]), keys - queries if is_causal else None
    return _attention_backward(grad, query, key, value, None, *saved, diagonal, scale)[:3]


def efficient(query, key, value, bias, wants_lse, dropout_p=0.0, is_causal=False, *, scale=None):
    out, lse, seed, offset = _attention(query, key, value, bias, 0 if is_causal else None, scale)
    lse = torch.nn.functional.pad(lse, (0, -lse.size(2) % 32))
    return out, lse if wants_lse else lse[..., :0], seed, offset


def efficient_backward(grad, query, key, value, bias, out, lse, *rest, scale=None):
    wanted, diagonal = rest[3], 0 if any(rest[4:]) else None
    assert lse.size(2) % 32 == 0
    saved = out, lse[..., : query.size(2), None]
    *grads, scores = _attention_backward(grad, query, key, value, bias, *saved, diagonal, scale)
    return *grads, scores if wanted[3] else None


def cudnn(query, key, value, bias, wants_lse, p=0.0, is_causal=False, debug=False, *, scale=None):
    assert key.size(2) > 1
    out, lse, seed, offset = _attention(query, key, value, bias, 0 if is_causal else None, scale)
    return out, lse[..., None], None, None, query.size(2), key.size(2), seed, offset, None


def cudnn_backward(grad, query, key, value, out, lse, seed, offset, bias, *rest, scale=None):
    diagonal = 0 if rest[-1] else None
    return _attention_backward(grad, query, key, value, bias, out, lse, diagonal, scale)[:3]


def _views(buffer, weights):
    parts = buffer.split([weight.numel() for weight in weights])
    return [part.view_as(weight) for part, weight in zip(parts, weights, strict=True)]


def rnn_flatten(weights, *_):
    return torch.cat([weight.flatten() for weight in weights])


def _rnn(x, weights, stride, hx, cx, mode, _, projected, layers, batch_first, p, train, both):
    assert p == 0 and hx.is_contiguous()
    run = (torch.rnn_relu, torch.rnn_tanh, torch.lstm, torch.gru)[mode]
    has_biases = stride - (projected > 0) == 4
    state = hx if cx is None else (hx, cx)
    return run(x, state, weights, has_biases, layers, 0.0, train, both, batch_first)


def _reserve_of(x):
    return x.flatten().clone().view(torch.uint8)


def rnn(x, weights, stride, buffer, hx, cx, *options):
    """It reads the weights from the buffer. Its reserve suits only this very input."""
    results = _rnn(x, _views(buffer, weights), stride, hx, cx, *options[:8])
    output, hy, cy = (*results, x.new_empty(0))[:3]
    return output.contiguous(), hy, cy, _reserve_of(x), buffer


def rnn_backward(x, weights, stride, buffer, hx, cx, _, *rest):
    grads, options, (reserve, wanted) = rest[:3], rest[3:11], rest[-2:]
    assert torch.equal(reserve, _reserve_of(x))
    reserve.zero_()  # cuDNN overwrites it.
    autograd = torch._C.DispatchKey.AutogradFunctionality
    with torch._C._SetExcludeDispatchKeyGuard(autograd, False), torch.enable_grad():
        given = (x, hx, *([] if cx is None else [cx]), *_views(buffer, weights))
        leaves = [tensor.clone().requires_grad_() for tensor in given]
        states = len(leaves) - len(weights)
        x, hx, cx = (*leaves[:states], None)[:3]
        results = _rnn(x, leaves[states:], stride, hx, cx, *options)
        used = [(y, grad) for y, grad in zip(results, grads, strict=False) if grad is not None]
        outputs, grads = zip(*used, strict=True)
        found = torch.autograd.grad(outputs, leaves, grads, materialize_grads=True)
    return *(*found[:states], None)[:3], list(found[states:]) if wanted[3] else []


def _per_channel(x, *vectors):
    assert x.is_contiguous() or x.movedim(1, -1).is_contiguous()
    return (v if v is None else v.view(-1, *[1] * (x.dim() - 2)) for v in vectors)


def batch_norm_elemt(x, weight, bias, mean, invstd, eps):
    weight, bias, mean, invstd = _per_channel(x, weight, bias, mean, invstd)
    y = (x - mean) * (invstd if weight is None else invstd * weight)
    return y if bias is None else y + bias


def batch_norm_backward_reduce(grad, x, mean, invstd, weight, *wanted):
    assert wanted == (True, False, False)
    dims, (mean,) = [0, *range(2, x.dim())], _per_channel(x, mean)
    return grad.sum(dims), (grad * (x - mean)).sum(dims), None, None


def batch_norm_backward_elemt(grad, x, mean, invstd, weight, sums, products, counts):
    vectors = mean, invstd, weight, sums / counts.sum(), products / counts.sum()
    mean, invstd, weight, shift, slope = _per_channel(x, *vectors)
    centred = grad - shift - (x - mean) * invstd**2 * slope
    return centred * (invstd if weight is None else invstd * weight)


def install() -> torch.library.Library:
    """The kernels last as long as the library that this returns."""
    library = torch.library.Library("aten", "IMPL")
    kernels = {
        "_cudnn_rnn": rnn,
        "_cudnn_rnn_backward": rnn_backward,
        "_cudnn_rnn_flatten_weight": rnn_flatten,
        "batch_norm_elemt": batch_norm_elemt,
        "batch_norm_backward_reduce": batch_norm_backward_reduce,
        "batch_norm_backward_elemt": batch_norm_backward_elemt,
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
