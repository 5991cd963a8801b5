"""For processes that each run whole tasks of a meta-batch, and keep their models equal.

To join the processes' rows into one batch instead, pass `batch_across` to `wholebatch.budget`.

Every process of the group must make the same call. If one does not, or has a bad argument or
another model, all raise an error that names it, and no tensor changes.

>>> import torch, torch.distributed as dist, wholebatch as wb
>>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
>>> model, tasks = torch.nn.Linear(8, 1), torch.randn(3, 100, 8)
>>> wb.distributed.broadcast(model)
>>> with wb.budget("1MiB"):
...     for x in tasks:
...         (model(wb.split(x)).square().mean() / len(tasks)).backward()
>>> wb.distributed.average_gradients(model.parameters(), weight=len(tasks))
>>> wb.distributed.average_buffers(model)
>>> dist.destroy_process_group()
"""

import contextlib
import numbers
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ._budget import _current_engine, _spans_processes
from ._extension import _C
from ._groups import announcing, checked_group
from ._modes import unrecorded

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

__all__ = ["average_buffers", "average_gradients", "broadcast"]


def average_gradients(
    parameters: Iterable[Tensor], weight: float = 1, group: "ProcessGroup | None" = None
) -> None:
    """Replaces each gradient by its weighted mean over the processes, the same bits on each.

    A gradient that is None counts as zero, and stays None only if it is so on all processes.
    Inside a block, as before an optimizer step there, it counts as a read of the gradients.

    Args:
        parameters: The same on every process, such as `model.parameters()`.
        weight: How much this process counts. If its gradient is the mean over its own tasks, give
            their number, and the result is the mean over all tasks. It may be 0.
        group: None means all processes.
    """
    with _checking_arguments("average_gradients", group) as members:
        tensors = _checked_tensors([parameters] if isinstance(parameters, Tensor) else parameters)
        if not tensors:
            raise ValueError(
                "wholebatch: average_gradients got no parameters. If they come from a generator, "
                "it may be used up: call model.parameters() again."
            )
        if not isinstance(weight, numbers.Real | Tensor):
            raise TypeError(f"wholebatch: weight must be a number, but it is {weight!r}.")
        weight, engine = float(weight), _current_engine()
        holders = tensors if engine is None else [_holder_of_copy(engine, p) for p in tensors]
    with unrecorded():
        _C.average_gradients(holders, weight, members)
    for parameter, holder in zip(tensors, holders, strict=True):
        if holder is not parameter:
            parameter.grad = holder.grad


def _holder_of_copy(engine: _C.Engine, parameter: Tensor) -> Tensor:
    """A stand-in for `parameter` whose `.grad` is a computed copy of its gradient.

    In a block the gradient may be pending, and must be left unchanged in case the block fails.
    """
    gradient = None if parameter.grad is None else engine.read(parameter.grad, "average_gradients")
    with unrecorded():
        holder = torch.empty((), dtype=parameter.dtype, device=parameter.device)
        holder = holder.expand(parameter.shape)
        holder.grad = None if gradient is None else gradient.detach().clone()
    return holder


def average_buffers(module: nn.Module, group: "ProcessGroup | None" = None) -> None:
    """Replaces running statistics by their means over the processes, the same bits on each.

    Integer buffers, such as `num_batches_tracked`, take their largest value. A buffer that is equal
    on all processes is left as it is.
    """
    with _checking_arguments("average_buffers", group) as members:
        tensors = _checked_tensors(_checked_module(module).buffers())
    _C.average_buffers(tensors, members)


def broadcast(module: nn.Module, group: "ProcessGroup | None" = None) -> None:
    """Gives the module the parameters and buffers that it has on the group's first process."""
    with _checking_arguments("broadcast", group) as members:
        tensors = _checked_tensors([*_checked_module(module).parameters(), *module.buffers()])
    _C.broadcast(tensors, members)


@contextlib.contextmanager
def _checking_arguments(name: str, group: object) -> Iterator["ProcessGroup"]:
    """Gives the group, and tells its other processes if the body raises."""
    if group is None and not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError(
            f"wholebatch: {name} needs processes. Call torch.distributed.init_process_group first."
        )
    members = checked_group(dist.group.WORLD if group is None else group, "group")
    if _spans_processes():
        raise RuntimeError(
            f"wholebatch: {name} was called in a block with batch_across, which keeps gradients "
            "and buffers equal by itself. Leave the call out, or make it after the block."
        )
    with announcing(members):
        yield members


def _checked_module(module: object) -> nn.Module:
    if _current_engine() is not None:
        raise RuntimeError(
            "wholebatch: a module cannot be averaged or broadcast in a budget block, whose writes "
            "are made only when it ends. Do so before or after the block."
        )
    if not isinstance(module, nn.Module):
        raise TypeError(f"wholebatch: expected a module, but got {type(module).__name__}.")
    return module


def _checked_tensors(items: object) -> list[Tensor]:
    advice = "Pass tensors, as in average_gradients(model.parameters())."
    if not isinstance(items, Iterable):
        raise TypeError(f"wholebatch: got {type(items).__name__} as the parameters. {advice}")
    tensors = list(items)
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"wholebatch: got {type(tensor).__name__} as a parameter. {advice}")
        if nn.parameter.is_lazy(tensor):
            raise ValueError("wholebatch: the model has lazy parameters. Call it once first.")
    return tensors
