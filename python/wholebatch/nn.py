"""Layers for recurrent language models. They behave the same inside and outside a block."""

from collections.abc import Iterable
from typing import Any, SupportsFloat

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import _rnn

__all__ = ["WeightDrop"]


class WeightDrop(nn.Module):
    """DropConnect: calls `module` with dropout applied to some of its weights.

    In training, each call draws one mask for each weight, which holds for the whole batch and all
    time steps. Weights that stay are scaled by 1 / (1 - p), and evaluation uses the raw ones.
    `module` keeps its own parameters under their own names, and none is added.

    Args:
        module: Any module. It is available as `.module`.
        names: The parameters to drop from, as `module.named_parameters()` names them.
        p: The probability of dropping an element.

    >>> import torch, wholebatch as wb
    >>> lstm = wb.nn.WeightDrop(torch.nn.LSTM(8, 16), ["weight_hh_l0"], 0.5)
    >>> output, state = lstm(torch.randn(5, 3, 8))
    >>> output.sum().backward()
    >>> lstm.module.weight_hh_l0.grad.shape
    torch.Size([64, 16])
    """

    def __init__(self, module: nn.Module, names: str | Iterable[str], p: float = 0.5) -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            raise TypeError(f"WeightDrop: expected a module, but got {type(module).__name__}.")
        if isinstance(p, bool) or not isinstance(p, SupportsFloat) or not 0 <= p <= 1:
            raise ValueError(f"WeightDrop: p must be a probability from 0 to 1, not {p!r}.")
        self.module = module
        names = [names] if isinstance(names, str) else list(names)
        self.p = float(p)
        known = [name for name, _ in module.named_parameters(remove_duplicate=False)]
        if not names or any(name not in known for name in names):
            raise ValueError(
                f"WeightDrop: expected names among {known}, which are the parameters of this "
                f"{type(module).__name__}, but got {names}."
            )
        self.names = tuple(dict.fromkeys(_first_name(module, name) for name in names))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        rnns = {
            f"{path}." if path else "": layer
            for path, layer in self.module.named_modules()
            if isinstance(layer, nn.RNNBase)
        }
        for rnn in rnns.values():
            _restore_layout(rnn)
        if not self.training or self.p == 0:
            return self.module(*args, **kwargs)
        weights = {name: F.dropout(self._raw(name), self.p) for name in self.names}
        try:
            for prefix, rnn in rnns.items():
                weights |= _prepare(rnn, prefix, weights)
            return torch.func.functional_call(self.module, weights, args, kwargs, tie_weights=False)
        finally:
            for rnn in rnns.values():
                _rnn.point_at(rnn)

    def extra_repr(self) -> str:
        return f"names={list(self.names)}, p={self.p}"

    def _raw(self, name: str) -> Tensor:
        # Not `get_parameter`: in a meta-learner this is a fast weight, and no `Parameter`.
        path, _, attribute = name.rpartition(".")
        weight: Tensor = getattr(self.module.get_submodule(path), attribute)
        return weight


def _first_name(module: nn.Module, name: str) -> str:
    """A layer may be listed twice. Swapped under both names, it would keep the masked weight."""
    path, _, attribute = name.rpartition(".")
    layer = module.get_submodule(path)
    path = next(path for path, each in module.named_modules() if each is layer)
    return f"{path}.{attribute}" if path else attribute


def _restore_layout(rnn: nn.RNNBase) -> None:
    """`deepcopy` gives each weight a buffer of its own, and cuDNN would warn at every call."""
    weights = _rnn.weights_of(rnn)
    on_gpu = all(weight.is_cuda and isinstance(weight, nn.Parameter) for weight in weights.values())
    if on_gpu and not _rnn.is_flat(weights):
        _rnn.point_at(rnn)
        rnn.flatten_parameters()


def _prepare(rnn: nn.RNNBase, prefix: str, dropped: dict[str, Tensor]) -> dict[str, Tensor]:
    """Points a recurrent layer at its weights for one call, and returns those that are not raw."""
    raw = _rnn.weights_of(rnn)
    new = {name: dropped[prefix + name] for name in raw if prefix + name in dropped}
    # The tensors of a `torch.func` transform show no buffer.
    if new and _rnn.is_flat(raw) and all(torch.func.debug_unwrap(w) is w for w in raw.values()):
        new = _rnn.laid_out_like(raw, raw | new)
    _rnn.point_at(rnn, raw | new)
    return {prefix + name: weight for name, weight in new.items()}
