"""Primitives that move elements about, and those that make arrays from nothing."""

import math

import jax.numpy as jnp
from jax import lax

from ... import _planner
from .._graph import Call, rule_for
from .._rows import Array
from .._rule import Piece, Place, Rule, Run, bind, factor
from .pointwise import all_but, everything


def _with_shape(name: str) -> Run:
    """For a primitive that has its result's shape as this parameter."""
    return lambda piece, operands: piece.bind(operands, **{name: piece.shape})


@rule_for("broadcast_in_dim")
def _broadcast(call: Call) -> Rule:
    shape, sizes = call.results[0].shape, call.operands[0].shape
    dims = call.params["broadcast_dimensions"]
    source = {int(to): dim for dim, to in enumerate(dims) if sizes[dim] == shape[to]}
    run = _with_shape("shape")
    factors = [factor(size, [source.get(to)], [to], run) for to, size in enumerate(shape)]
    return Rule(factors, linear=[[0]], is_view=True)


@rule_for("reshape")
def _reshape(call: Call) -> Rule:
    operand = call.operands[0]
    order = call.params["dimensions"] or range(operand.ndim)
    found = _planner.reshape_factors([operand.shape[d] for d in order], call.results[0].shape)
    run = _with_shape("new_sizes")
    factors = [
        factor(size, [Place(int(order[dim]), inner)], [Place(to, to_inner)], run)
        for size, dim, inner, to, to_inner in found
    ]
    return Rule(factors, linear=[[0]], is_view=True, merges=True)


@rule_for("transpose", "squeeze")
def _reorder(call: Call) -> Rule:
    shape = call.operands[0].shape
    if call.eqn.primitive.name == "squeeze":
        order = [dim for dim in range(len(shape)) if dim not in call.params["dimensions"]]
    else:
        order = call.params["permutation"]
    factors = [factor(shape[dim], [dim], [to]) for to, dim in enumerate(order)]
    return Rule(factors, linear=[[0]], is_view=True, merges=True)


@rule_for("rev")
def _reverse(call: Call) -> Rule:
    return Rule(all_but(call, call.params["dimensions"]), linear=[[0]])


# Note [Blocks]
# Along a dimension that is joined, cut or padded, think of the array as blocks of equal length. If
# only entire blocks move, the position inside a block is a factor. That is how the two views of a
# contrastive loss stay split through `concatenate` and `z[:n], z[n:]`.
@rule_for("concatenate")
def _concatenate(call: Call) -> Rule:
    axis = call.params["dimension"]
    block = math.gcd(*(operand.shape[axis] for operand in call.operands))
    along = factor(block, [axis] * len(call.operands), [axis])
    return Rule([*all_but(call, [axis]), along], linear=everything(call))


@rule_for("split")
def _split(call: Call) -> Rule:
    axis, sizes = call.params["axis"], call.params["sizes"]

    def run(piece: Piece, operands: list[Array]) -> list[Array]:
        return piece.bind(operands, sizes=tuple(map(piece.shrink, piece.eqn.params["sizes"])))

    along = factor(math.gcd(*sizes), [axis], [axis] * len(sizes), run)  # See Note [Blocks].
    return Rule([*all_but(call, [axis]), along], linear=[[0]])


@rule_for("slice")
def _slice(call: Call) -> Rule:
    shape = call.operands[0].shape
    starts, limits = call.params["start_indices"], call.params["limit_indices"]
    strides = call.params["strides"] or [1] * len(shape)

    def run(piece: Piece, operands: list[Array]) -> list[Array]:
        names = "start_indices", "limit_indices"
        return piece.bind(
            operands, **{name: piece.shrink_at(piece.eqn.params[name], piece.dim) for name in names}
        )

    def run_strided(piece: Piece, operands: list[Array]) -> list[Array]:
        ends = list(piece.eqn.params["limit_indices"])
        ends[piece.dim] = operands[0].shape[piece.dim]
        return piece.bind(operands, limit_indices=tuple(ends))

    factors = []
    for dim, (size, start, limit, stride) in enumerate(
        zip(shape, starts, limits, strides, strict=True)
    ):
        if stride == 1:  # See Note [Blocks].
            factors.append(factor(math.gcd(size, start, limit), [dim], [dim], run))
        elif start < stride and call.results[0].shape[dim] * stride == size:
            factors.append(factor(size // stride, [Place(dim, int(stride))], [dim], run_strided))
    return Rule(factors, linear=[[0]])


@rule_for("pad")
def _pad(call: Call) -> Rule:
    config = call.params["padding_config"]

    def run(piece: Piece, operands: list[Array]) -> list[Array]:
        padding = list(piece.eqn.params["padding_config"])
        low, high, _ = padding[piece.dim]
        padding[piece.dim] = piece.shrink(low), piece.shrink(high), 0
        return piece.bind(operands, padding_config=tuple(padding))

    factors = []
    for dim, (low, high, interior) in enumerate(config):
        size = call.operands[0].shape[dim]
        if interior == 0:  # See Note [Blocks].
            factors.append(factor(math.gcd(size, low, high), [dim, None], [dim], run))
        elif low >= 0 and high >= 0 and low + high == interior:  # The gradient of x[low::stride].
            factors.append(factor(size, [dim, None], [Place(dim, int(interior) + 1)]))
    return Rule(factors, linear=everything(call))


@rule_for("tile")
def _tile(call: Call) -> Rule:
    return Rule(
        [factor(n, [dim], [dim]) for dim, n in enumerate(call.operands[0].shape)], linear=[[0]]
    )


@rule_for("stack")
def _stack(call: Call) -> Rule:
    axis, count = call.params["axis"], len(call.operands)
    sizes = enumerate(call.operands[0].shape)
    factors = [factor(size, [dim] * count, [dim + (dim >= axis)]) for dim, size in sizes]
    return Rule(factors, linear=everything(call))


@rule_for("unstack")
def _unstack(call: Call) -> Rule:
    axis, count = call.params["axis"], len(call.results)
    sizes = enumerate(call.results[0].shape if count else ())
    return Rule([factor(n, [dim + (dim >= axis)], [dim] * count) for dim, n in sizes], linear=[[0]])


@rule_for("iota")
def _iota(call: Call) -> Rule:
    shape, counted = call.results[0].shape, call.params["dimension"]

    def run(piece: Piece, operands: list[Array]) -> list[Array]:
        (local,) = bind(piece.eqn, operands, shape=piece.shape)
        if not piece.cuts(counted):
            return [local]
        counts = piece.positions(counted).astype(local.dtype)
        others = [dim for dim in range(len(shape)) if dim != counted]
        return [jnp.zeros_like(local) + lax.expand_dims(counts, others)]

    return Rule([factor(size, [], [dim], run) for dim, size in enumerate(shape)])
