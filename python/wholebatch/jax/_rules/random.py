"""Random keys and draws. A micro-batch gets the very numbers that the whole draw has there."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._compat import is_partitionable
from .._graph import Call, rule_for
from .._rows import Array, Aval, varying_like
from .._rule import Piece, Rule, factor
from .pointwise import aligned

#: The constants of Threefry-2x32.
_PARITY = np.uint32(0x1BD11BDA)
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)


def _is_threefry(aval: Aval) -> bool:
    """Under other generators, such as "rbg", what one key of an array gives depends on the rest."""
    return jnp.issubdtype(aval.dtype, jax.dtypes.prng_key) and str(aval.dtype) == "key<fry>"


@rule_for("random_wrap", "random_unwrap", "random_clone")
def _rename(call: Call) -> Rule:
    return Rule(aligned(call, range(min(call.operands[0].ndim, call.results[0].ndim))))


@rule_for("random_seed", "random_split", "random_fold_in")
def _for_each_key(call: Call) -> Rule:
    if not any(map(_is_threefry, call.operands + call.results)):
        return Rule()
    return Rule(aligned(call, range(max(operand.ndim for operand in call.operands))))


@rule_for("random_gamma", "random_poisson")
def _by_rejection(call: Call) -> Rule:
    # Each key is split over the dimensions that follow its own, so those must stay whole.
    keys = call.operands[0]
    return Rule(aligned(call, range(keys.ndim) if _is_threefry(keys) else ()))


def _high_word(a: Array, b: Array) -> Array:
    """Of the product of two words. JAX 0.10.0 has no `lax.mulhi`."""
    half, mask = np.uint32(16), np.uint32(0xFFFF)
    middle = (a >> half) * (b & mask) + ((a & mask) * (b & mask) >> half)
    other = (a & mask) * (b >> half) + (middle & mask)
    return (a >> half) * (b >> half) + (middle >> half) + (other >> half)


def counters(piece: Piece, first: int) -> tuple[Array, Array]:
    """The high and low words of each element's index in the whole draw.

    The dimensions before `first` are those of the keys, which each count from zero.
    """
    shape, local = piece.whole.shape, piece.shape
    high = low = jnp.zeros(local, np.uint32)
    for dim in range(first, len(shape)):
        index = lax.broadcast_in_dim(piece.positions(dim), local, [dim])
        stride_high, stride_low = map(np.uint32, divmod(math.prod(shape[dim + 1 :]), 1 << 32))
        term = index * stride_low
        low = low + term
        if math.prod(shape[first:]) > 1 << 32:
            carry = (low < term).astype(np.uint32)
            high = high + index * stride_high + _high_word(index, stride_low) + carry
    return high, low


def _threefry(key: list[Array], counter: tuple[Array, Array]) -> tuple[Array, Array]:
    """JAX's `threefry2x32`, written out. On a CPU that primitive is a loop over five arrays of the
    draw's size, whereas XLA fuses these 20 rounds into what reads them."""
    schedule = *key, key[0] ^ key[1] ^ _PARITY
    high, low = counter[0] + key[0], counter[1] + key[1]
    for turn in range(1, 6):
        for bits in map(np.uint32, _ROTATIONS[(turn - 1) % 2]):
            high = high + low
            low = (low << bits | low >> (32 - bits)) ^ high
        high = high + schedule[turn % 3]
        low = low + (schedule[(turn + 1) % 3] + np.uint32(turn))
    return high, low


def _draw(piece: Piece, operands: list[Array]) -> list[Array]:
    """With partitionable threefry, an element is a hash of the key and of its own index.

    A hash has two words. A draw that needs more, for several results, splits the key first.
    """
    (keys,), whole = operands, piece.whole
    data = jax.random.key_data(keys)
    spread = range(keys.ndim, whole.ndim) if keys.ndim else ()
    key = [lax.expand_dims(data[..., half], spread) for half in range(2)]
    dtype, counter = whole.dtype, counters(piece, keys.ndim)
    count = len(piece.eqn.outvars) * (2 if dtype.itemsize == 8 else 1)
    subkeys = [key]
    if count > 2:
        subkeys = [list(_threefry(key, (np.uint32(0), np.uint32(i)))) for i in range(count // 2)]
    words = [varying_like(whole, word) for each in subkeys for word in _threefry(each, counter)]
    if any(whole.sharding.spec):
        words = jax.sharding.reshard(words, whole.sharding)
    if dtype.itemsize == 8:
        pairs = zip(words[::2], words[1::2], strict=True)
        return [
            high.astype(dtype) << np.array(32, dtype) | low.astype(dtype) for high, low in pairs
        ]
    return [word.astype(dtype) for word in (words if count > 1 else [words[0] ^ words[1]])]


@rule_for("random_bits")
def _bits(call: Call) -> Rule:
    (keys,), bits, count = call.operands, call.results[0], len(call.results)
    if not _is_threefry(keys):
        return Rule()
    factors = aligned(call, range(keys.ndim))
    if is_partitionable(call.eqn):
        drawn = range(keys.ndim, bits.ndim)
        factors += [factor(bits.shape[dim], [None], [dim] * count, _draw) for dim in drawn]
    return Rule(factors, flops=100.0 * bits.size * count)
