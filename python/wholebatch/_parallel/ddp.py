"""DistributedDataParallel in a block: its gradients are averaged when `backward` has returned."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.utils import _to_kwargs

from .._extension import _C
from .team import Team

DDP = nn.parallel.DistributedDataParallel


def _unsupported(wrapper: Any) -> str | None:
    hook = wrapper._get_ddp_logging_data().get("comm_hook")
    options = {
        f"the communication hook {hook}": hook,
        "a communication hook for buffers": hasattr(wrapper, "buffer_hook"),
        "mixed_precision": wrapper.mixed_precision is not None,
        "delay_all_reduce_named_params": wrapper._delay_all_reduce_params,
        "join()": wrapper._join_config.enable,
        "torch.compile's python_reducer": wrapper._use_python_reducer,
        "an optimizer in the backward pass": any(
            hasattr(p, "_in_backward_optimizers") for p in wrapper._module_parameters
        ),
    }
    return next((name for name, is_used in options.items() if is_used), None)


def parameters_of(wrapper: Any) -> list[Tensor]:
    """Those whose gradients the wrapper averages."""
    return [p for p in wrapper._module_parameters if p.requires_grad]


def is_in_forward(wrapper: DDP) -> bool:
    return DDP._active_ddp_module is wrapper


class Replica:
    """One wrapper, from its first call in a block."""

    def __init__(self, team: Team, wrapper: Any) -> None:
        self._team, self._wrapper = team, wrapper
        if (option := _unsupported(wrapper)) is not None:
            raise RuntimeError(
                f"wholebatch: DistributedDataParallel cannot use {option} in a block, which "
                "averages the gradients itself, after backward(). Leave that out, or pass "
                "enabled=False."
            )
        self._synced_buffers = wrapper.require_forward_param_sync
        self._pause = _C.ReducerPause(wrapper.reducer)
        self._has_broadcast = self._expects_backward = False
        self._others: dict[int, Tensor] = {}

    def before_forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        wrapper, team = self._wrapper, self._team
        # Processes that share a batch keep their buffers equal from then on.
        broadcasts = wrapper.will_sync_module_buffers() and not (
            team.shares_batch and self._has_broadcast
        )
        if broadcasts or torch.is_grad_enabled():
            syncs = broadcasts or wrapper.require_backward_grad_sync
            team.join(wrapper.process_group, assembles=syncs)
        if broadcasts:
            wrapper._assign_modules_buffers()
            team.engine.broadcast(wrapper.modules_buffers)
            self._has_broadcast = True
        if not wrapper.device_ids:
            return args, kwargs
        device = torch.device(wrapper.device_type, wrapper.device_ids[0])
        moved_args, moved_kwargs = _to_kwargs(args, kwargs, device, False)
        return (moved_args[0], moved_kwargs[0]) if moved_args else (args, kwargs)

    def after_forward(self) -> None:
        syncs = torch.is_grad_enabled() and self._wrapper.require_backward_grad_sync
        self._wrapper.require_forward_param_sync = syncs
        self._expects_backward |= syncs

    def expect_backward(self, others: Iterable[Tensor]) -> None:
        """For a pass that went around the wrapper. `others` are averaged too."""
        self._expects_backward = True
        self._others.update({id(tensor): tensor for tensor in others})

    def before_backward(self) -> None:
        self._expects_backward |= self._pause.begin_backward()  # As Lightning tells it.

    def after_backward(self) -> None:
        if not (self._expects_backward and self._pause.saw_gradient()):
            return
        self._expects_backward = False
        if not self._team.shares_batch:
            self._team.join(self._wrapper.process_group, assembles=True)
            others, self._others = self._others.values(), {}
            self._team.engine.average_gradients([*parameters_of(self._wrapper), *others])
        if (flags := self._pause.used_flags()) is not None:
            flags.zero_()

    def close(self) -> None:
        self._pause.end()

    def undo(self) -> None:
        self._wrapper.require_forward_param_sync = self._synced_buffers
