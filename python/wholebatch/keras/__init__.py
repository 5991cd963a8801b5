"""Keras 3 inside a memory budget, on its torch and JAX back ends."""

import importlib
from typing import Any, TypeVar

from .. import _host_versions, _hosts

__all__ = ["wrap"]

_host_versions.require("keras")

Model = TypeVar("Model")

_BACK_END = (
    "wholebatch: Keras is on its {name} back end, which cannot run under a budget. Set "
    "KERAS_BACKEND=torch, or KERAS_BACKEND=jax, in the environment before Keras is imported."
)


def wrap(
    model: Model,
    memory: int | float | str | None = None,
    *,
    micro_batch: int | None = None,
    **options: Any,
) -> Model:
    """Makes each step of `fit`, `evaluate` and `predict` stay inside a budget, and returns `model`.

    Call it before or after `compile`, and again to change the options. `model.report` is that of
    the last step. Saved files and copies of the model are plain Keras.

    Args:
        model: A `keras.Model`. It may have its own `train_step`.
        memory: As for `wholebatch.budget`, and so are the other options. On the JAX back end they
            are those of `wholebatch.jax.wrap`.

    >>> import keras, numpy as np, wholebatch as wb
    >>> model = wb.keras.wrap(keras.Sequential([keras.layers.Dense(1)]), "64MiB", micro_batch=8)
    >>> model.compile("adam", "mse")
    >>> history = model.fit(np.ones((64, 4)), np.ones(64), batch_size=32, verbose=0)
    >>> model.report.sweeps[-1].micro_batch
    8
    """
    try:
        import keras
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] == "tensorflow":  # The default back end.
            raise RuntimeError(_BACK_END.format(name="tensorflow")) from error
        raise
    if (name := keras.backend.backend()) not in ("torch", "jax"):
        raise RuntimeError(_BACK_END.format(name=name))
    if not isinstance(model, keras.Model):
        raise TypeError(
            f"wholebatch.keras.wrap: expected a keras.Model, but got a {type(model).__name__}. "
            "Wrap the model on which you call fit."
        )
    back_end = importlib.import_module(f"{__name__}._{name}")
    adapter = back_end.Adapter(model, memory, {"micro_batch": micro_batch, **options})
    _hosts.add_report(model)
    adapter.install()
    model.train_function = model.test_function = model.predict_function = None
    return model
