"""How the adapters for PyTorch split a host's batch, and share a step between processes."""

from collections.abc import Mapping
from typing import Any, Literal

import torch

from . import _trees
from ._budget import Tree, budget, split
from ._limits import Memory

Parallel = Literal["batch", "tasks"] | None


def split_each(batch: Tree, in_dims: Any) -> Tree:
    """Splits each tensor on its own, since one batch may hold tensors of several lengths.

    `in_dims` is a `dim` of `split`. As in `wrap`, a name that a mapping leaves out gets 0.
    """
    if isinstance(in_dims, Mapping) and isinstance(batch, Mapping):
        in_dims = {name: in_dims.get(name, 0) for name in batch}
    parts: dict[str, Any] = {}
    for path, leaf, dim in _trees.batched(batch, in_dims, "batch"):
        if not isinstance(leaf, torch.Tensor) or _trees.is_dense(leaf):
            parts[path] = split(leaf, dim)
    joined: Tree = _trees.replaced(batch, "batch", parts)
    return joined


class Settings:
    """The arguments of an adapter's `wrap`, checked there and not at the first step."""

    def __init__(
        self, memory: Memory, options: dict[str, Any], in_dims: Any, parallel: Parallel = None
    ) -> None:
        if parallel not in (None, "batch", "tasks"):
            raise ValueError(
                f'wholebatch: parallel must be "batch", "tasks" or None, not {parallel!r}.'
            )
        if "batch_across" in options:
            raise TypeError(
                "wholebatch: an adapter takes no batch_across. The adapters for Lightning and the "
                'Trainer take parallel="batch", and use the processes of their host.'
            )
        budget(memory, **options)
        self.memory, self.options, self.in_dims = memory, options, in_dims
        self.enabled = bool(options.get("enabled", True))
        self._parallel = parallel

    def parallel(self, processes: int) -> Parallel:
        """The way in which the processes share a training step. None leaves that to the host."""
        if processes > 1 and self._parallel == "batch" and not self.enabled:
            raise ValueError(
                'wholebatch: parallel="batch" joins the rows in a block, and enabled=False opens '
                'none. Use parallel="tasks", or leave wrap out.'
            )
        return self._parallel if processes > 1 else None

    def block(self, parallel: Parallel = None, *, host_compiles: bool = False) -> budget:
        """`compile` is on if the host was asked to compile, unless `wrap` was given it."""
        group = torch.distributed.group.WORLD if parallel == "batch" else None
        return budget(self.memory, batch_across=group, **{"compile": host_compiles, **self.options})
