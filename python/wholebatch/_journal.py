"""Undoes what a block rebinds in modules and optimizers, which sends no operator."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.modules import module as module_hooks
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

_ABSENT = object()


class Journal:
    """The first state of everything that was rebound. Modules are held weakly."""

    def __init__(self) -> None:
        self._members: dict[tuple[int, str, str], tuple[weakref.ref[nn.Module], object]] = {}
        self._optimizers: dict[Optimizer, dict[Any, Any]] = {}

    def remember_member(self, module: nn.Module, table: str, name: str) -> None:
        key = (id(module), table, name)
        if key not in self._members or self._members[key][0]() is not module:
            self._members[key] = (weakref.ref(module), getattr(module, table).get(name, _ABSENT))

    def remember_optimizer(self, optimizer: Optimizer) -> None:
        if optimizer not in self._optimizers:
            self._optimizers[optimizer] = {
                key: _copy_containers(state) for key, state in optimizer.state.items()
            }

    def undo(self) -> None:
        for (_, table, name), (reference, before) in self._members.items():
            # A member that is new belongs to a module that was built, or completed, in the block.
            if (module := reference()) is not None and before is not _ABSENT:
                getattr(module, table)[name] = before
        for optimizer, state in self._optimizers.items():
            optimizer.state.clear()
            optimizer.state.update(state)


def _copy_containers(state: Any) -> Any:
    if type(state) is dict:
        return {key: _copy_containers(value) for key, value in state.items()}
    return list(state) if type(state) is list else state


@functools.cache
def install_hooks(current: Callable[[], Journal | None]) -> None:
    """Once, and for good: removing a global hook could upset a thread that is running them."""

    def on_member(table: str, module: nn.Module, name: str, _value: object) -> None:
        if (journal := current()) is not None:
            journal.remember_member(module, table, name)

    def on_step(optimizer: Optimizer, _args: object, _kwargs: object) -> None:
        if (journal := current()) is not None:
            journal.remember_optimizer(optimizer)

    module_hooks.register_module_buffer_registration_hook(functools.partial(on_member, "_buffers"))
    module_hooks.register_module_parameter_registration_hook(
        functools.partial(on_member, "_parameters")
    )
    register_optimizer_step_pre_hook(on_step)
