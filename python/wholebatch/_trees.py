"""Tensors inside tuples, lists, mappings and dataclasses."""

import copy
import dataclasses
import operator
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence


class Batched(NamedTuple):
    path: str
    tensor: Tensor
    dim: int


class Holder(NamedTuple):
    """A leaf that may hold tensors of the batch."""

    path: str
    leaf: object
    dim: int


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def _is_record(node: object) -> bool:
    return dataclasses.is_dataclass(node) and not isinstance(node, type)


def children(node: Any) -> dict[Any, Any] | None:
    """A container's members by key, index or field name. None for a leaf."""
    if isinstance(node, Mapping):
        return dict(node)
    if isinstance(node, tuple | list):
        return dict(enumerate(node))
    if _is_record(node):
        return {field.name: getattr(node, field.name, None) for field in dataclasses.fields(node)}
    return None


def _path_to(path: str, node: object, key: object) -> str:
    if _is_record(node):
        return f"{path}.{key}"
    if isinstance(key, int) and isinstance(node, tuple) and hasattr(node, "_fields"):
        return f"{path}.{node._fields[key]}"
    return f"{path}[{key!r}]"


def _checked_dim(path: str, tensor: Tensor, dim: Any) -> int:
    if isinstance(dim, bool) or not hasattr(dim, "__index__"):
        raise TypeError(
            f"wholebatch.split: {path} is a tensor, so its dim must be an integer or None, "
            f"but it is {dim!r}."
        )
    index = operator.index(dim)
    if not -tensor.dim() <= index < tensor.dim():
        raise ValueError(
            f"wholebatch.split: dim={index} is out of range for {path}, whose shape is "
            f"{tuple(tensor.shape)}. Give the dimension that holds the batch, or a tree of dims "
            "with None for what has no batch."
        )
    return index


def batched(node: Any, dim: Any, path: str) -> Iterator[Batched | Holder]:
    """The tensors of a tree that have a batch axis, and the objects that may hold such tensors."""
    if dim is None:
        return
    if isinstance(node, Tensor):
        if node.dim() > 0:
            yield Batched(path, node, _checked_dim(path, node, dim))
    elif isinstance(node, PackedSequence) and isinstance(dim, int):
        yield Holder(path, node, dim)
    elif (members := children(node)) is not None:
        dims = children(dim)
        if dims is not None and dims.keys() != members.keys():
            raise ValueError(
                f"wholebatch.split: {path} has the members {list(members)}, but its dim has "
                f"{list(dims)}. Give one integer, or an integer or None for each member."
            )
        for key, child in members.items():
            yield from batched(child, dim if dims is None else dims[key], _path_to(path, node, key))
    elif isinstance(dim, int) and not isinstance(node, str | bytes | int | float | None):
        yield Holder(path, node, dim)


def rows_of(found: list[Batched]) -> int | None:
    """The rows of tensors that are to form one batch. None if there are none."""
    for leaf in found[1:]:
        rows, first_rows = leaf.tensor.size(leaf.dim), found[0].tensor.size(found[0].dim)
        if rows != first_rows:
            raise ValueError(
                f"wholebatch.split: {leaf.path} has {rows} rows along dim {leaf.dim}, but "
                f"{found[0].path} has {first_rows}. Give it its own dim, or None if it has no "
                "batch, or split it in a call of its own."
            )
    return found[0].tensor.size(found[0].dim) if found else None


def leaves(node: Any, path: str) -> Iterator[tuple[str, Any]]:
    """All that is not a container in a tree, each with its path."""
    if (members := children(node)) is None:
        yield path, node
    else:
        for key, child in members.items():
            yield from leaves(child, _path_to(path, node, key))


def tensors(node: Any) -> Iterator[Tensor]:
    """All tensors of a tree, with the parameters and buffers of its modules."""
    if isinstance(node, Tensor):
        yield node
    elif isinstance(node, nn.Module):
        yield from node.parameters()
        yield from node.buffers()
    else:
        for child in (children(node) or {}).values():
            yield from tensors(child)


def map_tensors(function: Callable[[Tensor], Tensor], node: Any) -> Any:
    """A tree of the same container types, with `function` applied to each tensor."""
    if isinstance(node, Tensor):
        return function(node)
    if (members := children(node)) is None:
        return node
    return _rebuilt(node, {key: map_tensors(function, child) for key, child in members.items()})


def replaced(node: Any, path: str, replacements: Mapping[str, Tensor]) -> Any:
    """The tree with other leaves at these paths. A container with none of them is not copied."""
    if (members := children(node)) is None:
        return replacements.get(path, node)
    mapped = {
        key: replaced(child, _path_to(path, node, key), replacements)
        for key, child in members.items()
    }
    is_same = all(mapped[key] is child for key, child in members.items())
    return node if is_same else _rebuilt(node, mapped)


def _rebuilt(node: Any, mapped: dict[Any, Any]) -> Any:
    if isinstance(node, tuple):
        return getattr(type(node), "_make", type(node))(mapped.values())
    if isinstance(node, Mapping) and not isinstance(node, MutableMapping):
        rebuild: Any = type(node)
        return rebuild(mapped)
    result = copy.copy(node)
    for key, child in mapped.items():
        if isinstance(node, MutableMapping | list):
            result[key] = child
        else:
            object.__setattr__(result, key, child)  # It may be frozen.
    return result
