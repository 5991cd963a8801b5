"""Checks of a saved optimizer state, which name the entry that is wrong."""

import inspect
import math
import numbers
import reprlib
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer, SparseAdam

#: The attributes that `Optimizer.load_state_dict` replaces.
_LOADED = ("state", "param_groups")


@dataclass(frozen=True)
class Saved:
    """One entry of a saved state. An accessor raises ValueError if the entry is another kind."""

    value: Any
    #: Starts each message.
    reader: str
    path: str = "state"

    def refuse(self, problem: str) -> NoReturn:
        raise ValueError(
            f"{self.reader}: {self.path} {problem}. The state is damaged, or is of another model "
            "or optimizer. Nothing was loaded."
        )

    def _require(self, holds: bool, expected: str) -> None:
        if not holds:
            self.refuse(f"must be {expected}, but is {reprlib.repr(self.value)}")

    def _child(self, key: Any) -> "Saved":
        return Saved(self.value[key], self.reader, f"{self.path}[{key!r}]")

    def __getitem__(self, key: Hashable) -> "Saved":
        if key not in self.mapping():
            self.refuse(f"lacks {key!r}")
        return self._child(key)

    def mapping(self) -> Mapping[Any, Any]:
        self._require(isinstance(self.value, Mapping), "a dict")
        return self.value  # type: ignore[no-any-return]

    def items(self) -> list[tuple[Any, "Saved"]]:
        return [(key, self._child(key)) for key in self.mapping()]

    def elements(self) -> list["Saved"]:
        self._require(isinstance(self.value, list | tuple), "a list")
        return [self._child(index) for index in range(len(self.value))]

    def flag(self) -> bool:
        self._require(isinstance(self.value, bool), "True or False")
        return bool(self.value)

    def integer(self, least: int) -> int:
        number = self._scalar()
        is_valid = isinstance(number, numbers.Integral) and int(number) >= least
        self._require(is_valid, f"an integer, {least} or more")
        return int(number)

    def number(self) -> float:
        number = self._scalar()
        self._require(isinstance(number, numbers.Real) and not math.isnan(number), "a number")
        return float(number)

    def amount(self) -> float:
        self._require(0 <= self.number() < math.inf, "finite and not negative")
        return self.number()

    def tensor_like(self, param: Tensor, noun: str) -> Tensor:
        """Real or complex as `param` is, and of its shape. The precision may differ."""
        self._require(isinstance(self.value, Tensor), "a tensor")
        tensor: Tensor = self.value
        if tensor.shape != param.shape:
            self.refuse(
                f"does not fit: the parameter has shape {tuple(param.shape)}, but its "
                f"{noun} has {tuple(tensor.shape)}"
            )
        if not (tensor.is_complex() if param.is_complex() else tensor.is_floating_point()):
            self.refuse(f"is {tensor.dtype}, but the parameter is {param.dtype}")
        if tensor.is_meta and not param.is_meta:
            self.refuse("is on the meta device, and has no data")
        return tensor

    def _scalar(self) -> Any:
        is_tensor = isinstance(self.value, Tensor) and self.value.numel() == 1
        scalar = self.value.item() if is_tensor else self.value
        return None if isinstance(scalar, bool) else scalar


def states_of(saved: Saved, groups: list[dict[str, Any]]) -> Iterator[tuple[Tensor, Saved]]:
    """Checks PyTorch's layout of a state against `groups`. Yields each parameter that has state."""
    saved_groups = saved["param_groups"].elements()
    if len(saved_groups) != len(groups):
        saved["param_groups"].refuse(f"has {len(saved_groups)} groups, and not {len(groups)}")
    # A parameter's key is its index, or its name in a distributed checkpoint.
    params: dict[int | str, Tensor] = {}
    for saved_group, group in zip(saved_groups, groups, strict=True):
        keys = saved_group["params"].elements()
        if len(keys) != len(group["params"]):
            saved_group.refuse(f"has {len(keys)} parameters, and not {len(group['params'])}")
        for key, param in zip(keys, group["params"], strict=True):
            name = key.value if isinstance(key.value, str) else key.integer(0)
            if params.setdefault(name, param) is not param:
                key.refuse(f"is {name!r}, which already names another parameter")
    for name, state in saved["state"].items():
        if name not in params:
            saved["state"].refuse(f"has the key {name!r}, which is in no parameter group")
        if state.mapping():
            yield params[name], state


def load_checked(optimizer: Optimizer, saved: Saved) -> None:
    """Loads a state into any optimizer, or else raises and leaves it as it was.

    PyTorch's optimizers check little, and may raise when half of a state is loaded. The layout of
    another optimizer's state is not known, so that is left to its own checks.
    """
    is_pytorchs = type(optimizer).__module__.startswith("torch.optim.")
    states = list(states_of(saved, optimizer.param_groups)) if is_pytorchs else []
    before = {name: value for name, value in vars(optimizer).items() if name in _LOADED}
    try:
        try:
            optimizer.load_state_dict(saved.value)
        except (LookupError, TypeError, AttributeError) as error:
            saved.refuse(f"cannot be read by {type(optimizer).__name__}: {error!r}")
        if is_pytorchs:  # Only now, since loading fills in what an older PyTorch did not save.
            _check_loaded(optimizer, saved, dict(states))
    except BaseException:
        vars(optimizer).update(before)
        raise


def _check_loaded(optimizer: Optimizer, saved: Saved, states: dict[Tensor, Saved]) -> None:
    groups = Saved(optimizer.param_groups, saved.reader, saved["param_groups"].path)
    for group in groups.elements():
        group["lr"].amount()
        params = group.value["params"]
        trained = [p for p in params if p.requires_grad and not is_lazy(p) and not p.is_meta]
        ranks = {param.dim(): param for param in trained}
        samples = {rank: _sample_state(type(optimizer), group, p) for rank, p in ranks.items()}
        for param in filter(states.__contains__, params):
            state = Saved(optimizer.state[param], saved.reader, states[param].path)
            for name, sample in samples.get(param.dim(), {}).items():
                entry = state[name]
                if isinstance(sample, Tensor) and sample.dim() and entry.value is not None:
                    # Adafactor keeps a row and a column, which have a size of 1 in the sample too.
                    shape = [param.size(d) if n > 1 else 1 for d, n in enumerate(sample.shape)]
                    entry.tensor_like(torch.empty(shape, dtype=sample.dtype, device="meta"), name)


@torch.no_grad()
def _sample_state(kind: Any, group: Saved, param: Tensor) -> dict[str, Any]:
    """The state that one step under the group's options gives a small parameter of this rank."""
    small = torch.ones([2] * param.dim(), dtype=param.dtype, device=param.device)
    small.grad = small.to_sparse() if kind is SparseAdam else small.clone()
    try:
        trial = kind([small])
        trial.param_groups = [group.value | {"params": [small]}]  # With no defaults filled in.
        inspect.unwrap(kind.step)(trial)  # Without the hooks that all optimizers share.
    except KeyError as error:
        group.refuse(f"lacks {error}")
    except (TypeError, ValueError, RuntimeError) as error:
        group.refuse(f"has options with which {kind.__name__} cannot step: {error}")
    return dict(trial.state[small])
