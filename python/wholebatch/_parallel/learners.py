"""Averages the outer gradient of a `MAML` that holds a DistributedDataParallel, or lies in one.

A learner's passes go around the wrapper, which would take each for a step of its own.
"""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .. import distributed
from .._budget import _current_wrappers
from .._journal import call_before
from .ddp import DDP, is_in_forward, parameters_of

_wrappers: weakref.WeakSet[DDP] = weakref.WeakSet()
#: For each wrapper, the last backward pass that was told to average its gradients.
_passes: weakref.WeakKeyDictionary[DDP, int] = weakref.WeakKeyDictionary()


def _note_wrapper(parent: nn.Module, *_: object) -> None:
    if isinstance(parent, DDP):
        _wrappers.add(parent)


# A module knows nothing of its parents.
nn.modules.module.register_module_module_registration_hook(_note_wrapper)
call_before(DDP, "__setstate__", _note_wrapper)


class Unwrapped(nn.Module):
    """Stands for the wrapper in a learner, so that parameters keep their names."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


def _is_accumulating() -> bool:
    """Whether the running node's gradient goes to `.grad`, and not back from `autograd.grad`."""
    try:
        next_node = torch._C._current_autograd_node().next_functions[0][0]
        return next_node is not None and bool(torch._C._will_engine_execute_node(next_node))
    except RuntimeError:  # That is its answer for a leaf under `autograd.grad`.
        return False


class _Averager:
    """A hook that has the gradients averaged once, at the end of each backward pass."""

    def __init__(self, wrapper: DDP, others: list[Tensor]) -> None:
        self.wrapper, self.others = wrapper, others

    def __call__(self, *_: object) -> None:
        if not _is_accumulating():
            return
        present = torch._C._current_graph_task_id()
        if _passes.get(self.wrapper) == present or not self.wrapper.require_backward_grad_sync:
            return
        _passes[self.wrapper] = present
        if (block := _current_wrappers()) is not None:
            block.replica(self.wrapper).expect_backward(self.others)
        else:
            torch.autograd.Variable._execution_engine.queue_callback(self.average)

    def average(self) -> None:
        parameters = [*parameters_of(self.wrapper), *self.others]
        distributed.average_gradients(parameters, group=self.wrapper.process_group)


def average_outer_gradient(maml: nn.Module, copies: Iterable[Tensor]) -> None:
    """`copies` are a new learner's parameters. Only the outer gradient passes through them."""
    inner = [module for module in maml.modules() if isinstance(module, DDP)]
    outer = [wrapper for wrapper in _wrappers if any(m is maml for m in wrapper.modules())]
    wrappers = [wrapper for wrapper in (*inner, *outer) if not is_in_forward(wrapper)]
    if not wrappers:
        return
    covered = {id(p) for wrapper in (*inner, *outer) for p in wrapper.parameters()}
    others: list[Tensor] = [p for p in maml.parameters() if id(p) not in covered]  # Learned rates.
    nodes = [copy.grad_fn for copy in copies if copy.grad_fn is not None]
    for wrapper in wrappers:
        if (block := _current_wrappers()) is not None:
            block.team.join(wrapper.process_group, assembles=False)
            block.replica(wrapper)
        averager = _Averager(wrapper, others if wrapper is wrappers[0] else [])
        for node in nodes:
            node.register_hook(averager)
