"""Samples for the rules and lowerings that PyTorch's OpInfos do not reach."""

from collections.abc import Iterator
from functools import partial

import gpu_stand_ins
import torch
import torch.nn.functional as F
from torch import Tensor

from wholebatch._check import Case

aten = torch.ops.aten
Samples = Iterator[tuple[str, Case]]


def real(*shape: int, dtype: torch.dtype = torch.float64) -> Tensor:
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def integers(high: int, *shape: int) -> Tensor:
    return torch.randint(high, shape)


def case(function, *args, reference=None, **kwargs) -> Case:
    return Case(function, args, kwargs, reference)


def ctc_arguments() -> tuple[Tensor, ...]:
    lengths = torch.tensor([8, 7, 8, 6, 7]), torch.tensor([3, 1, 2, 1, 1])
    return real(8, 5, 4), 1 + integers(3, 5, 3), *lengths


def batched(name: str) -> list[Case]:
    """For an OpInfo whose own samples have a batch of one, or in some other way none to split."""
    return {
        "nn.functional.pixel_shuffle": [case(F.pixel_shuffle, real(5, 4, 3, 2), 2)],
        "nn.functional.pixel_unshuffle": [case(F.pixel_unshuffle, real(5, 3, 4, 2), 2)],
        "nn.functional.ctc_loss": [case(F.ctc_loss, *ctc_arguments())],
        "permute": [case(torch.permute, real(5, 3, 2), (2, 0, 1))],
        "index_put": [case(aten.index_put, real(5, 3), [None, torch.tensor([2, 0])], real(5, 2))],
    }.get(name, [])


def factories() -> Samples:
    large = 5, 8192  # A smaller result is made at once.
    x = torch.randn(large, dtype=torch.float64)
    makers = {
        "empty": lambda x: torch.empty(large, dtype=x.dtype),
        "empty_strided": lambda x: torch.empty_strided(large, (1, 5), dtype=x.dtype),
        "empty_permuted": lambda x: torch.empty_permuted(large, (1, 0), dtype=x.dtype),
        "empty_like": torch.empty_like,
        "new_empty": lambda x: x.new_empty(large),
        "new_empty_strided": lambda x: x.new_empty_strided(large, (1, 5)),
    }
    for name, make in makers.items():
        yield (
            name,
            case(
                lambda x, make: make(x).index_fill_(1, torch.tensor(1), 1)[:, 1] * x[:, 0], x, make
            ),
        )
    for name, args in {"zeros": (), "ones": (), "full": (3.0,)}.items():
        yield (
            name,
            case(
                lambda x, make, args: make(large, *args, dtype=x.dtype) + x,
                x,
                getattr(torch, name),
                args,
            ),
        )
        yield (
            f"new_{name}",
            case(
                lambda x, make, args: make(x, large, *args) + x,
                x,
                getattr(Tensor, f"new_{name}"),
                args,
            ),
        )
    yield "eye", case(lambda x: torch.eye(5, 8192, dtype=x.dtype) + x, x)
    yield "eye", case(lambda x: torch.eye(200, dtype=x.dtype) * x, real(200, 1))
    yield "fill_", case(lambda x, value: x.clone().fill_(value) * x, real(5, 3), real())
    yield "fill", case(lambda x, value: aten.fill(x, value) * x, real(5, 3), real())
    yield "lift_fresh_copy", case(aten.lift_fresh_copy, real(5, 3).detach())


def shifts() -> Samples:
    for name in ("__lshift__", "__rshift__", "__ilshift__", "__irshift__"):
        yield name, case(getattr(Tensor, name), integers(99, 5, 3), integers(3, 3))


def indexing() -> Samples:
    rows = torch.arange(5)

    def put(x, values, indices, accumulate):
        return x.clone().index_put_(indices(), values, accumulate)

    labels = integers(3, 5)
    yield "index by a counter", case(lambda x, y: x[torch.arange(5), y], real(5, 3, 4), labels)
    yield (
        "index by a counter",
        case(lambda x, y: x[rows[:, None], y], real(5, 3), integers(3, 5, 4)),
    )
    yield "index by two counters", case(lambda x: x[rows, rows], real(5, 5))
    yield "index by two counters", case(lambda x: x[rows[:, None], rows], real(5, 5))
    yield "index by a short counter", case(lambda x: x[rows[:3], labels[:3]], real(5, 3))
    for x, dim in ((real(5, 3), 0), (real(3, 5), -1), (real(7, 3), 0)):
        yield "index_select by a counter", case(lambda x, dim: x.index_select(dim, rows), x, dim)
    yield "index apart", case(lambda x, y: x[y, :, y], real(3, 4, 3, 2), integers(3, 5, 2))
    yield "_unsafe_index", case(lambda x, y: aten._unsafe_index(x, [None, y]), real(4, 3), labels)
    for accumulate in (False, True):
        yield "index_put", case(put, real(5, 3), real(5), lambda: (rows, labels), accumulate)
        yield "index_put", case(put, real(5, 5), real(5), lambda: (rows, rows), accumulate)
    yield (
        "index_put",
        case(lambda x, y, v: x.index_put((y,), v, True), real(3, 4), labels, real(5, 4)),
    )
    yield (
        "index_put by a mask",
        case(lambda x, mask: x.index_put((mask,), x.new_tensor(2)), real(5, 3, 2), real(5, 3) > 0),
    )
    for op in (aten._index_put_impl_, aten._unsafe_index_put):
        x, two = real(5, 3).detach(), torch.tensor(2.0, dtype=torch.float64)
        yield str(op), case(op, x, [labels], real(5, 3).detach(), True)
        yield str(op), case(op, x, [x > 0], two)
    yield "put", case(torch.put, real(4, 3), integers(12, 5, 3), real(5, 3), True)
    yield "index_add", case(torch.index_add, real(3, 4), 0, labels, real(5, 4), alpha=2)
    yield "scatter_add", case(torch.scatter_add, real(3, 4), 0, integers(3, 5, 4), real(5, 4))
    for include_self in (False, True):
        operands = real(3, 4), 0, integers(3, 5, 4), real(5, 4), "sum"
        yield "scatter_reduce", case(torch.scatter_reduce, *operands, include_self=include_self)
    yield (
        "searchsorted",
        case(torch.searchsorted, real(5, 4).detach().sort()[0], real(5, 3).detach()),
    )
    yield "histc", case(torch.histc, real(5, 3).detach(), 4, -1, 1)


def blocks() -> Samples:
    def halves(x, y):
        first, second, third = torch.cat([x, y, x * y]).tanh()[:].split(5)
        joined = torch.cat([first, second]).sin()
        return joined[:5] * joined[5:] + third

    yield "diag", case(lambda x, y: (x @ y.t()).diag(), real(5, 3), real(5, 3))
    yield "slices of a cat", case(halves, real(5, 3), real(5, 3))
    yield (
        "cat of unequal blocks",
        case(lambda x: torch.cat([x, x.repeat(2, 1).sin()])[5:], real(5, 3)),
    )
    yield "mean of the batch", case(lambda x: x.mean(0), real(5, 3))
    for name in ("var", "std", "var_mean", "std_mean"):
        yield name, case(getattr(torch, name), real(5, 3, 4), (0, 2), keepdim=True)
    for order in (0, 1, 2, 2.5, -1, float("inf"), -float("inf")):
        yield "vector_norm", case(torch.linalg.vector_norm, real(5, 3), order, 0)
    yield "norm", case(aten.norm.ScalarOpt_dim, real(5, 3), 3, [0])
    for op in (aten._is_all_true, aten._is_any_true):
        yield str(op), case(op, real(5, 3) > 0)
    yield "_euclidean_dist", case(aten._euclidean_dist, real(3, 5, 4), real(3, 3, 4))


def losses() -> Samples:
    for reduction in ("none", "mean", "sum"):
        for name in ("mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss"):
            yield name, case(getattr(F, name), real(5, 3), real(5, 3).detach(), reduction=reduction)
        chances = torch.rand(2, 5, 3, dtype=torch.float64)
        for loss in (F.binary_cross_entropy, F.binary_cross_entropy_with_logits):
            yield (
                loss.__name__,
                case(loss, chances[0].requires_grad_(), chances[1], reduction=reduction),
            )
        weight = torch.rand(3, dtype=torch.float64)
        for rest in ((), (2, 3)):
            yield (
                "nll_loss",
                case(
                    F.nll_loss,
                    real(5, 3, *rest),
                    integers(3, 5, *rest),
                    weight,
                    ignore_index=1,
                    reduction=reduction,
                ),
            )
        yield "ctc_loss", case(F.ctc_loss, *ctc_arguments(), reduction=reduction)
        yield (
            "multi_margin_loss",
            case(F.multi_margin_loss, real(5, 3), integers(3, 5), reduction=reduction),
        )
        yield (
            "multilabel_margin_loss",
            case(F.multilabel_margin_loss, real(5, 3), integers(4, 5, 3) - 1, reduction=reduction),
        )


def ragged() -> Samples:
    scores, targets, lengths, counts = ctc_arguments()
    flat = targets[torch.arange(3) < counts[:, None]]
    yield "ctc_loss", case(lambda x: F.ctc_loss(x, flat, lengths, counts), scores)
    yield "ctc_loss", case(lambda x: F.ctc_loss(x, flat, lengths.tolist(), counts.tolist()), scores)
    for weight in (real(4, 2), real(4, 2).detach()):
        bags = partial(F.embedding_bag, weight=weight, mode="sum")
        yield (
            "embedding_bag",
            case(
                lambda x, w, bags: bags(x, per_sample_weights=w),
                integers(4, 5, 3),
                real(5, 3),
                bags,
            ),
        )
        yield "embedding_bag", case(F.embedding_bag, integers(4, 5, 3), weight)
    sizes = torch.tensor([2, 0, 3])
    yield (
        "segment_reduce",
        case(lambda x: torch.segment_reduce(x, "sum", lengths=sizes), real(5, 3)),
    )
    sparse = torch.randn(4, 5, dtype=torch.float64).relu().to_sparse()
    yield "sparse.mm", case(lambda x: torch.sparse.mm(sparse, x) + sparse @ x, real(5, 3))
    yield (
        "addmm",
        case(lambda x, y: torch.addmm(y, sparse, x, beta=2, alpha=3), real(5, 3), real(4, 3)),
    )
    mask = torch.arange(15).view(5, 3) % 4 == 0
    yield (
        "masked_scatter",
        case(lambda x: x.masked_scatter(mask, x.masked_select(mask).sin()), real(5, 3)),
    )
    yield "mask", case(lambda x: x[mask], real(5, 3))
    yield "nonzero", case(torch.nonzero, real(5, 3).detach().relu())
    index = integers(5, 4, 3)
    yield "scatter", case(lambda x: x.scatter(0, index, 2.0), real(5, 3))
    yield "scatter_reduce", case(lambda x: x.scatter_reduce(0, index, x.sin(), "mean"), real(5, 3))
    ends = torch.tensor([4, 4, 8], dtype=torch.int32)
    for left, right in (((8, 4), (3, 4, 4)), ((4, 8), (8, 4)), ((3, 4, 4), (4, 8))):
        operands = torch.randn(left, dtype=torch.float32), torch.randn(right, dtype=torch.float32)
        yield "_grouped_mm", case(lambda a, b: torch._grouped_mm(a, b, ends), *operands)


def layers() -> Samples:
    statistics = torch.zeros(3, dtype=torch.float64), torch.ones(3, dtype=torch.float64)
    for training in (False, True):
        yield (
            "batch_norm",
            case(F.batch_norm, real(5, 3, 4), *statistics, real(3), real(3), training),
        )
    yield "instance_norm", case(F.instance_norm, real(5, 3, 4), *statistics, real(3), real(3))
    yield "affine_grid", case(F.affine_grid, real(5, 2, 3), [5, 1, 3, 4], align_corners=False)
    yield "embedding", case(F.embedding, integers(4, 5, 3), real(4, 2), padding_idx=1)
    yield "layer_norm", case(F.layer_norm, real(3, 5, 4), [4], real(4), real(4))
    for dims in (1, 2, 3):
        x = real(3, 2, *[3] * dims)
        for mode in ("reflect", "replicate"):
            yield "pad", case(F.pad, x, [1, 2] * dims, mode)
        for mode in ("nearest", "nearest-exact", ("linear", "bilinear", "trilinear")[dims - 1]):
            yield "interpolate", case(F.interpolate, x, 4, mode=mode)
    for mode in ("bilinear", "bicubic", "lanczos")[: 2 + hasattr(aten, "_upsample_lanczos2d_aa")]:
        yield "interpolate", case(F.interpolate, real(3, 2, 4, 4), 3, mode=mode, antialias=True)
    if torch.backends.mkldnn.is_available() and torch.get_default_device().type == "cpu":
        weights = [real(*shape, dtype=torch.float32) for shape in ((8, 3), (8, 2), (8,), (8,))]
        state = [real(1, 5, 2, dtype=torch.float32) for _ in "hc"]
        x = real(4, 5, 3, dtype=torch.float32)
        yield (
            "mkldnn_rnn_layer",
            case(torch.lstm, x, state, weights, True, 1, 0.0, True, False, False),
        )


def draws() -> Samples:
    x = torch.rand(5, 3, dtype=torch.float64)
    for name, args in {
        "bernoulli_": (0.3,),
        "uniform_": (),
        "normal_": (),
        "exponential_": (),
        "random_": (9,),
    }.items():
        yield (
            name,
            case(lambda x, draw, args: draw(x.t().clone(), *args), x, getattr(Tensor, name), args),
        )
    for draw in (torch.rand_like, torch.randn_like, torch.bernoulli):
        yield draw.__name__, case(draw, x)
    yield "randint_like", case(torch.randint_like, x, 9)
    yield "bernoulli", case(aten.bernoulli.p, x, 0.3)
    yield "bernoulli", case(lambda x: torch.empty_like(x).bernoulli_(x), x)
    for mean, deviation in ((x, 2.0), (1.0, x), (x, x)):
        yield "normal", case(torch.normal, mean, deviation)
    yield "multinomial", case(torch.multinomial, x, 2)
    yield "native_dropout", case(torch.native_dropout, real(5, 3), 0.3, True)
    for training in (False, True):
        yield "rrelu", case(F.rrelu, real(5, 3), training=training)


def gpu_layers() -> Samples:
    statistics = torch.zeros(3, dtype=torch.float64), torch.ones(3, dtype=torch.float64)
    for op in (aten.cudnn_batch_norm, aten.miopen_batch_norm):
        for training in (False, True):
            args = real(5, 3, 4), real(3), real(3), *statistics, training, 0.1, 1e-5
            yield (
                str(op),
                case(
                    lambda *args, op=op: op(*args)[0],
                    *args,
                    reference=lambda *args: torch.native_batch_norm(*args)[0],
                ),
            )
    sample = partial(F.grid_sample, align_corners=True)
    yield (
        "cudnn_grid_sampler",
        case(aten.cudnn_grid_sampler, real(5, 2, 3, 3), real(5, 3, 2, 2), reference=sample),
    )

    def rms_backward(grad, x, weight):
        rstd = (x.square().mean((1, 2), keepdim=True) + 0.1).rsqrt()
        return aten._fused_rms_norm_backward(grad, x, [3, 4], rstd, weight, [True, True])

    def rms_gradients(grad, x, weight):
        leaves = [tensor.detach().requires_grad_() for tensor in (x, weight)]
        return torch.autograd.grad(F.rms_norm(leaves[0], [3, 4], leaves[1], 0.1), leaves, grad)

    args = [real(*shape).detach() for shape in ((5, 3, 4), (5, 3, 4), (3, 4))]
    yield "_fused_rms_norm_backward", case(rms_backward, *args, reference=rms_gradients)


def across_barriers(x: Tensor) -> Tensor:
    """A read and a batch statistic, so that the backward runs in another sweep than the forward."""
    return x * x.mean(0) * x.sum().item()


def attention() -> Samples:
    def attend(op, *args, **kwargs):
        return across_barriers(op(*args, **kwargs)[0])

    def by_definition(op, query, key, value, bias=None, *_, is_causal, scale, dropout_p):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            output = F.scaled_dot_product_attention(
                query, key, value, bias, is_causal=is_causal, scale=scale, enable_gqa=True
            )
        return across_barriers(output)

    for rate in (0.0, 0.4):
        qkv = [real(3, heads, 5, 2) for heads in (6, 3, 3)]
        variants = [
            (aten._scaled_dot_product_flash_attention, (), True, None),
            (aten._scaled_dot_product_efficient_attention, (real(3, 6, 5, 5), True), False, 0.3),
            (aten._scaled_dot_product_efficient_attention, (None, True), True, None),
            (aten._scaled_dot_product_cudnn_attention, (real(5, 5).detach(), True), False, None),
            (aten._scaled_dot_product_cudnn_attention, (None, True), True, None),
        ]
        if rate == 0:  # PyTorch 2.11 has no OpInfo for this one.
            variants.append((aten._scaled_dot_product_flash_attention_for_cpu, (), True, 0.3))
        for op, rest, is_causal, scale in variants:
            options = {"dropout_p": rate, "is_causal": is_causal, "scale": scale}
            yield str(op), case(attend, op, *qkv, *rest, reference=by_definition, **options)
    op, mask = aten._scaled_dot_product_flash_attention_for_cpu, real(3, 1, 5, 5).detach()
    yield str(op), case(attend, op, *qkv, is_causal=True, attn_mask=mask)


def cudnn_rnn(layer: torch.nn.RNNBase, x: Tensor, state: list[Tensor], weights: list[Tensor]):
    """The call that the layer makes on CUDA."""
    mode = ("RNN_RELU", "RNN_TANH", "LSTM", "GRU").index(layer.mode)
    sizes = layer.hidden_size, layer.proj_size, layer.num_layers
    hx, cx = [*state, None][:2]
    stride = len(layer.all_weights[0])
    options = layer.batch_first, layer.dropout, True, layer.bidirectional
    return aten._cudnn_rnn(x, weights, stride, None, hx, cx, mode, *sizes, *options, [], None)


def gpu_recurrent() -> Samples:
    def lowered(layer, x, state, weights):
        return cudnn_rnn(layer, x, state, weights)[: 1 + len(state)]

    def on_the_cpu(layer, x, state, weights):
        options = layer.bias, layer.num_layers, 0.0, True, layer.bidirectional, layer.batch_first
        run = getattr(torch, layer.mode.lower())
        return run(x, state if layer.mode == "LSTM" else state[0], weights, *options)

    nn = torch.nn
    for layer in (
        nn.LSTM(2, 3, num_layers=2, bidirectional=True, proj_size=2),
        nn.LSTM(2, 3, num_layers=2, dropout=0.4, bias=False),
        nn.GRU(2, 3, num_layers=2, bidirectional=True, batch_first=True),
        nn.RNN(2, 3, nonlinearity="relu"),
        nn.RNN(2, 3, bias=False),
    ):
        x = real(5, 3, 2) if layer.batch_first else real(3, 5, 2)
        widths = (layer.proj_size or 3, 3) if layer.mode == "LSTM" else (3,)
        state = [real(len(layer.all_weights), 5, width) for width in widths]
        weights = [real(*weight.shape) for weight in layer.parameters()]
        sample = case(
            partial(lowered, layer), x, state, weights, reference=partial(on_the_cpu, layer)
        )
        yield f"_cudnn_rnn {layer}", sample

    def fused(op, x, state, weights):
        gates = x @ weights[0].t(), state[0] @ weights[1].t()
        return op(*gates, state[-1], *weights[2:])[: len(state)]

    def unfused(op, x, state, weights):
        return (
            torch.lstm_cell(x, state, *weights)
            if len(state) == 2
            else torch.gru_cell(x, *state, *weights)
        )

    for op, states, width in (
        (aten._thnn_fused_lstm_cell, 2, 12),
        (aten._thnn_fused_gru_cell, 1, 9),
    ):
        weights = [real(width, 2), real(width, 3), real(width), real(width)]
        state = [real(5, 3) for _ in range(states)]
        yield str(op), case(fused, op, real(5, 2), state, weights, reference=unfused)


def assertions() -> Samples:
    """Calls whose gradients take no kernel that would check the indices."""
    x, index, source = real(5, 3), integers(3, 5, 2), real(5, 2).detach()
    yield "index_add", case(torch.index_add, x, 1, index[0], source)
    yield "index_copy", case(torch.index_copy, x, 1, torch.tensor([2, 0]), source)
    yield "scatter_add", case(torch.scatter_add, x, 1, index, source)
    yield "scatter_reduce", case(torch.scatter_reduce, x, 1, index, source, "sum")
    yield "put", case(torch.put, x, index, source, accumulate=True)
    yield "masked_scatter", case(torch.masked_scatter, x, x > 1, real(15).detach())
    yield "embedding", Case(F.embedding, (index, x), {"sparse": True}, highest_order=1)


def cases() -> Samples:
    for family in (factories, shifts, indexing, blocks, losses, ragged, layers, draws, assertions):
        yield from family()
    library = gpu_stand_ins.install()
    # On a GPU, attention takes no float64 and cuDNN wants contiguous operands. See tests/cuda.
    is_cpu = torch.get_default_device().type == "cpu"
    for family in (gpu_layers, attention, gpu_recurrent) if is_cpu else ():
        for name, sample in family():
            sample.highest_order = 1  # These kernels have no second derivative.
            yield name, sample
    del library
