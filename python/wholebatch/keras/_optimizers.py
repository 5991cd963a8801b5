"""The optimizers of a Keras model, on either back end."""

from typing import Any

import keras

from .. import _hosts


def optimizers_of(model: Any) -> list[Any]:
    """The one from `compile`, and those that a `train_step` of the user's finds in attributes."""
    return [value for value in vars(model).values() if isinstance(value, keras.Optimizer)]


def explain_accumulation(model: Any) -> None:
    for optimizer in optimizers_of(model):
        steps = getattr(optimizer, "inner_optimizer", optimizer).gradient_accumulation_steps
        _hosts.explain_accumulation("gradient_accumulation_steps", steps, "batch_size")
