"""Gradient accumulation over a stream of mini-batches."""

import math
import numbers
from collections import defaultdict
from collections.abc import Callable
from typing import Any, SupportsFloat

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from .._budget import _current_journal
from ._saved import Saved, load_checked

_VERSION = 1


class Accumulator(Optimizer):
    """Steps `optimizer` once for each `steps` mini-batches, on their gradients' weighted mean.

    It is for streams, where the large batch never exists as one tensor. The result is that of the
    large batch if each loss is a mean of independent terms, and `weight` is its denominator.
    BatchNorm and losses that mix rows need a `budget` block instead.

    The parameter groups are those of `optimizer`. To clip the mean gradient, do so in a hook from
    `optimizer.register_step_pre_hook`.

    >>> import torch, wholebatch as wb
    >>> weight = torch.zeros((), requires_grad=True)
    >>> optimizer = wb.optim.Accumulator(torch.optim.SGD([weight], lr=1), steps=4)
    >>> for x in torch.tensor([1., 1., 1., 5.]).split(3):
    ...     (weight * x).mean().backward()
    ...     optimizer.step(weight=len(x))
    >>> optimizer.flush(), weight.item()
    (True, -2.0)
    """

    def __init__(self, optimizer: Optimizer, steps: int) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                "wholebatch.optim.Accumulator: expected an optimizer, but got a "
                f"{type(optimizer).__name__}. Write Accumulator(torch.optim.Adam(parameters), 8)."
            )
        if isinstance(optimizer, LBFGS):
            raise TypeError(
                "wholebatch.optim.Accumulator: LBFGS computes the loss again and again, and a "
                "window keeps only gradients. Give LBFGS a closure that opens a budget block."
            )
        if isinstance(steps, bool) or not isinstance(steps, numbers.Integral):
            raise TypeError(
                f"wholebatch.optim.Accumulator: steps must be an integer, not {steps!r}."
            )
        if steps < 1:
            raise ValueError(f"wholebatch.optim.Accumulator: steps must be 1 or more, not {steps}.")
        # The whole window lives in `state`, which a block that fails puts back.
        self.__setstate__(
            {
                "_inner": optimizer,
                "steps": int(steps),
                "defaults": optimizer.defaults,
                "state": defaultdict(dict),
            }
        )

    # Lightning makes a subclass whose `optimizer` is this object, so the methods avoid that name.
    _inner: Optimizer
    steps: int
    state: Any

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("_inner", "steps", "defaults", "state")}

    @property
    def optimizer(self) -> Optimizer:
        """The optimizer that steps once for each window."""
        return self._inner

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self._inner.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self._inner.param_groups = groups

    @property
    def pending(self) -> int:
        """The mini-batches of the open window. It is 0 after a `step` that has ended one."""
        return len(self._weights)

    @property
    def _weights(self) -> list[float]:
        return list(self.state.get("window", {}).get("weights", ()))

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._inner.add_param_group(param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clears the gradients of this mini-batch, and leaves the window as it is."""
        self._inner.zero_grad(set_to_none)

    def step(self, closure: Callable[[], Any] | None = None, *, weight: SupportsFloat = 1) -> Any:
        """Moves the gradients into the window, and steps the optimizer if that fills it.

        Args:
            closure: Computes the gradients, and is called once. Its result is returned.
            weight: The denominator of this mini-batch's loss: its rows, or its counted tokens. With
                0 its gradients are ignored, since a mean of nothing is NaN.
        """
        share = _checked_weight(weight)
        if closure is not None and not callable(closure):
            raise TypeError(
                f"wholebatch.optim.Accumulator: {closure!r} is not a closure. Name the weight, as "
                "in step(weight=len(x))."
            )
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            for parameter in self._parameters():
                if parameter.grad is not None and share > 0:
                    _add(self.state[parameter], parameter.grad, share)
                parameter.grad = None
        self.state["window"] = {"weights": [*self._weights, share]}
        if self.pending >= self.steps:
            self.flush()
        return loss

    def flush(self) -> bool:
        """Ends the window early, on the mean of what it has. Returns whether the optimizer stepped.

        A window that is empty, or whose weights are all 0, has no mean and takes no step.
        """
        if (journal := _current_journal()) is not None:
            journal.remember_optimizer(self)
        total = math.fsum(self._weights)
        if total > 0:
            parameters = self._parameters()
            waiting = [parameter.grad for parameter in parameters]
            try:
                for parameter in parameters:
                    summed = self.state.get(parameter, {}).get("sum")
                    mean = None if summed is None else summed / total
                    parameter.grad = None if mean is None else mean.to(parameter)
                self._inner.step()
            finally:
                for parameter, gradient in zip(parameters, waiting, strict=True):
                    parameter.grad = gradient
        self.state.clear()
        return total > 0

    def state_dict(self) -> dict[str, Any]:
        """The optimizer's state and the open window."""
        windows = enumerate(self.state.get(parameter, {}) for parameter in self._parameters())
        sums = {index: window["sum"].clone() for index, window in windows if "sum" in window}
        weights, last = self._weights, self.steps - 1
        if len(weights) > self.steps:  # The optimizer's step has raised, or `steps` was lowered.
            weights[last:] = [math.fsum(weights[last:])]
        state = {
            "version": _VERSION,
            "optimizer": self._inner.state_dict(),
            "steps": self.steps,
            "weights": weights,
            "sums": sums,
        }
        if any(weights) and not sums:
            state["had_gradients"] = False  # Tells this window from one that has lost its sums.
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resumes from `state_dict`, its `steps` included.

        A damaged state raises ValueError, and changes nothing.
        """
        saved = Saved(state_dict, "wholebatch.optim.Accumulator")
        if "param_groups" in saved.mapping() and "optimizer" not in state_dict:
            raise ValueError(
                "wholebatch.optim.Accumulator: this is not the state of an Accumulator. Load a "
                "plain optimizer's state with accumulator.optimizer.load_state_dict."
            )
        if (version := saved["version"].integer(1)) != _VERSION:
            raise ValueError(
                f"wholebatch.optim.Accumulator: the state has version {version}, "
                f"and this release reads version {_VERSION}. Upgrade wholebatch."
            )
        steps = saved["steps"].integer(1)
        window = _read_window(saved, self._parameters(), steps)
        load_checked(self._inner, saved["optimizer"])
        self.steps = steps
        self.state.clear()
        self.state.update(window)


def _read_window(saved: Saved, parameters: list[Tensor], steps: int) -> dict[Any, Any]:
    """The `state` of an Accumulator that has the saved window."""
    weights = [weight.amount() for weight in saved["weights"].elements()]
    if len(weights) > steps:
        saved["weights"].refuse(f"has {len(weights)} mini-batches, for a window of {steps}")
    sums = saved["sums"].items()
    if sums and not any(weights):
        saved["weights"].refuse("has no weight above 0, although the window has gradients")
    if any(weights) and not sums and saved.mapping().get("had_gradients") is not False:
        saved["sums"].refuse("is empty, although the window has mini-batches")
    state: dict[Any, Any] = {"window": {"weights": weights}}
    for index, entry in sums:
        if type(index) is not int or not 0 <= index < len(parameters):
            saved["sums"].refuse(f"has the key {index!r}, which is the index of no parameter")
        parameter = parameters[index]
        summed = entry.tensor_like(parameter, "gradient").detach()
        state[parameter] = {"sum": summed.to(parameter.device, _sum_type(parameter), copy=True)}
    return state


def _checked_weight(weight: SupportsFloat) -> float:
    if not isinstance(weight, SupportsFloat):
        raise TypeError(f"wholebatch.optim.Accumulator: weight must be a number, not {weight!r}.")
    if not 0 <= (share := float(weight)) < math.inf:
        raise ValueError(
            f"wholebatch.optim.Accumulator: weight counts a mini-batch's rows or tokens, so it "
            f"must be finite and not negative, but it is {share}."
        )
    return share


def _sum_type(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _add(window: dict[str, Tensor], gradient: Tensor, weight: float) -> None:
    gradient = gradient.to(_sum_type(gradient))
    if (summed := window.get("sum")) is None:
        window["sum"] = gradient * weight
    elif summed.is_sparse and not gradient.is_sparse:
        window["sum"] = gradient * weight + summed
    else:
        summed.add_(gradient, alpha=weight)
