"""Non-monotonically triggered averaged SGD."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, SupportsFloat, SupportsIndex, overload

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT
from torch.optim.sgd import sgd

from ._saved import Saved, states_of

_FORMAT = 1


class NTASGD(Optimizer):
    """SGD that starts to average its iterates once the validation loss has stopped improving.

    Training always goes on from the raw weights. Evaluate and export inside `averaged()`.

    Args:
        params: Parameters or parameter groups.
        lr: The learning rate.
        weight_decay: The L2 penalty, as in `torch.optim.SGD`.
        interval: Averaging starts at the first loss that is no better than the best of those
            that came before the last `interval`.

    >>> import torch, wholebatch as wb
    >>> model = torch.nn.Linear(4, 1)
    >>> optimizer = wb.optim.NTASGD(model.parameters(), lr=0.1)
    >>> [optimizer.observe(loss) for loss in (3, 4, 4, 4, 4, 4, 4)]
    [False, False, False, False, False, False, True]
    >>> model(torch.ones(4)).backward()
    >>> optimizer.step()
    >>> with optimizer.averaged():
    ...     prediction = model(torch.ones(4))
    """

    _is_swapped = False

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        *,
        weight_decay: float = 0.0,
        interval: int = 5,
    ) -> None:
        for name, value in (("lr", lr), ("weight_decay", weight_decay)):
            if not 0 <= value < math.inf:
                raise ValueError(f"NTASGD: {name} must be finite and 0 or more, not {value!r}.")
        if isinstance(interval, bool) or not isinstance(interval, SupportsIndex) or interval < 0:
            raise ValueError(f"NTASGD: interval must be an integer, 0 or more, not {interval!r}.")
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})
        self._trigger.update(
            format=_FORMAT, interval=int(interval), averaging=False, best=None, recent=()
        )

    @property
    def _trigger(self) -> dict[str, Any]:
        # It is stored in the first group, since some checkpointers save only groups and `state`.
        return self.param_groups[0]

    @property
    def averaging(self) -> bool:
        """Whether averaging has started. It never stops."""
        return bool(self._trigger["averaging"])

    def observe(self, validation_loss: SupportsFloat) -> bool:
        """Takes the latest validation loss or perplexity, and returns `averaging`."""
        if isinstance(validation_loss, Tensor):
            validation_loss = validation_loss.detach()
        if math.isnan(loss := float(validation_loss)):
            raise ValueError(
                "NTASGD.observe: the validation loss is NaN, so the run has diverged. Resume from "
                "a checkpoint with a lower learning rate."
            )
        trigger = self._trigger
        best, recent = trigger["best"], (*trigger["recent"], loss)
        trigger["averaging"] = self.averaging or (best is not None and loss >= best)
        if len(recent) > trigger["interval"]:
            best, recent = recent[0] if best is None else min(best, recent[0]), recent[1:]
        trigger.update(best=best, recent=recent)
        return self.averaging

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Takes a step of SGD. Once averaging has started, adds its result to the average."""
        self._require_raw_weights("step")
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            params = [param for param in group["params"] if param.grad is not None]
            sgd(
                params,
                [param.grad for param in params],
                [None] * len(params),
                has_sparse_grad=any(param.grad.is_sparse for param in params),
                lr=group["lr"],
                weight_decay=group["weight_decay"],
                momentum=0,
                dampening=0,
                nesterov=False,
                maximize=False,
            )
        if self.averaging:
            for param in self._params():
                self._add_to_average(param)
        return loss

    def _add_to_average(self, param: Tensor) -> None:
        # A parameter that had no gradient in this step still has an iterate.
        if state := self.state.get(param):
            state["count"] += 1
            state["average"].lerp_(param.to(state["average"].dtype), 1 / state["count"])
        elif param.requires_grad or param.grad is not None:
            self.state[param] = {"average": _as_average(param, param), "count": 1}

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Puts the averaged weights into the model, and the raw ones back however the body ends.

        Before averaging has started it changes nothing. The raw weights are held in a copy
        meanwhile. A checkpoint to resume from needs them, so save that one outside.
        """
        if self._is_swapped:
            yield
            return
        params = [param for param in self._params() if self.state.get(param)]
        raw = [param.detach().clone() for param in params]
        try:
            self._is_swapped = True
            _overwrite(params, [self.state[param]["average"] for param in params])
            yield
        finally:
            _overwrite(params, raw)
            self._is_swapped = False

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads what `state_dict` returned. The run then continues bit for bit.

        A damaged state raises ValueError, and changes nothing.
        """
        self._require_raw_weights("load_state_dict")
        saved = Saved(state_dict, "NTASGD.load_state_dict")
        averaging = _check_groups(saved["param_groups"])
        states = {}
        for param, state in states_of(saved, self.param_groups):
            average = _as_average(state["average"].tensor_like(param, "average"), param)
            states[param] = {**state.value, "average": average, "count": state["count"].integer(1)}
            if not averaging:
                state.refuse("has an average, although averaging has not started")
        # PyTorch would round the averages to the parameter's type, or share them with the source.
        super().load_state_dict(state_dict | {"state": {}})
        self.state.update(states)

    def _params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _require_raw_weights(self, method: str) -> None:
        if self._is_swapped:
            raise RuntimeError(
                f"NTASGD.{method}: the model holds the averaged weights. Move this call out of "
                "`with optimizer.averaged():`."
            )


def _check_groups(saved: Saved) -> bool:
    """Checks the options and the trigger of saved groups. Returns whether averaging has started."""
    if not (groups := saved.elements()):
        saved.refuse("is empty")
    trigger = groups[0]
    if trigger.mapping().keys().isdisjoint({"format", "averaging"}):
        raise ValueError("NTASGD.load_state_dict: this state was saved by another optimizer.")
    if (found := trigger["format"].integer(1)) != _FORMAT:
        raise ValueError(
            f"NTASGD.load_state_dict: this state was saved by a newer version (format {found})."
        )
    for group in groups:
        group["lr"].amount()
        group["weight_decay"].amount()
    recent = [loss.number() for loss in trigger["recent"].elements()]
    interval = trigger["interval"].integer(0)
    if has_best := trigger["best"].value is not None:
        trigger["best"].number()
    # A loss moves from `recent` into `best` only when `recent` is full.
    if len(recent) > interval or (has_best and len(recent) < interval):
        trigger["recent"].refuse(f"has {len(recent)} losses, for an interval of {interval}")
    return trigger["averaging"].flag()


def _as_average(values: Tensor, param: Tensor) -> Tensor:
    """A copy, in float32 at least: in half precision, a long average would cease to move."""
    dtype = torch.promote_types(param.dtype, torch.float32)
    return values.detach().to(param.device, dtype, copy=True)


@torch.no_grad()
def _overwrite(params: list[Tensor], values: list[Tensor]) -> None:
    # In place, since cuDNN's flat weights and captured CUDA graphs depend on the addresses.
    for param, value in zip(params, values, strict=True):
        param.copy_(value)
    torch.clear_autocast_cache()
