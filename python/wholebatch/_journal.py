"""Undoes what a block changes in modules, optimizers and storages without sending an operator."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, UntypedStorage, nn
from torch.nn.modules import module as module_hooks
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from ._extension import _C
from ._trees import tensors

_ABSENT = object()


class Journal:
    """The first state of everything that was rebound.

    Modules and optimizers are held weakly: an inner loop makes new ones for each task.
    """

    def __init__(self) -> None:
        self._modules = WeakIdKeyDictionary()
        self._optimizers = WeakIdKeyDictionary()

    def remember_member(self, module: nn.Module, table: str, name: str) -> None:
        members = self._modules.setdefault(module, {})
        members.setdefault((table, name), getattr(module, table).get(name, _ABSENT))

    def remember_members(self, module: nn.Module) -> None:
        for table in ("_parameters", "_buffers"):
            for name in getattr(module, table):
                self.remember_member(module, table, name)

    def remember_optimizer(self, optimizer: Optimizer) -> None:
        if optimizer not in self._optimizers:
            groups = [(group, dict(group)) for group in optimizer.param_groups]
            self._optimizers[optimizer] = _copy_containers(dict(optimizer.state)), groups

    def _members(self) -> Iterator[tuple[dict[str, Any], str, object]]:
        for module, members in list(self._modules.items()):
            for (table, name), before in members.items():
                yield getattr(module, table), name, before
        # Some optimizers keep tensors beside their options. The options are Python state.
        for _, groups in list(self._optimizers.values()):
            for group, first in groups:
                for name in [name for name, value in group.items() if isinstance(value, Tensor)]:
                    yield group, name, first.get(name, _ABSENT)

    def state(self) -> Iterator[Tensor]:
        """What stands in those places now, and so has to outlive the block."""
        for table, name, _ in self._members():
            yield from tensors(table.get(name))
        for optimizer in list(self._optimizers):
            yield from tensors(optimizer.state)

    def undo(self) -> None:
        """It may be repeated."""
        for table, name, before in self._members():
            if before is not _ABSENT:
                table[name] = before
        for module, members in list(self._modules.items()):
            for (_, name), before in members.items():
                if before is not _ABSENT:  # A plain attribute may have taken a deleted one's name.
                    vars(module).pop(name, None)
        for optimizer, (state, _) in list(self._optimizers.items()):
            optimizer.state.clear()
            optimizer.state.update(state)

    def remove_dead_members(self) -> None:
        """New members stay, since their module may count as built, unless they never got data."""
        for table, name, before in self._members():
            if before is _ABSENT and not all(map(_C.has_data, tensors(table.get(name)))):
                del table[name]


def _copy_containers(state: Any) -> Any:
    if type(state) is dict:
        return {key: _copy_containers(value) for key, value in state.items()}
    return list(state) if type(state) is list else state


def call_before(owner: type, name: str, hook: Callable[[Any], None]) -> None:
    """Has a method, for which PyTorch offers no hook, first call `hook(self)`."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def hooked(self: object, /, *args: Any, **kwargs: Any) -> Any:
        hook(self)
        return method(self, *args, **kwargs)

    setattr(owner, name, hooked)


@functools.cache
def install_hooks(
    current: Callable[[], Journal | None], current_engine: Callable[[], _C.Engine | None]
) -> None:
    """Once, and for good: removing a global hook could upset a thread that is running them."""

    def on_member(table: str, module: nn.Module, name: str, _value: object) -> None:
        if (journal := current()) is not None:
            journal.remember_member(module, table, name)

    def on_members(module: nn.Module) -> None:
        if (journal := current()) is not None:
            journal.remember_members(module)

    def on_change(optimizer: Optimizer, *_: object) -> None:
        if (journal := current()) is not None:
            journal.remember_optimizer(optimizer)

    def on_resize(storage: UntypedStorage) -> None:
        if (engine := current_engine()) is not None:
            engine.prepare_resize(storage)

    module_hooks.register_module_buffer_registration_hook(functools.partial(on_member, "_buffers"))
    module_hooks.register_module_parameter_registration_hook(
        functools.partial(on_member, "_parameters")
    )
    register_optimizer_step_pre_hook(on_change)
    call_before(Optimizer, "load_state_dict", on_change)
    call_before(nn.Module, "_apply", on_members)
    call_before(nn.Module, "__delattr__", on_members)
    call_before(UntypedStorage, "resize_", on_resize)
