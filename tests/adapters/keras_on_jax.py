"""Tests of Keras on its JAX back end. test_keras.py runs them in a process of their own."""

import sys

import jax
import keras
import numpy as np
import pytest
from keras import layers

import wholebatch as wb
from keras_runs import LOSS, TOKENS, WEIGHTS, X, Y, assert_same_run, classifier, fit, use_float64

MIB = 1 << 20
use_float64()
jax.config.update("jax_enable_x64", True)  # Without it, plain Keras fails on argmax in float64.


def test_fit_evaluate_and_predict_with_batch_norm_dropout_and_weights():
    def build():
        hidden = layers.BatchNormalization(), layers.Dropout(0.5, seed=1)
        return classifier(*hidden, optimizer="adam", weighted_metrics=["accuracy"])

    def run(model):
        history = fit(model, X[:32], Y[:32], sample_weight=WEIGHTS[:32])
        scores = model.evaluate(X, Y, batch_size=64, verbose=0)
        return history, scores, model.predict(X, batch_size=64, verbose=0)

    assert assert_same_run(build, run, 1e-9).report.sweeps[-1].rows == len(X)


def test_a_step_that_does_not_fit_loses_nothing_and_a_larger_budget_holds():
    x, y = np.tile(X, (100, 1)), np.tile(Y, 100)

    def run(model):
        if hasattr(model, "report"):
            with pytest.raises(wb.BudgetError):
                fit(model)
            wb.keras.wrap(model, 2 * MIB)
        return model.train_on_batch(x, y)

    report = assert_same_run(lambda: classifier(layers.Dense(256, "tanh")), run, memory=64).report
    assert report.peak_bytes <= 2 * MIB < report.unsplit_bytes / 4


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"steps_per_execution": 2}, {"run_eagerly": True}, {"jit_compile": False}]
)
def test_other_ways_to_execute(options):
    def run(model):
        return fit(model, class_weight={0: 2.0}), model.predict(X, batch_size=16, verbose=0)

    assert_same_run(lambda: classifier(metrics=["accuracy"], **options), run)


@pytest.mark.slow
def test_masked_sequences_with_loss_scaling():
    def build():
        embedding = layers.Embedding(9, 4, mask_zero=True)
        sequence = [embedding, layers.GRU(3, return_sequences=True), layers.Dense(9, "softmax")]
        model = keras.Sequential([keras.Input((5,), dtype="int32"), *sequence])
        model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1)), LOSS)
        return model

    assert_same_run(build, lambda model: fit(model, TOKENS[:32], TOKENS[:32]))


def test_a_saved_file_is_plain_keras(tmp_path):
    wb.keras.wrap(classifier()).save(tmp_path / "model.keras")
    assert not hasattr(keras.saving.load_model(tmp_path / "model.keras"), "report")


def test_keras_own_accumulation_is_explained():
    model = classifier(optimizer=keras.optimizers.SGD(gradient_accumulation_steps=2))
    with pytest.warns(UserWarning, match="gradient_accumulation_steps=2"):
        wb.keras.wrap(model).make_train_function()


def test_options_of_the_torch_back_end_are_refused():
    with pytest.raises(TypeError, match="spill is not an option on the JAX back end"):
        wb.keras.wrap(classifier(), spill="folder")


def test_pytorch_was_not_loaded():
    assert "wholebatch.keras._jax" in sys.modules
    assert "torch" not in sys.modules
