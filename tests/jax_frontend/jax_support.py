"""Steps in JAX and Flax, and the comparison of a wrapped step with the plain one."""

import itertools
import os

os.environ.setdefault("JAX_PLATFORMS", "cpu")

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import wholebatch.jax as wbj

jax.config.update("jax_num_cpu_devices", 2)

#: Takes a quarter of the time to compile.
QUICK = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_parallel_codegen_split_count": 1,
    "xla_llvm_disable_expensive_passes": True,
}
if jax.__version_info__ < (0, 11):
    QUICK["xla_cpu_use_fusion_emitters"] = False


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


def quick(fn):
    return jax.jit(fn, compiler_options=QUICK)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


def integers(limit, *shape):
    return np.random.default_rng([limit, *shape]).integers(limit, size=shape)


def as_numbers(leaf):
    is_key = jnp.issubdtype(jnp.result_type(leaf), jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(leaf) if is_key else leaf)


def assert_same(found, wanted, tolerance=1e-9):
    """Floats may differ by this share of the largest in their array, or of 1e-3 if that is less."""
    assert jax.tree.structure(found) == jax.tree.structure(wanted)
    for (path, a), b in zip(jax.tree.leaves_with_path(found), jax.tree.leaves(wanted), strict=True):
        name = jax.tree_util.keystr(path)
        a, b = as_numbers(a), as_numbers(b)
        assert (a.shape, a.dtype) == (b.shape, b.dtype), name
        if jnp.issubdtype(b.dtype, jnp.inexact):
            a, b = a.astype(complex), b.astype(complex)
            scale = np.abs(b[np.isfinite(b)]).max(initial=1e-3)
            np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * scale, err_msg=name)
        else:
            np.testing.assert_array_equal(a, b, err_msg=name)


def compare(fn, *args, in_axes, micro_batch=3, memory=None, strict=True):
    """Checks that the wrapped step gives what the plain one does, and returns its report."""
    wrapped = wbj.wrap(fn, memory, in_axes=in_axes, micro_batch=micro_batch, strict=strict)
    assert_same(quick(wrapped)(*args), quick(fn)(*args))
    return wrapped.report


def xla_bytes(compiled):
    analysis = compiled.memory_analysis()
    return analysis.temp_size_in_bytes + analysis.output_size_in_bytes


def random_variables(model, *example):
    """Cheaper than `init`, which compiles each initializer."""
    keys = {"params": jax.random.key(0), "dropout": jax.random.key(1)}
    shapes, tree = jax.tree.flatten(jax.eval_shape(model.init, keys, *example))
    dtype = jnp.result_type(float)
    leaves = [0.2 * normal(*s.shape, seed=i) + (s.ndim == 1) for i, s in enumerate(shapes)]
    return jax.tree.unflatten(tree, [leaf.astype(dtype) for leaf in leaves])


class Transformer(nn.Module):
    vocabulary: int = 11
    width: int = 16
    layers: int = 1

    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(self.vocabulary, self.width)
        x = embed(tokens)
        x += self.param("positions", nn.initializers.zeros, x.shape[1:])
        for _ in range(self.layers):
            attention = nn.MultiHeadDotProductAttention(
                2, dropout_rate=0.1, broadcast_dropout=False, deterministic=False
            )
            x += attention(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
            hidden = nn.gelu(nn.Dense(4 * self.width)(nn.LayerNorm()(x)))
            x += nn.Dropout(0.1, deterministic=False)(nn.Dense(self.width)(hidden))
        return embed.attend(nn.LayerNorm()(x))


def transformer_step(rows, length, **sizes):
    """With dropout, a token-weighted loss and the logits. Returns it, its arguments and in_axes."""
    model = Transformer(**sizes)

    def step(params, key, batch):
        def loss(params):
            logits = model.apply(params, batch["tokens"], rngs={"dropout": key})
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"])
            return (losses * batch["weights"]).sum() / batch["weights"].sum(), logits

        return jax.value_and_grad(loss, has_aux=True)(params)

    tokens = integers(model.vocabulary, rows, length)
    weights = integers(3, rows, length).astype(jnp.result_type(float))
    batch = {"tokens": tokens, "labels": np.roll(tokens, -1, 1), "weights": weights}
    return step, (random_variables(model, tokens), jax.random.key(2), batch), (None, None, 0)


class ResNet(nn.Module):
    width: int = 4
    blocks: int = 1

    @nn.compact
    def __call__(self, x):
        def normed(x):
            x = nn.Conv(self.width, (3, 3), use_bias=False)(x)
            return nn.BatchNorm(use_running_average=False)(x)

        x = nn.relu(normed(x))
        for _ in range(self.blocks):
            x = nn.relu(x + normed(nn.relu(normed(x))))
        return nn.Dense(5)(nn.max_pool(x, (2, 2), (2, 2)).mean((1, 2)))


def resnet_step(rows, side, **sizes):
    """With BatchNorm's state and the optimizer's."""
    model, optimizer = ResNet(**sizes), optax.sgd(0.1, momentum=0.9)

    def step(variables, state, images, labels):
        def loss(params):
            logits, new = model.apply(variables | {"params": params}, images, mutable="batch_stats")
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
            return losses.mean(), (new, (logits.argmax(-1) == labels).sum())

        (value, (new, correct)), grads = jax.value_and_grad(loss, has_aux=True)(variables["params"])
        updates, state = optimizer.update(grads, state)
        params = optax.apply_updates(variables["params"], updates)
        return new | {"params": params}, state, grads, value, correct

    images = normal(rows, side, side, 3).astype(jnp.result_type(float))
    variables = random_variables(model, images)
    state = optimizer.init(variables["params"])
    return step, (variables, state, images, integers(5, rows)), (None, None, 0, 0)


def mlp_weights(*widths):
    return [normal(a, b) / a**0.5 for a, b in itertools.pairwise(widths)]


def mlp(weights, x):
    for weight in weights[:-1]:
        x = jnp.tanh(x @ weight)
    return x @ weights[-1]


def contrastive_step(rows, width, tokens=2):
    def embed(weights, x):
        z = mlp(weights, x).mean(1)
        return z / jnp.linalg.norm(z, axis=1, keepdims=True)

    def loss(weights, left, right):
        logits, index = embed(weights, left) @ embed(weights, right).T / 0.1, jnp.arange(rows)
        return -sum(jax.nn.log_softmax(logits, axis)[index, index].mean() for axis in (0, 1))

    views = (normal(rows, tokens, 6, seed=seed) for seed in range(2))
    return jax.value_and_grad(loss), (mlp_weights(6, width, width, width, 4), *views), (None, 0, 0)


def maml_step(rows, width, steps=2):
    """Second order, with a query set of another size than the support set."""

    def loss(weights, x, y):
        return jnp.square(mlp(weights, x) - y).mean()

    def adapted_loss(weights, support, query):
        for _ in range(steps):
            weights = jax.tree.map(
                lambda w, g: w - 0.1 * g, weights, jax.grad(loss)(weights, *support)
            )
        return loss(weights, *query)

    support, query = ((normal(n, 3), normal(n, 1)) for n in (rows, rows + 3))
    return (
        jax.value_and_grad(adapted_loss),
        (mlp_weights(3, width, width, 1), support, query),
        (None, 0, 0),
    )
