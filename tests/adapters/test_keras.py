"""Keras on its torch back end gives the same weights, logs and files with and without `wrap`."""

import copy
import doctest
import gzip
import importlib
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import wholebatch as wb

os.environ["KERAS_BACKEND"] = "torch"
keras = pytest.importorskip("keras")
from keras import layers, ops  # noqa: E402

from keras_runs import (  # noqa: E402
    LOSS,
    ROWS,
    TOKENS,
    WEIGHTS,
    X,
    Y,
    assert_close,
    assert_same_run,
    classifier,
    fit,
    state,
    use_float64,
)
from support import needs, requests_to_compile  # noqa: E402

MIB = 1 << 20
generator = np.random.default_rng(1)
use_float64()


@pytest.mark.parametrize(("batch", "micro_batch"), [(32, 32), (32, 8), (32, 1), (256, 32)])
@pytest.mark.parametrize("normalise", [False, True])
def test_an_image_classifier_with_adam_gets_the_weights_of_plain_keras(
    batch, micro_batch, normalise
):
    rows = 2 * batch + batch * 3 // 8
    images, labels = generator.uniform(size=(rows, 784)), generator.integers(10, size=rows)
    weights = []
    for is_wrapped in (False, True):
        keras.utils.set_random_seed(0)
        middle = [layers.BatchNormalization()] * normalise
        hidden, head = layers.Dense(128, "relu"), layers.Dense(10, "softmax")
        model = keras.Sequential([keras.Input((784,)), hidden, *middle, head])
        if is_wrapped:
            model = wb.keras.wrap(model, micro_batch=micro_batch, strict=True)
        model.compile("adam", LOSS, metrics=["accuracy"])
        model.fit(images, labels, batch_size=batch, verbose=0)
        weights.append(model.get_weights())
    assert_close(*weights, tolerance=1e-8)
    assert max(sweep.micro_batch for sweep in model.report.sweeps) <= micro_batch


@needs("keras", "3.14", "the loss reads its labels")
def test_a_plain_step_is_one_sweep():
    model = assert_same_run(lambda: classifier(metrics=["accuracy"]))
    assert len(model.report.sweeps) == 1


@pytest.mark.parametrize(
    "weighting", [{"sample_weight": WEIGHTS}, {"class_weight": {0: 1.0, 1: 3.0, 2: 0.5}}]
)
def test_weights_validation_and_metrics_work_as_before(weighting):
    def build():
        hidden = layers.Dense(4, kernel_regularizer="l2", activity_regularizer="l1")
        top = keras.metrics.SparseTopKCategoricalAccuracy(2)
        return classifier(
            hidden, layers.BatchNormalization(), metrics=[top], weighted_metrics=["accuracy"]
        )

    assert_same_run(build, lambda model: fit(model, validation_split=0.3, **weighting))


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: keras.optimizers.SGD(0.1, momentum=0.9, global_clipnorm=0.1, use_ema=True),
        lambda: keras.optimizers.AdamW(keras.optimizers.schedules.CosineDecay(0.01, 6)),
        pytest.param(
            lambda: keras.optimizers.LossScaleOptimizer(
                keras.optimizers.SGD(), dynamic_growth_steps=2
            ),
            marks=needs("keras", "3.9", "this optimizer does not count its steps"),
        ),
    ],
)
@pytest.mark.parametrize("is_watched", [False, True])
def test_the_optimizer_steps_once_for_each_batch(optimizer, is_watched):
    def build():
        def kernel_norm(_y_true, _y_pred):  # It sees the updated weights.
            return ops.norm(model.layers[0].kernel)

        model = classifier(optimizer=optimizer(), metrics=[kernel_norm] if is_watched else None)
        return model

    assert assert_same_run(build).optimizer.iterations.numpy() == 6


@pytest.mark.parametrize(
    "steps", [1, pytest.param(2, marks=needs("keras", "3.16", "an execution is one step"))]
)
def test_evaluate_predict_and_single_batches_are_split_too(steps):
    def run(model):
        calls = [
            lambda: model.evaluate(X, Y, batch_size=16, verbose=0),
            lambda: model.predict(X, batch_size=16, verbose=0),
            lambda: model.train_on_batch(X, Y),
            lambda: model.test_on_batch(X, Y),
            lambda: model.predict_on_batch(X),
            lambda: fit(model),
        ]
        results = []
        for call in calls:
            before = getattr(model, "report", "plain")
            results.append(call())
            assert before == "plain" or model.report is not before
        return results

    assert_same_run(lambda: classifier(metrics=["accuracy"], steps_per_execution=steps), run)


def test_several_inputs_and_outputs_with_masks():
    def build():
        tokens, extra = keras.Input((5,), dtype="int32"), keras.Input((6,))
        sequence = layers.Embedding(9, 4, mask_zero=True)(tokens)
        sequence = layers.LayerNormalization()(layers.MultiHeadAttention(2, 2)(sequence, sequence))
        joined = layers.Concatenate()([layers.GRU(3)(sequence), extra])
        outputs = {"next": layers.Dense(9, "softmax")(sequence), "size": layers.Dense(1)(joined)}
        model = keras.Model({"tokens": tokens, "extra": extra}, outputs)
        model.compile("sgd", {"next": LOSS, "size": "huber"}, {"next": 1.0, "size": 0.3})
        return model

    x, y = {"tokens": TOKENS[:16], "extra": X[:16]}, {"next": TOKENS[:16], "size": WEIGHTS[:16]}
    assert_same_run(build, lambda model: (fit(model, x, y), model.predict(x, verbose=0)))


def test_metrics_with_thresholds_add_no_sweep():
    def build():
        model = keras.Sequential([keras.Input((6,)), layers.Dense(1, "sigmoid")])
        metrics = [
            keras.metrics.AUC(name="auc"),
            keras.metrics.Precision(name="precision"),
            keras.metrics.RecallAtPrecision(0.5, name="recall"),
        ]
        model.compile("sgd", "binary_crossentropy", metrics=metrics)
        return model

    model = assert_same_run(build, lambda model: fit(model, y=(Y[:, None] > 0) * 1.0))
    assert len(model.report.sweeps) == 1


@pytest.mark.parametrize(("seed", "random"), [(None, "torch"), (1, "counter")])
def test_dropout_can_draw_the_numbers_of_plain_keras(seed, random):
    assert_same_run(lambda: classifier(layers.Dropout(0.5, seed=seed)), random=random)


def test_a_seeded_draw_is_held_whole_and_the_error_says_what_it_needs():
    model = wb.keras.wrap(classifier(layers.Dense(1024), layers.Dropout(0.5, seed=1)), 2 * MIB)
    with pytest.raises(wb.BudgetError, match="Dropout") as caught:
        model.train_on_batch(np.tile(X, (20, 1)), np.tile(Y, 20))
    assert caught.value.needed_bytes > caught.value.budget_bytes == 2 * MIB


class Adversaries(keras.Model):
    """Its generator learns from the critic that the same step has just updated."""

    def __init__(self, width=4):
        super().__init__()
        self.maker = keras.Sequential([keras.Input((2,)), layers.Dense(6)])
        hidden = [layers.Dense(width, "tanh"), layers.BatchNormalization()]
        self.critic = keras.Sequential([keras.Input((6,)), *hidden, layers.Dense(1)])
        self.maker_optimizer = keras.optimizers.SGD(0.1, momentum=0.5)
        self.critic_optimizer = keras.optimizers.SGD(0.1, momentum=0.5)
        self.gap = keras.metrics.Mean(name="gap")
        self.built = True
        self.compile()

    def descend(self, loss, network, optimizer):
        self.zero_grad()
        loss.backward()
        with torch.no_grad():
            weights = network.trainable_weights
            optimizer.apply([weight.value.grad for weight in weights], weights)

    def train_step(self, data):
        real = data[0] if isinstance(data, tuple | list) else data
        fake = self.maker(real[:, :2])
        scores = self.critic(ops.concatenate([real, fake.detach()]), training=True)
        gap = ops.mean(ops.softplus(scores[len(real) :]) + ops.softplus(-scores[: len(real)]))
        self.descend(gap, self.critic, self.critic_optimizer)
        self.descend(-ops.mean(self.critic(fake)), self.maker, self.maker_optimizer)
        self.gap.update_state(gap.detach())
        return {"gap": self.gap.result()}


def test_a_train_step_of_the_users_with_two_optimizers():
    assert_same_run(Adversaries, lambda model: fit(model, y=None), strict=False)


def test_a_step_that_does_not_fit_changes_nothing_and_wrap_can_raise_the_budget():
    def run(model):
        if hasattr(model, "report"):
            with pytest.raises(wb.BudgetError):
                model.train_on_batch(X)
            wb.keras.wrap(model, micro_batch=5)
        return model.train_on_batch(X)

    assert_same_run(lambda: Adversaries(width=20_000), run, memory=3 * MIB, strict=False)


def test_the_budget_need_not_hold_the_update():
    def build():
        return classifier(layers.Dense(512), layers.Dense(1024), optimizer="adam")

    x, y = np.tile(X, (24, 1)), np.tile(Y, 24)
    model = assert_same_run(
        build, lambda model: model.train_on_batch(x, y), 1e-8, memory=8 * MIB, micro_batch=None
    )
    assert 4 * MIB < model.report.peak_bytes <= 8 * MIB < model.report.unsplit_bytes / 2


def test_a_model_may_be_built_by_its_first_prediction():
    def build():
        return keras.Sequential([layers.Dense(4), layers.BatchNormalization()])

    assert_same_run(build, lambda model: model.predict(X, verbose=0))


@pytest.mark.parametrize("is_asked", [False, True])
def test_jit_compile_turns_compile_on(is_asked):
    def run(model):
        model.jit_compile = is_asked and hasattr(model, "report")  # The plain run would be slow.
        return fit(model)

    with requests_to_compile() as request:
        assert_same_run(classifier, run)
    assert request.called == is_asked


def test_callbacks_see_each_real_step_and_a_checkpoint_resumes(tmp_path):
    def run(model):
        path, losses = tmp_path / "last.keras", []
        callbacks = [
            keras.callbacks.LambdaCallback(
                on_train_batch_end=lambda _, logs: losses.append(float(logs["loss"]))
            ),
            keras.callbacks.LearningRateScheduler(lambda _, rate: rate / 2),
            keras.callbacks.ModelCheckpoint(path),
        ]
        fit(model, callbacks=callbacks)
        resumed = keras.saving.load_model(path)
        assert not hasattr(resumed, "report")
        if hasattr(model, "report"):
            wb.keras.wrap(resumed, micro_batch=3)
        return losses, fit(resumed), state(resumed)

    assert_same_run(lambda: classifier(optimizer="adam"), run)


def test_files_and_copies_are_plain_keras(tmp_path):
    model = wb.keras.wrap(classifier(), micro_batch=5)
    fit(model)
    model.save(tmp_path / "model.keras")
    with zipfile.ZipFile(tmp_path / "model.keras") as archive:
        assert json.loads(archive.read("config.json"))["class_name"] == "Sequential"
        assert not any(b"wholebatch" in archive.read(name) for name in archive.namelist())
    twin = copy.deepcopy(model)
    assert_close(twin.predict(X, verbose=0), model.predict(X, verbose=0))
    assert not hasattr(twin, "report")


def test_keras_own_accumulation_is_explained_and_still_works():
    def build():
        return classifier(optimizer=keras.optimizers.SGD(0.1, gradient_accumulation_steps=2))

    with pytest.warns(UserWarning, match="gradient_accumulation_steps=2.*multiply batch_size by 2"):
        assert_same_run(build)


def test_bad_arguments_are_refused_and_leave_the_model_alone():
    model = classifier()
    with pytest.raises(TypeError, match=r"expected a keras\.Model"):
        wb.keras.wrap(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match="lots"):
        wb.keras.wrap(model, "lots")
    with pytest.raises(TypeError, match="microbatch"):
        wb.keras.wrap(model, microbatch=3)
    assert not hasattr(model, "report")
    model.report = "mine"
    with pytest.raises(ValueError, match="Rename it"):
        wb.keras.wrap(model)


def test_the_tensorflow_back_end_is_refused(monkeypatch):
    model = classifier()
    monkeypatch.setattr(keras.backend, "backend", lambda: "tensorflow")
    with pytest.raises(RuntimeError, match="KERAS_BACKEND=torch"):
        wb.keras.wrap(model)


def test_the_default_back_end_is_refused_where_tensorflow_is_missing():
    program = "import wholebatch as wb; wb.keras.wrap(None)"
    environment = os.environ | {"KERAS_BACKEND": "tensorflow"}
    run = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True)
    assert b"Set KERAS_BACKEND=torch" in run.stderr.splitlines()[-1]


@pytest.mark.parametrize("marks", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_on_the_jax_back_end(marks):
    pytest.importorskip("jaxlib")
    tests = Path(__file__).with_name("keras_on_jax.py")
    command = [sys.executable, "-m", "pytest", "--noconftest", "-n0", "-m", marks, tests]
    environment = os.environ | {"KERAS_BACKEND": "jax", "JAX_PLATFORMS": "cpu"}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


@pytest.fixture
def fashion(tmp_path, monkeypatch):
    """The example's `main` on a folder of generated images."""
    for part in ("train", "t10k"):
        arrays = {"images-idx3": (ROWS, 28, 28), "labels-idx1": (ROWS,)}
        for name, shape in arrays.items():
            header = bytes([0, 0, 8, len(shape)]) + np.array(shape, ">u4").tobytes()
            body = generator.integers(10, size=shape, dtype="uint8").tobytes()
            (tmp_path / f"{part}-{name}-ubyte.gz").write_bytes(gzip.compress(header + body))
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    main = importlib.import_module("fashion_mnist").main
    return lambda *args: main(["--data", str(tmp_path), *args])


def test_the_example_compares_its_runs(fashion, capsys):
    fashion("--float64", "--epochs=1", "--micro-batch", "8", "1")
    table = [line.split() for line in capsys.readouterr().out.splitlines()[1:]]
    assert [row[0] for row in table] == ["unwrapped", "8", "1"]
    assert all(row[1] == table[0][1] and float(row[3]) < 1e-8 for row in table)


@pytest.mark.parametrize(
    "content", [b"", b"text", gzip.compress(b"text")[:-9]], ids=["empty", "not gzip", "cut short"]
)
def test_the_example_names_a_bad_file(fashion, tmp_path, capsys, content):
    (tmp_path / "t10k-labels-idx1-ubyte.gz").write_bytes(content)
    with pytest.raises(SystemExit):
        fashion()
    assert "t10k-labels-idx1-ubyte.gz is not" in capsys.readouterr().err


def test_the_docstring_example_runs():
    assert doctest.testmod(wb.keras) == (0, 5)
