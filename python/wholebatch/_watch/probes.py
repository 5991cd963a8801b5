"""Two exact counts that a leak raises even where its bytes are lost in the noise.

Each live autograd graph has an edge to the parameters that it was computed from, and each stray
key adds an entry to an optimizer's state.
"""

import itertools
import weakref
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from .roots import attributes, callers, is_a, variables_of

_MOST_LAYERS = 32
_LAYERS_OF_A_MODEL = 4


class Probes:
    """A sample of the layers, leaves and optimizers in use, held by weak references."""

    def __init__(self) -> None:
        self._layers: list[weakref.ref[nn.Module]] = []
        self._tensors: list[weakref.ref[Tensor]] = []
        self._optimizers: list[weakref.ref[Optimizer]] = []

    def discover(self, objects: tuple[object, ...]) -> None:
        """Looks among the watched objects, the caller's variables and their attributes."""
        values = list(objects)
        for frame in callers():
            values += [*variables_of(frame).values(), *frame.f_globals.values()]
        values += [member for value in list(values) for member in _members(value)]
        found = {id(value): value for value in values}.values()
        layers = [layer for value in found if is_a(value, nn.Module) for layer in _some(value)]
        self._layers = [weakref.ref(layer) for layer in layers[:_MOST_LAYERS]]
        # Not a module's own parameters, since `swap_tensors` refuses those with weak references.
        bare = [] if layers else [value for value in found if is_a(value, Tensor)]
        self._tensors = [weakref.ref(x) for x in bare if x.is_leaf and x.requires_grad][
            :_MOST_LAYERS
        ]
        self._optimizers = [weakref.ref(value) for value in found if is_a(value, Optimizer)]

    def read(self) -> tuple[list[Tensor], int]:
        """The leaves whose graphs are to be counted, and the number of entries."""
        leaves = [
            leaf for ref in self._layers if (layer := ref()) is not None for leaf in _leaves(layer)
        ]
        leaves += [tensor for ref in self._tensors if (tensor := ref()) is not None]
        states = (getattr(optimizer(), "state", ()) for optimizer in self._optimizers)
        return leaves, sum(map(len, states))


def _members(value: object) -> list[object]:
    if type(value) in (list, tuple, dict):
        members: Any = value.values() if type(value) is dict else value
        return list(itertools.islice(members, _MOST_LAYERS))
    return [] if is_a(value, ModuleType) else list(attributes(value).values())


def _leaves(layer: nn.Module) -> Iterable[Tensor]:
    params = attributes(layer).get("_parameters", {})
    return [param for param in params.values() if param is not None][:1]


def _some(model: nn.Module) -> list[nn.Module]:
    """A few of the layers that are being trained, from first to last."""
    if "_modules" not in attributes(model):
        return []
    layers = [layer for layer in model.modules() if any(p.requires_grad for p in _leaves(layer))]
    return layers[:: len(layers) // _LAYERS_OF_A_MODEL + 1] + layers[-1:]
