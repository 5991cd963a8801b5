"""Runs a Keras model with and without `wrap`, on either back end, and compares the two."""

import keras
import numpy as np
from keras import layers

import wholebatch as wb

ROWS = 44
generator = np.random.default_rng(0)
X, Y = generator.normal(size=(ROWS, 6)), generator.integers(3, size=ROWS)
WEIGHTS = generator.uniform(size=ROWS)
TOKENS = generator.integers(1, 9, size=(ROWS, 5)) * (np.arange(5) <= Y[:, None] + 1)
LOSS = "sparse_categorical_crossentropy"


def use_float64():
    if hasattr(keras.config, "set_x64_mode"):  # Earlier releases have no such switch.
        keras.config.set_x64_mode("explicit_x64")
    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("float64")


def classifier(*hidden, optimizer=None, **options):
    head = layers.Dense(3, "softmax")
    model = keras.Sequential([keras.Input((6,)), layers.Dense(8, "tanh"), *hidden, head])
    model.compile(optimizer or keras.optimizers.SGD(0.1), LOSS, **options)
    return model


def fit(model, x=X, y=Y, **options):
    return model.fit(x, y, batch_size=16, epochs=2, verbose=0, **options).history


def assert_close(actual, expected, tolerance=1e-10):
    keras.tree.assert_same_structure(actual, expected)
    for found, wanted in zip(*map(keras.tree.flatten, (actual, expected)), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=tolerance, atol=tolerance)


def state(model):
    optimizer = getattr(model, "optimizer", None)
    return [v.numpy() for v in model.variables + (optimizer.variables if optimizer else [])]


def assert_same_run(build, run=fit, tolerance=1e-10, **options):
    """Runs a new model with and without the adapter, and returns the wrapped one."""
    outcomes = []
    for is_wrapped in (False, True):
        keras.utils.set_random_seed(0)
        model = build()
        if is_wrapped:
            assert wb.keras.wrap(model, **{"micro_batch": 5, "strict": True} | options) is model
        outcomes.append((run(model), state(model)))
    assert_close(*reversed(outcomes), tolerance)
    assert all(sweep.micro_batch < sweep.rows for sweep in model.report.sweeps)
    return model
