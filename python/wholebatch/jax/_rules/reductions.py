"""Primitives that work along some dimensions, and treat the others alike."""

from .._graph import Call, rule_for
from .._rows import total_bytes
from .._rule import Combiner, Factor, Rule, factor
from .pointwise import aligned, all_but

_COMBINERS = {
    "reduce_sum": Combiner.SUM,
    "reduce_prod": Combiner.PRODUCT,
    "reduce_max": Combiner.MAX,
    "reduce_min": Combiner.MIN,
    "reduce_and": Combiner.AND,
    "reduce_or": Combiner.OR,
    "reduce_xor": Combiner.XOR,
}


def _kept(call: Call) -> list[Factor]:
    """The dimensions that a reduction leaves. Its other operands, if any, are scalars."""
    shape = call.operands[0].shape
    axes = call.params["axes"] if "axes" in call.params else call.params["dimensions"]
    return [
        factor(
            shape[dim], [dim if a.ndim else None for a in call.operands], [to] * len(call.results)
        )
        for to, dim in enumerate(dim for dim in range(len(shape)) if dim not in axes)
    ]


@rule_for(*_COMBINERS)
def _combined(call: Call) -> Rule:
    combiner = _COMBINERS[call.eqn.primitive.name]
    reduced = [factor(call.operands[0].shape[dim], [dim], [None]) for dim in call.params["axes"]]
    return Rule(_kept(call) + reduced, [combiner], linear=[[0]] if combiner is Combiner.SUM else [])


@rule_for("argmax", "argmin", "reduce")
def _uncombined(call: Call) -> Rule:
    return Rule(_kept(call))


@rule_for("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp", "top_k")
def _along_axis(call: Call) -> Rule:
    return Rule(all_but(call, [call.params["axis"] % call.operands[0].ndim]))


@rule_for("sort")
def _sort(call: Call) -> Rule:
    return Rule(all_but(call, [call.params["dimension"]]))


@rule_for("fft")
def _fft(call: Call) -> Rule:
    leading = range(call.results[0].ndim - len(call.params["fft_lengths"]))
    return Rule(aligned(call, leading), workspace=total_bytes(call.results[0]))


@rule_for(
    "reduce_window",
    "reduce_window_sum",
    "reduce_window_max",
    "reduce_window_min",
    "select_and_scatter_add",
    "select_and_gather_add",
)
def _window(call: Call) -> Rule:
    names = ("window_dimensions", "window_strides", "base_dilation", "window_dilation")
    dims = [
        dim
        for dim, padding in enumerate(call.params["padding"])
        if not any(padding) and all(call.params[n][dim] == 1 for n in names if n in call.params)
    ]
    return Rule(aligned(call, dims))
