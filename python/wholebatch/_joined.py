"""What `verify` needs for `batch_across`: the rows of all processes, as plain tensors."""

from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from . import _trees

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Value = TypeVar("Value")


def from_all(value: Value, group: "ProcessGroup") -> list[Value]:
    values: list[Any] = [None] * group.size()
    dist.all_gather_object(values, value, group)
    return values


class JoinedBatch:
    """`trees` has each argument with its `dim`, by name. All processes must make one."""

    def __init__(self, trees: dict[str, tuple[Any, Any]], group: "ProcessGroup") -> None:
        self._trees, self._rank = trees, group.rank()
        self._own = [
            leaf
            for name, (tree, dim) in trees.items()
            for leaf in _trees.batched(tree, dim, name)
            if isinstance(leaf, _trees.Batched)
        ]
        rows = {leaf.path: leaf.tensor.detach().to("cpu", copy=True) for leaf in self._own}
        self._everyone = from_all(rows, group)
        if not all(theirs and theirs.keys() == rows.keys() for theirs in self._everyone):
            raise ValueError(
                "wholebatch.verify: with batch_across, each process must pass its own rows as the "
                "same arguments of the step, so that plain PyTorch can be given them all."
            )

    def arguments(self) -> list[Any]:
        """Gradients flow from them to this process's rows."""
        joined = {leaf.path: self._join(leaf) for leaf in self._own}
        return [_trees.replaced(tree, name, joined) for name, (tree, _) in self._trees.items()]

    def _join(self, leaf: _trees.Batched) -> Tensor:
        parts = [rows[leaf.path].to(leaf.tensor.device) for rows in self._everyone]
        parts[self._rank] = leaf.tensor
        return torch.cat([part for part in parts if part.numel()] or parts, leaf.dim)
