"""Axes that nobody has marked, nested sweeps and values that are made again."""

import contextlib
import importlib
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

import jax_support
import wholebatch
import wholebatch.jax as wbj
from jax_support import assert_same, integers, normal, quick, x64  # noqa: F401
from wholebatch import _planner

pytestmark = pytest.mark.usefixtures("x64")


@contextlib.contextmanager
def trial(seed):
    """The planner draws its axes, its nesting and its micro-batches, whatever the budget."""
    _planner.set_trial(seed)
    try:
        yield
    finally:
        _planner.set_trial()


def gradient(loss):
    return jax.value_and_grad(lambda *args: jnp.sin(loss(*args)).mean(), (0, 1))


def attention(w, x):
    heads = (x @ w).reshape(2, 6, 2, 2)
    scores = jnp.einsum("bqhd,bkhd->bhqk", heads, jnp.cos(heads))
    weights = jax.nn.softmax(jnp.where(jnp.tri(6, dtype=bool), scores, -1e9))
    weights *= jax.random.bernoulli(jax.random.key(0), 0.7, weights.shape)
    return jnp.einsum("bhqk,bkhd->bqhd", weights, heads).reshape(12, 4) @ w.T


def draws(w, x):
    keys = jax.random.split(jax.random.key(1), 2)
    noise = jax.vmap(lambda key: jax.random.normal(key, (6, 4)))(keys)
    flat = jax.random.uniform(keys[0], (48,)) + jnp.arange(48) / 48
    return jnp.tanh(x @ w + noise) * flat.reshape(x.shape)


def movement(w, x):
    h = jnp.tanh(jnp.concatenate([x, jnp.cos(x)], 1) @ w)
    left, right = jnp.split(jnp.pad(h, [(0, 0), (6, 6), (2, 2)]), 2, axis=2)
    return (left[:, 6:18] * right[:, 12:])[:, ::2, 1::2] + jnp.tile(h[:, :6, :1], 2)


def indexing(w, x):
    h = jnp.tanh(x @ w)
    square = jnp.einsum("bid,bjd->bij", h, x)
    picked = h[jnp.arange(2)[:, None], jnp.arange(6), integers(4, 2, 6)]
    summed = w.at[integers(4, 2, 6)].add(h)
    return square[:, jnp.arange(6), jnp.arange(6)] * picked + jnp.square(summed).sum()


def convolution(w, x):
    kernel = jnp.stack([w, w.T]).reshape(4, 2, 4)[..., :3]
    return lax.conv_general_dilated(jnp.sin(x).mT, kernel, [1], "SAME", feature_group_count=2)


def loops(w, x):
    def cell(h, key):
        return jnp.tanh(h @ w) + jax.random.normal(key, h.shape) / 9, jnp.square(h).sum()

    flat = jnp.sin(x).reshape(12, 4)
    h, sums = lax.scan(cell, flat, jax.random.split(jax.random.key(2), 3))
    return lax.map(lambda row: jnp.cos(row @ w), h.reshape(x.shape) * x) + sums.sum()


def ties(w, x):
    h = jnp.tanh(x @ w)
    return h / h.max(1, keepdims=True) + h.max(2, keepdims=True).min(0) + h.prod(1).sum()


LOSSES = attention, draws, movement, indexing, convolution, loops, ties


def check_at_random(step, args, in_axes, seeds):
    wanted = quick(step)(*args)
    for seed in seeds:
        with trial(seed):
            wrapped = wbj.wrap(step, "1GiB", in_axes=in_axes)
            found = quick(wrapped)(*args)
        try:
            assert_same(found, wanted)
        except AssertionError as error:
            error.add_note(f"Seed {seed}:\n{wrapped.report}")
            raise


@pytest.mark.parametrize(
    "seeds", [range(1, 3), pytest.param(range(3, 12), marks=pytest.mark.slow)], ids=["few", "more"]
)
@pytest.mark.parametrize("loss", LOSSES)
def test_any_axes_and_nesting_give_the_plain_result(loss, seeds):
    check_at_random(gradient(loss), (normal(4, 4), normal(2, 6, 4)), (None, 0), seeds)


def compiled(fn, *args):
    return quick(fn).lower(*args).compile()


def test_the_listops_gradient_of_one_row_fits_in_a_quarter(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    flags = ["--length=255", "--layers=1", "--width=8", "--heads=4", "--mlp=8"]
    sizes, task = importlib.import_module("lra_tasks").parse("", flags)
    model = importlib.import_module("lra_flax").Classifier(task, sizes)
    tokens, labels = next(task.batches(1, 0))

    @jax.value_and_grad
    def step(variables, key, tokens, labels):
        logits = model.apply(variables, tokens, rngs={"dropout": key})
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    args = jax_support.random_variables(model, tokens), jax.random.key(1), tokens, labels
    plain = compiled(step, *args)
    budget = jax_support.xla_bytes(plain) // 4
    wrapped = wbj.wrap(step, budget, in_axes=(None, None, 0, 0))
    assert_same(wrapped(*args), plain(*args))
    assert wrapped.report.peak_bytes <= budget
    assert any(sweep.axis.startswith("dimension") for sweep in wrapped.report.sweeps)


def test_a_refusal_breaks_the_memory_down():
    x = jax.ShapeDtypeStruct((64, 1000), float)
    with pytest.raises(
        wholebatch.BudgetError, match=r"(?s)In memory then.*sort at .*test_jax_axes"
    ):
        wbj.plan(lambda x: jnp.sort(x.ravel()).reshape(x.shape) * 2, x, memory=1, in_axes=0)
