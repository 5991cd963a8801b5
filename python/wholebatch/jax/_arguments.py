"""A call's arguments as arrays with batch axes, and the rest, which is static."""

import numbers
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from ._rows import Array

_ARRAYS = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)


def _is_none(node: object) -> bool:
    return node is None


def checked_in_axes(in_axes: Any) -> Any:
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
    axes = jax.tree.leaves(in_axes)
    is_integer = [isinstance(a, numbers.Integral) and not isinstance(a, bool) for a in axes]
    if not all(is_integer) or not isinstance(in_axes, numbers.Integral | tuple | None):
        raise TypeError(
            "wholebatch: in_axes must be an integer, or a tuple with an integer, None or a tree of "
            f"those for each positional argument, as in jax.vmap. It is {in_axes!r}."
        )
    return in_axes


@dataclass(frozen=True)
class Static:
    """What a call has apart from its arrays. It keys the trace, so 1 and True differ."""

    tree: Any
    #: None for an array, or else a leaf's type and the leaf.
    leaves: tuple[tuple[type, Any] | None, ...]

    def fill(self, arrays: tuple[Array, ...]) -> Any:
        rest = iter(arrays)
        leaves = [next(rest) if leaf is None else leaf[1] for leaf in self.leaves]
        return jax.tree.unflatten(self.tree, leaves)


class Arguments:
    """`state` is a further tree that has no batch."""

    def __init__(self, in_axes: Any, args: tuple[Any, ...], kwargs: dict[str, Any], state: Any):
        if isinstance(in_axes, tuple) and len(in_axes) != len(args):
            raise ValueError(
                f"wholebatch: in_axes has {len(in_axes)} entries for {len(args)} positional "
                "arguments. Give one integer, or an entry for each argument."
            )
        self._leaves, self._tree = jax.tree.flatten((args, kwargs, state))
        # As in jax.vmap, keyword arguments have their batch first.
        axes, prefix = jax.tree.flatten((in_axes, 0, None), is_leaf=_is_none)
        try:
            parts = prefix.flatten_up_to((args, kwargs, state))
        except ValueError as error:
            raise ValueError(
                f"wholebatch: in_axes must be a prefix of the arguments' tree, as in jax.vmap, but "
                f"{in_axes!r} is not one of {jax.tree.structure(args)}."
            ) from error
        spread = [a for a, part in zip(axes, parts, strict=True) for _ in jax.tree.leaves(part)]
        self._axes = [self._checked_axis(index, axis) for index, axis in enumerate(spread)]
        if all(axis is None for axis in self._axes):
            raise ValueError(
                f"wholebatch: in_axes={in_axes!r} gives no array a batch axis, so there is "
                "nothing to split. For step(params, x, y), write in_axes=(None, 0, 0)."
            )

    def _name(self, index: int) -> str:
        numbered = jax.tree.unflatten(self._tree, range(len(self._leaves)))
        part, *path = jax.tree.leaves_with_path(numbered)[index][0]
        return f"{('args', 'kwargs', 'modules')[part.idx]}{jax.tree_util.keystr(tuple(path))}"

    def _checked_axis(self, index: int, axis: int | None) -> int | None:
        leaf = self._leaves[index]
        if isinstance(leaf, jax.Ref):
            raise TypeError(
                f"wholebatch: {self._name(index)} is a mutable reference, and the step must be a "
                "pure function. Pass its value, and return the new one."
            )
        if axis is None:
            return None
        shape = leaf.shape if isinstance(leaf, _ARRAYS) else ()
        if not -len(shape) <= axis < len(shape):
            raise ValueError(
                f"wholebatch: in_axes puts the batch of {self._name(index)} at axis {axis}, but "
                f"its shape is {shape}. Give None for an argument that has no batch, and pass it "
                "by position: keyword arguments have their batch at axis 0."
            )
        if isinstance(leaf, jax.Array) and jax.typeof(leaf).sharding.spec[axis] is not None:
            raise ValueError(
                f"wholebatch: the batch of {self._name(index)} is sharded over devices. Put the "
                "wrapped step inside jax.shard_map, so that each device splits its own rows."
            )
        return int(axis) % len(shape)

    def has_numbers(self) -> bool:
        return any(type(leaf) in (int, float, complex) for leaf in self._leaves)

    def uneven_batches(self) -> str | None:
        """Names an argument of each length, if the batches have several."""
        pairs = enumerate(zip(self._leaves, self._axes, strict=True))
        lengths = {leaf.shape[axis]: i for i, (leaf, axis) in pairs if axis is not None}
        names = [f"{self._name(index)} has {rows} rows" for rows, index in lengths.items()]
        return ", ".join(names) if len(names) > 1 else None

    def parted(self, trace_numbers: bool) -> tuple[Static, list[Array], list[int | None]]:
        """The static part, the arrays, and their batch axes."""
        static: list[tuple[type, Any] | None] = []
        arrays, axes = [], []
        for leaf, axis in zip(self._leaves, self._axes, strict=True):
            if isinstance(leaf, _ARRAYS) or (trace_numbers and type(leaf) in (int, float, complex)):
                static.append(None)
                arrays.append(leaf)
                axes.append(axis)
            else:
                static.append((type(leaf), leaf))
        return Static(self._tree, tuple(static)), arrays, axes
