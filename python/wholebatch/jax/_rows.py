"""Taking a micro-batch out of a whole array, and putting it back."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

#: An array, a tracer or a constant of a jaxpr, and the type of one.
Array: TypeAlias = Any
Aval: TypeAlias = Any
#: A function from arrays to arrays, as a jaxpr is.
Flat = Callable[..., list[Array]]


class Layout(NamedTuple):
    """Where an axis lies: dimension `dim` has the size `outer * rows * inner`."""

    dim: int
    rows: int
    inner: int = 1

    def outer(self, shape: Sequence[int]) -> int:
        return shape[self.dim] // (self.rows * self.inner)

    def unfolded(self, shape: Sequence[int], rows: int) -> tuple[int, ...]:
        """The whole `shape` with an outer dimension of its own, and only so many rows."""
        return (*shape[: self.dim], self.outer(shape), rows * self.inner, *shape[self.dim + 1 :])

    def piece(self, shape: Sequence[int], rows: int) -> tuple[int, ...]:
        """The whole `shape` with only so many rows."""
        return (*shape[: self.dim], shape[self.dim] // self.rows * rows, *shape[self.dim + 1 :])


class Rows(NamedTuple):
    """A micro-batch. Its start is known only when the sweep runs."""

    start: Array
    size: int


def to_layout(fields: tuple[int, int, int] | None) -> Layout | None:
    return None if fields is None else Layout(*fields)


def item_bytes(aval: Aval) -> int:
    return int(aval.dtype.itemsize) if isinstance(aval, jax.core.ShapedArray) else 0


def shape_of(aval: Aval) -> tuple[int, ...]:
    """Tokens and references take no memory of their own, and have no batch."""
    return tuple(aval.shape) if isinstance(aval, jax.core.ShapedArray) else ()


def total_bytes(aval: Aval) -> int:
    return math.prod(shape_of(aval)) * item_bytes(aval)


def take_rows(whole: Array, layout: Layout, rows: Rows) -> Array:
    shape, axis = whole.shape, layout.dim
    if layout.outer(shape) > 1:
        whole, axis = lax.reshape(whole, layout.unfolded(shape, layout.rows)), axis + 1
    start, size = rows.start * layout.inner, rows.size * layout.inner
    piece = lax.dynamic_slice_in_dim(whole, start, size, axis, allow_negative_indices=False)
    return lax.reshape(piece, layout.piece(shape, rows.size))


def store_type(aval: Aval, layout: Layout) -> Aval:
    """The type of the array that `put_rows` fills. A reshape makes it the whole value."""
    if layout.outer(aval.shape) == 1:
        return aval
    spec = list(aval.sharding.spec)
    spec.insert(layout.dim, None)
    sharding = aval.sharding.update(spec=jax.P(*spec))
    return aval.update(shape=layout.unfolded(aval.shape, layout.rows), sharding=sharding)


def put_rows(store: Array, aval: Aval, layout: Layout, rows: Rows, piece: Array) -> Array:
    axis = layout.dim
    if layout.outer(aval.shape) > 1:
        piece, axis = lax.reshape(piece, layout.unfolded(aval.shape, rows.size)), axis + 1
    start = rows.start * layout.inner
    return lax.dynamic_update_slice_in_dim(store, piece, start, axis, allow_negative_indices=False)


def varying_like(aval: Aval, array: Array) -> Array:
    """Under shard_map, an array's type says along which mesh axes it differs between devices."""
    return lax.pcast(array, tuple(aval.mat.varying - jax.typeof(array).mat.varying), to="varying")


def filled(aval: Aval, scalar: Array) -> Array:
    """An array of this very type, as a loop's carry needs it."""
    is_sharded = any(entry is not None for entry in aval.sharding.spec)
    sharding = aval.sharding if is_sharded else None
    if jnp.issubdtype(aval.dtype, jax.dtypes.extended):
        array = lax.full(aval.shape, 0, aval.dtype, sharding=sharding)
    else:
        scalar = lax.convert_element_type(scalar, aval.dtype)
        array = lax.broadcast_in_dim(scalar, aval.shape, (), out_sharding=sharding)
    return varying_like(aval, array)


def only_once(term: Array, rows: Rows) -> Array:
    """A whole term of a sum over the batch: the first micro-batch adds it, and no other."""
    return jnp.where(rows.start == 0, term, jnp.zeros_like(term))
