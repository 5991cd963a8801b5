"""Gathers, scatters and slices at computed positions."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from .._graph import Call, Graph, Value, rule_for
from .._rows import Array
from .._rule import Combiner, Piece, Rule, Run, factor

# Note [Counting columns]
# `logits[jnp.arange(n), labels]` gathers with indices whose first column counts the rows. So row i
# reads only row i, and a micro-batch can count its own rows instead. To see that, the column is
# worked out here, through the few primitives that `jax.numpy` builds indices with.
_FOLDS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "lt": np.less,
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
    **dict.fromkeys(("convert_element_type", "pvary", "stop_gradient"), lambda x: x),
}
_DEEPEST = 16


def _known(graph: Graph, value: Value, depth: int = 0) -> Any:
    """The value as a NumPy array if it is made of integer constants, and otherwise None."""
    if value in graph.origins:
        return _known(*graph.origins[value], depth)
    aval, node = graph.avals[value], graph.producers.get(value)
    if not any(jnp.issubdtype(aval.dtype, kind) for kind in (jnp.integer, jnp.bool)):
        return None
    if node is None or depth > _DEEPEST:
        return np.asarray(graph.constants[value]) if value in graph.constants else None
    name, params = node.eqn.primitive.name, node.eqn.params
    if name == "iota":
        array, dims = np.arange(aval.shape[params["dimension"]]), [params["dimension"]]
    elif name in _FOLDS or name in ("broadcast_in_dim", "reshape", "squeeze"):
        operands = [_known(graph, operand, depth + 1) for operand in node.operands]
        if any(operand is None for operand in operands) or (
            name == "reshape" and params["dimensions"]
        ):
            return None
        if name in _FOLDS:
            return np.broadcast_to(
                np.asarray(_FOLDS[name](*operands)).astype(aval.dtype), aval.shape
            )
        if name != "broadcast_in_dim":
            return operands[0].reshape(aval.shape)
        array, dims = operands[0], params["broadcast_dimensions"]
    else:
        return None
    if list(dims) != sorted(dims):
        return None
    array = np.expand_dims(array.astype(aval.dtype), [d for d in range(aval.ndim) if d not in dims])
    return np.broadcast_to(array, aval.shape)


def _known_column(graph: Graph, indices: Value, column: int) -> Any:
    if indices in graph.origins:
        return _known_column(*graph.origins[indices], column)
    node = graph.producers.get(indices)
    name = None if node is None else node.eqn.primitive.name
    if node is not None and name in ("pvary", "stop_gradient"):
        return _known_column(graph, node.operands[0], column)
    last = graph.avals[indices].ndim - 1
    if node is not None and name == "concatenate" and node.eqn.params["dimension"] == last:
        for part in node.operands:
            if column < graph.avals[part].shape[-1]:
                return _known_column(graph, part, column)
            column -= graph.avals[part].shape[-1]
    known = _known(graph, indices)
    return None if known is None else known[..., column]


def _counting(
    call: Call, index_map: Sequence[int], single: Sequence[int], along: int
) -> list[tuple[int, int]]:
    """The columns that count a dimension of the indices, each with the dimension that it reads.

    `single` are the operand's dimensions of which one element is taken.
    See Note [Counting columns].
    """
    operand, indices = call.operands[:2]
    size, found = indices.shape[along], []
    for column, dim in enumerate(index_map):
        if dim in single and operand.shape[dim] == size:
            known = _known_column(call.graph, call.values[1], column)
            if known is not None and (np.moveaxis(known, along, -1) == np.arange(size)).all():
                found.append((column, int(dim)))
    return found


def _recounted(column: int, along: int) -> Run:
    def run(piece: Piece, operands: list[Array]) -> list[Array]:
        operand, indices, *rest = operands
        is_column = lax.broadcasted_iota(np.int32, indices.shape, indices.ndim - 1) == column
        counts = lax.broadcasted_iota(indices.dtype, indices.shape, along)
        return piece.bind([operand, jnp.where(is_column, counts, indices), *rest])

    return run


def _with_smaller_slices(dim: int) -> Run:
    def run(piece: Piece, operands: list[Array]) -> list[Array]:
        return piece.bind(
            operands, slice_sizes=piece.shrink_at(piece.eqn.params["slice_sizes"], dim)
        )

    return run


@rule_for("gather")
def _gather(call: Call) -> Rule:
    (operand, indices), result = call.operands, call.results[0]
    numbers = call.params["dimension_numbers"]
    paired = dict(
        zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    )
    factors = []
    for along, to in enumerate(d for d in range(result.ndim) if d not in numbers.offset_dims):
        size = indices.shape[along]
        counting = _counting(call, numbers.start_index_map, numbers.collapsed_slice_dims, along)
        if along in paired or not counting:
            factors.append(factor(size, [paired.get(along), along], [to]))
        else:
            factors += [factor(size, [d, along], [to], _recounted(c, along)) for c, d in counting]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    windows = (dim for dim in range(operand.ndim) if dim not in dropped)
    for dim, to in zip(windows, numbers.offset_dims, strict=True):
        if result.shape[to] == operand.shape[dim] and dim not in numbers.start_index_map:
            factors.append(factor(operand.shape[dim], [dim, None], [to], _with_smaller_slices(dim)))
    return Rule(
        factors, linear=[[0]] if call.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP else []
    )


#: How scatters of some of the updates combine. Taking the operand again changes no maximum.
_SCATTERS = {
    "scatter": None,
    "scatter-mul": None,
    "scatter-add": Combiner.SUM,
    "scatter-sub": Combiner.SUM,
    "scatter-max": Combiner.MAX,
    "scatter-min": Combiner.MIN,
}


@rule_for(*_SCATTERS)
def _scatter(call: Call) -> Rule:
    operand, indices, updates = call.operands
    numbers, combiner = call.params["dimension_numbers"], _SCATTERS[call.eqn.primitive.name]
    index_map = numbers.scatter_dims_to_operand_dims
    paired = dict(
        zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    )
    factors = []
    for along, at in enumerate(
        d for d in range(updates.ndim) if d not in numbers.update_window_dims
    ):
        size = indices.shape[along]
        if along in paired:
            factors.append(factor(size, [paired[along], along, at], [paired[along]]))
        elif counting := _counting(call, index_map, numbers.inserted_window_dims, along):
            factors += [
                factor(size, [d, along, at], [d], _recounted(c, along)) for c, d in counting
            ]
        elif combiner is not None:
            once = [0] if combiner is Combiner.SUM else []
            factors.append(factor(size, [None, along, at], [None], once=once))
    dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    windows = (dim for dim in range(operand.ndim) if dim not in dropped)
    for dim, at in zip(windows, numbers.update_window_dims, strict=True):
        if updates.shape[at] == operand.shape[dim] and dim not in index_map:
            factors.append(factor(operand.shape[dim], [dim, None, at], [dim]))
    linear = [[0, 2]] if combiner is Combiner.SUM else []
    return Rule(factors, [combiner] if combiner else [], linear=linear, in_place=True)


# Along a dimension that is taken entirely, the start is clamped to zero.
@rule_for("dynamic_slice")
def _dynamic_slice(call: Call) -> Rule:
    operand, *starts = call.operands
    factors = [
        factor(size, [dim, *[None] * len(starts)], [dim], _with_smaller_slices(dim))
        for dim, size in enumerate(call.params["slice_sizes"])
        if size == operand.shape[dim]
    ]
    return Rule(factors, linear=[[0]])


@rule_for("dynamic_update_slice")
def _dynamic_update_slice(call: Call) -> Rule:
    operand, update, *starts = call.operands
    factors = [
        factor(size, [dim, dim, *[None] * len(starts)], [dim])
        for dim, size in enumerate(update.shape)
        if size == operand.shape[dim]
    ]
    return Rule(factors, linear=[[0, 1]], in_place=True)
