"""The weight list of PyTorch's recurrent layers, which is private, and cuDNN's layout of it."""

import itertools
import weakref
from collections.abc import Mapping

import torch
from torch import Tensor, nn


def weights_of(rnn: nn.RNNBase) -> dict[str, Tensor]:
    return {name: getattr(rnn, name) for name in rnn._flat_weights_names}


def point_at(rnn: nn.RNNBase, weights: Mapping[str, Tensor] | None = None) -> None:
    """Rebuilds the layer's list from `weights`, or else from its attributes.

    Left to the layer, that would wait for its next call and, on a GPU, move the weights in place.
    """
    listed = [
        getattr(rnn, name, None) if weights is None else weights[name]
        for name in rnn._flat_weights_names
    ]
    rnn._flat_weights = listed
    rnn._flat_weight_refs = [None if weight is None else weakref.ref(weight) for weight in listed]  # type: ignore[arg-type]


def is_flat(weights: Mapping[str, Tensor]) -> bool:
    """Whether they lie side by side from the start of a buffer, as after `flatten_parameters`."""
    ordered = sorted(weights.values(), key=Tensor.storage_offset)
    if ordered[0].storage_offset() != 0 or not all(map(Tensor.is_contiguous, ordered)):
        return False
    pairs = itertools.pairwise(ordered)
    return all(a.storage_offset() + a.numel() <= b.storage_offset() for a, b in pairs)


def laid_out_like(flat: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Differentiable copies of `values` in one new buffer, at the offsets that they have in `flat`.

    The rest is zero, since cuDNN reads biases even in a layer that has none.
    """
    names = sorted(flat, key=lambda name: flat[name].storage_offset())
    first = flat[names[0]]
    starts = [flat[name].storage_offset() for name in names]
    starts.append(first.untyped_storage().nbytes() // first.element_size())
    pieces = []
    for name, start, after in zip(names, starts, starts[1:], strict=False):
        pieces += [values[name].flatten(), first.new_zeros(after - start - flat[name].numel())]
    views = torch.cat(pieces).split_with_sizes([len(piece) for piece in pieces])[::2]
    return {name: view.view(flat[name].shape) for name, view in zip(names, views, strict=True)}
