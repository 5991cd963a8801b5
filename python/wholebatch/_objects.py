"""The batch in an object that is no container, such as a graph of PyTorch Geometric."""

import collections
import contextlib
import itertools
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils.rnn import PackedSequence

from . import _trees
from ._trees import Batched

#: An object that holds one of these is a part of the program, and not its data.
_STATE = (nn.Module, nn.Parameter, torch.optim.Optimizer)
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType)
#: How many objects deep a tensor may lie.
_DEPTH = 3
#: An object with more members than this, such as a dataset, is no batch.
_MOST_MEMBERS = 2000


def batched_in(holders: list[_trees.Holder], rows: int | None) -> list[Batched]:
    """The tensors to split in these objects. `rows` is that of the tensors beside them, if any.

    An object cannot say which of its tensors are the batch, so nothing in one is an error.
    """
    found: list[Batched] = []
    for path, holder, dim in holders:
        if isinstance(holder, PackedSequence):
            members = [Batched(f"{path}.data", holder.data, 0)]
        elif hasattr(type(holder), "__cat_dim__") and hasattr(holder, "stores"):
            members = list(_in_graph(holder, path))
        else:
            members = _of_one_length(list(_in_attributes(holder, path, dim, {}, _DEPTH)), rows)
        found += [member for member in members if _can_split(member)]
    return found


def _can_split(member: Batched) -> bool:
    tensor = member.tensor
    return (
        not is_lazy(tensor)
        and not tensor.is_quantized
        and _trees.is_dense(tensor)
        and -tensor.dim() <= member.dim < tensor.dim()
        and tensor.device.type in ("cpu", "cuda")
        and torch.func.debug_unwrap(tensor, recurse=False) is tensor
    )


def _in_graph(graph: Any, path: str) -> Iterator[Batched]:
    """Nodes, edges and graphs each have their own number, along the dimension that joins graphs."""
    for store in graph.stores:
        for key, value in store.items():
            dim = graph.__cat_dim__(key, value, store) if isinstance(value, Tensor) else None
            if isinstance(dim, int):
                yield Batched(f"{path}.{key}", value, dim)


def _in_attributes(
    holder: object, path: str, dim: int, seen: dict[int, object], depth: int
) -> Iterator[Batched]:
    if depth == 0 or id(holder) in seen or isinstance(holder, _STATE + _CODE):
        return
    seen[id(holder)] = holder
    members = list(itertools.islice(_members(_attributes(holder), path, seen), _MOST_MEMBERS))
    if len(members) == _MOST_MEMBERS or any(isinstance(member, _STATE) for _, member in members):
        return
    for name, member in members:
        if isinstance(member, Tensor):
            yield Batched(name, member, dim)
        else:
            yield from _in_attributes(member, name, dim, seen, depth - 1)


def _attributes(holder: object) -> dict[str, object]:
    def own(name: str) -> dict[str, Any]:
        with contextlib.suppress(AttributeError):  # Not by `__getattr__`, which may do anything.
            return {name: object.__getattribute__(holder, name)}
        return {}

    attributes = dict(own("__dict__").get("__dict__", {}))
    for kind in type(holder).__mro__:
        for name in vars(kind).get("__slots__", ()):
            attributes |= {} if name.startswith("__") else own(name)
    return attributes


def _members(node: object, path: str, seen: dict[int, object]) -> Iterator[tuple[str, object]]:
    """As `_trees.leaves`, but the containers of an object may hold each other, or be lazy."""
    is_short = isinstance(node, dict | list | tuple) and len(node) < _MOST_MEMBERS
    if (children := _trees.children(node) if is_short else None) is None:
        yield path, node
    elif id(node) not in seen:
        seen[id(node)] = node
        for key, child in children.items():
            yield from _members(child, f"{path}.{key}", seen)


def _of_one_length(members: list[Batched], rows: int | None) -> list[Batched]:
    """Those with so many rows, or else with the commonest number."""
    lengths = [(member, member.tensor.size(member.dim)) for member in filter(_can_split, members)]
    if rows is None and lengths:
        rows = collections.Counter(length for _, length in lengths).most_common(1)[0][0]
    return [member for member, length in lengths if length == rows]
