"""The state from which `verify` starts each run, and to which it returns."""

import contextlib
import copy
import random
import sys
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from . import _trees
from ._budget import keep
from ._joined import from_all
from ._outcomes import matches

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def local(tensor: Tensor) -> Tensor:
    """This process's shard of a DTensor, or else the tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


class _Saved(NamedTuple):
    tensor: Tensor
    memory: Tensor
    values: Tensor
    grad: Tensor | None


class Start:
    """The state that every run starts from: tensors, module members, optimizers and generators."""

    def __init__(self, model: Any, args: tuple[Any, ...], group: "ProcessGroup | None") -> None:
        self._draws = None if group is None else from_all(_generator_states(), group)[0]
        roots = [
            leaf for _, leaf in _trees.leaves((model, args), "") if isinstance(leaf, nn.Module)
        ]
        tables: list[dict[str, Any]] = [
            table
            for root in roots
            for module in root.modules()
            for table in (module._parameters, module._buffers)
        ]
        self._tables = [(table, dict(table)) for table in tables]
        self._saved = {
            id(t): _Saved(
                t, local(t).data, local(t).detach().clone(), t.grad if t.is_leaf else None
            )
            for t in _trees.tensors((model, args))
        }
        self._optimizers: dict[Optimizer, dict[Any, Any]] = {}
        self._thread = threading.get_ident()
        #: Each parameter's gradient at the first optimizer step of this trial. The step may clear
        #: it afterwards, and a small update alone would hardly show that it was wrong.
        self.first_grads: dict[int, Tensor | None] = {}

    @contextlib.contextmanager
    def trial(self) -> Iterator[None]:
        """Whatever the body does to the state is undone after it."""
        with _same_draws(), register_optimizer_step_pre_hook(self._before_step):
            try:
                if self._draws is not None:
                    torch.set_rng_state(self._draws[0])
                    for state in self._draws[1:]:
                        torch.cuda.set_rng_state(state)
                for saved in self._saved.values():
                    if saved.grad is not None:
                        saved.tensor.grad = saved.grad.detach().clone()
                for optimizer in self._optimizers:
                    self._lend_state(optimizer)
                yield
            finally:
                self._restore()

    def _before_step(self, optimizer: Optimizer, _args: object, _kwargs: object) -> None:
        if threading.get_ident() != self._thread:
            return
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        if any(id(p) not in self._saved for p in parameters):
            raise ValueError(
                f"wholebatch.verify: the step's {type(optimizer).__name__} would update parameters "
                "that are not in `model`, and so would not be restored. Name every module, as in "
                "model=(generator, critic)."
            )
        if optimizer not in self._optimizers:
            self._optimizers[optimizer] = dict(optimizer.state)
            self._lend_state(optimizer)
        for p in parameters:
            if id(p) not in self.first_grads:
                self.first_grads[id(p)] = None if p.grad is None else keep(p.grad.clone())

    def _lend_state(self, optimizer: Optimizer) -> None:
        optimizer.state.update(
            {p: copy.deepcopy(s) for p, s in self._optimizers[optimizer].items()}
        )

    def _restore(self) -> None:
        self.first_grads.clear()
        for table, members in self._tables:
            table.update(members)
        for optimizer, state in self._optimizers.items():
            optimizer.state.clear()
            optimizer.state.update(state)
        for tensor, memory, values, grad in self._saved.values():
            # Write only what changed, since the rest may be read-only or expanded.
            if memory.layout == torch.strided and not matches(memory, values).all():
                memory.copy_(values)
            if tensor.is_leaf and not tensor.is_inference():
                local(tensor).data, tensor.grad = memory, grad


def _generator_states() -> list[Tensor]:
    return [
        torch.get_rng_state(),
        *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []),
    ]


@contextlib.contextmanager
def _same_draws() -> Iterator[None]:
    """Restores the global generators of PyTorch, Python and NumPy, all of which models use."""
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with torch.random.fork_rng(gpus), contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        yield
