"""`fully_shard` in a block. See Note [Shards].

A module is shown whole weights that have no data, where FSDP would gather them. Their gradients go
to the shards when `backward` has returned. FSDP's own hooks still cast inputs and outputs.
"""

import functools
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState

from .._extension import _C
from .team import Team

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

#: FSDP's own records of a call of `fully_shard`, of the weights that it shards, and of one of them.
State = Any
Group = Any
Weight = Any


def _is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def _refuse(what: str, way_out: str) -> RuntimeError:
    return RuntimeError(f"wholebatch: fully_shard cannot run in a block with {what}. {way_out}")


def _check(group: Group) -> None:
    disable = "Leave that out, or pass enabled=False."
    if group._all_reduce_hook is not None:
        raise _refuse("set_all_reduce_hook", disable)
    for weight in group.fsdp_params:
        if weight.is_dtensor:
            raise _refuse(f"tensor parallelism, which {weight._param_fqn} has", disable)
        if type(local := weight._sharded_local_tensor) not in (Tensor, nn.Parameter):
            raise _refuse(f"the {type(local).__name__} of {weight._param_fqn}", disable)
        unsent = (
            getattr(getattr(weight, "_unsharded_param", None), "grad", None),
            getattr(weight, "unsharded_accumulated_grad", None),
            group._partial_reduce_output,
        )
        if any(gradient is not None for gradient in unsent):
            raise _refuse(
                "gradients that a backward pass outside it has left unsynchronised",
                "Run all passes of an update in blocks, or none.",
            )


def _processes_of(group: Group) -> tuple["ProcessGroup", int]:
    """All processes that have shards of these weights, and how many shards make a whole one."""
    info = group.mesh_info
    count = getattr(info, "shard_mesh_size", 1)
    processes = info.mesh.get_group() if info.mesh.ndim == 1 else dist.group.WORLD
    assert processes is not None
    if info.mesh.mesh.flatten().tolist() != dist.get_process_group_ranks(processes):
        raise _refuse(
            f"the mesh {info.mesh.mesh.tolist()}",
            "Its ranks must be in order, and a mesh of two dimensions must have all of them.",
        )
    return processes, count


class Shards:
    """The sharded modules that a block has called."""

    def __init__(self, team: Team) -> None:
        self._team = team
        self._states: set[State] = set()
        #: With the number of shards, in the order of their first call.
        self._groups: dict[Group, int] = {}
        #: The whole weights of the latest forward pass, and the groups whose modules have them now.
        self._wholes: dict[Group, list[nn.Parameter]] = {}
        self._shown: set[Group] = set()
        self._with_gradients: dict[Weight, dict[int, Tensor]] = {}
        self._shown_before_backward: set[Group] | None = None

    def begin_forward(self, state: State) -> None:
        self._states.add(state)
        if state._state_ctx.iter_forward_root is None:
            for member in state._state_ctx.all_states:
                for group in _groups_of(member):
                    self._forget(group)

    def _forget(self, group: Group) -> None:
        """The shards may have changed since its last forward pass."""
        if group not in self._shown and not _is_in_backward():
            self._wholes.pop(group, None)

    def _is_in_forward(self) -> bool:
        return any(state._state_ctx.iter_forward_root for state in self._states)

    def unshard(self, group: Group) -> None:
        if not self._is_in_forward():
            self._forget(group)
        self._show(group)

    def add(self, group: Group) -> None:
        """Call with the block's modes off."""
        if group not in self._groups:
            processes, count = _processes_of(group)
            self._team.join(processes, assembles=True)
            _check(group)
            self._groups[group] = count

    def knows(self, group: Group) -> bool:
        return group in self._groups

    def _show(self, group: Group) -> None:
        if group not in self._wholes:
            self._wholes[group] = [self._unshard(group, weight) for weight in group.fsdp_params]
        self._shown.add(group)
        for weight, whole in zip(group.fsdp_params, self._wholes[group], strict=True):
            weight._setattr_on_modules(whole)

    def hide(self, group: Group) -> None:
        if group in self._shown:
            for weight in group.fsdp_params:
                weight._setattr_on_modules(weight.sharded_param)
            self._shown.remove(group)

    def end_forward(self, group: Group) -> None:
        if group._reshard_after_forward and not _is_in_backward():
            self.hide(group)

    def _shard(self, group: Group, weight: Weight) -> _C.Shard:
        return _C.Shard(
            weight._sharded_local_tensor,
            weight._orig_size,
            weight.fsdp_placement.dim,
            self._groups[group],
            weight._param_fqn or weight._module_info.param_name,
        )

    def _unshard(self, group: Group, weight: Weight) -> nn.Parameter:
        dtype = weight.param_dtype or weight.sharded_param.dtype
        with torch.inference_mode(False):  # A root keeps it for its next forward pass.
            data = self._team.engine.unshard(self._shard(group, weight), dtype, group.device)
            whole = nn.Parameter(data, requires_grad=weight.sharded_param.requires_grad)
        if whole.requires_grad:
            whole.register_post_accumulate_grad_hook(functools.partial(self._note_gradient, weight))
        return whole

    def _note_gradient(self, weight: Weight, whole: Tensor) -> None:
        self._with_gradients.setdefault(weight, {})[id(whole)] = whole

    def before_backward(self) -> None:
        """Checkpointing calls parts of a module again, with no hook of FSDP's."""
        self._shown_before_backward = set(self._shown) if self._is_in_forward() else None
        for group in self._wholes:
            self._show(group)

    def after_backward(self) -> None:
        if self._shown_before_backward is None:
            self.rest()
        else:
            for group in self._shown - self._shown_before_backward:
                self.hide(group)
        if self._with_gradients:
            with torch.no_grad():
                self._send_gradients()

    def _summed(self, weight: Weight) -> Tensor | None:
        """One whole weight that has the gradients of all its forward passes."""
        wholes: list[Any] = list(self._with_gradients.pop(weight, {}).values())
        for other in wholes[1:]:
            wholes[0].grad, other.grad = wholes[0].grad + other.grad, None
        return wholes[0] if wholes else None

    def _send_gradients(self) -> None:
        weights = [(group, weight) for group in self._groups for weight in group.fsdp_params]
        sums = self._team.engine.reshard_gradients(
            [(self._shard(group, weight), self._summed(weight)) for group, weight in weights]
        )
        assert self._team.group is not None
        sums.reverse()
        for group, weight in weights:
            parameter, local = weight.sharded_param, sums.pop()
            fills_in = getattr(group, "reduce_scatter_unused_params", False)
            if local is None and fills_in and parameter.requires_grad:
                local = torch.zeros_like(weight._sharded_local_tensor)
            if local is None:
                continue
            if not self._team.shares_batch:
                local.div_(group.gradient_divide_factor or self._team.group.size())
            gradient = weight.to_sharded_dtensor(local.to(parameter.grad_dtype or local.dtype))
            if parameter.grad is None:
                parameter.grad = gradient
            else:
                parameter.grad += gradient
            for hook in list((parameter._post_accumulate_grad_hooks or {}).values()):
                hook(parameter)

    def rest(self) -> None:
        """Leaves all modules sharded and idle, wherever their passes were cut short."""
        for group in list(self._shown):
            self.hide(group)
        for state in self._states:
            state._training_state = TrainingState.IDLE
            state._modules_to_run_forward.clear()
            state._state_ctx.iter_forward_root = None

    def close(self) -> None:
        self.rest()
        self._wholes.clear()
        self._with_gradients.clear()

    def undo(self) -> None:
        """The journal may have put whole weights back."""
        self._shown.update(self._groups)
        self.rest()


def _groups_of(state: State) -> list[Group]:
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [state._fsdp_param_group] if state._fsdp_param_group else []  # Until PyTorch 2.11.
