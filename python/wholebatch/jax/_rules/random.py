"""Random keys and draws. A micro-batch gets the very numbers that the whole draw has there."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import threefry2x32_p

from .._graph import Call, rule_for
from .._rows import Array, Aval, positions, varying_like
from .._rule import Piece, Rule, factor
from .pointwise import aligned

#: XLA holds the two words of each counter, and their state between rounds.
_WORKSPACE_PER_DRAW = 16


def _is_threefry(aval: Aval) -> bool:
    """Under other generators, such as "rbg", what one key of an array gives depends on the rest."""
    return jnp.issubdtype(aval.dtype, jax.dtypes.prng_key) and str(aval.dtype) == "key<fry>"


@rule_for("random_wrap", "random_unwrap", "random_clone")
def _rename(call: Call) -> Rule:
    return Rule(aligned(call, range(min(call.operands[0].ndim, call.results[0].ndim))))


@rule_for("random_seed", "random_split", "random_fold_in", "random_gamma")
def _for_each_key(call: Call) -> Rule:
    if not any(map(_is_threefry, call.operands + call.results)):
        return Rule()
    return Rule(aligned(call, range(max(operand.ndim for operand in call.operands))))


def counters(piece: Piece, first: int) -> tuple[Array, Array]:
    """The high and low words of each element's index in the whole draw.

    The dimensions before `first` are those of the keys, which each count from zero.
    """
    shape, local = piece.whole.shape, piece.shape
    high = low = jnp.zeros(local, np.uint32)
    for dim in range(first, len(shape)):
        if dim == piece.layout.dim:
            index = positions(shape[dim], piece.layout, piece.rows, np.uint32)
        else:
            index = lax.iota(np.uint32, shape[dim])
        index = lax.broadcast_in_dim(index, local, [dim])
        stride_high, stride_low = map(np.uint32, divmod(math.prod(shape[dim + 1 :]), 1 << 32))
        term = index * stride_low
        low = low + term
        if math.prod(shape[first:]) > 1 << 32:
            carry = (low < term).astype(np.uint32)
            high = high + index * stride_high + lax.mulhi(index, stride_low) + carry
    return high, low


def _draw(piece: Piece, operands: list[Array]) -> list[Array]:
    """With partitionable threefry, an element is a hash of the key and of its own index."""
    (keys,) = operands
    words = jax.random.key_data(keys)
    halves = (lax.broadcast_in_dim(words[..., i], piece.shape, range(keys.ndim)) for i in range(2))
    indices = (varying_like(jax.typeof(words), word) for word in counters(piece, keys.ndim))
    high, low = (varying_like(piece.whole, word) for word in threefry2x32_p.bind(*halves, *indices))
    dtype = piece.whole.dtype
    if dtype.itemsize == 8:
        return [high.astype(dtype) << np.array(32, dtype) | low.astype(dtype)]
    return [(high ^ low).astype(dtype)]


@rule_for("random_bits")
def _bits(call: Call) -> Rule:
    (keys,), (bits,) = call.operands, call.results
    if not _is_threefry(keys):
        return Rule()
    factors = aligned(call, range(keys.ndim))
    if call.eqn.ctx.threefry_partitionable:
        factors += [factor(bits.shape[d], [None], [d], _draw) for d in range(keys.ndim, bits.ndim)]
    return Rule(factors, flops=100.0 * bits.size, workspace=_WORKSPACE_PER_DRAW * bits.size)
