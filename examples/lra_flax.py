"""The Long Range Arena in Flax, at the full batch size.

    python examples/lra_flax.py --memory 4GiB
    python examples/lra_flax.py --model performer --plan

The flags and the models are those of lra.py. The step is an ordinary one, with the optimizer in it.
"""

import argparse
import sys
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from lra_tasks import PADDING, Arrays, Batch, Task, fixed_positions, parse, train
from numpy.typing import NDArray

import wholebatch
import wholebatch.jax

MIB = 1 << 20
Tree = Any


def random_features(key: Array, features: int, depth: int) -> Array:
    """Blocks of orthogonal directions, with the lengths of Gaussian vectors."""
    for_directions, for_lengths = jax.random.split(key)
    blocks = jax.random.orthogonal(for_directions, depth, (-(-features // depth),))
    lengths = jnp.linalg.norm(jax.random.normal(for_lengths, (features, depth)), axis=1)
    return blocks.reshape(-1, depth)[:features] * lengths[:, None]


class FavorAttention(nn.Module):
    """The Performer's estimate of softmax attention. Takes [batch, length, heads, depth]."""

    features: int

    @nn.compact
    def __call__(self, query: Array, key: Array, value: Array, is_token: Array) -> Array:
        depth = query.shape[-1]
        projection = self.variable(
            "constants",
            "projection",
            lambda: random_features(self.make_rng("params"), self.features, depth),
        )

        def exponents(x: Array) -> Array:
            x = x * depth**-0.25
            return x @ projection.value.T - jnp.square(x).sum(-1, keepdims=True) / 2

        query = exponents(query)
        key = jnp.where(is_token[:, :, None, None], exponents(key), -jnp.inf)
        # Both shifts cancel in the quotient.
        query = jnp.exp(query - jax.lax.stop_gradient(query).max(-1, keepdims=True))
        key = jnp.exp(key - jax.lax.stop_gradient(key).max((1, 3), keepdims=True))
        summary = jnp.einsum("blhf,blhd->bhfd", key, value)
        weights = jnp.einsum("blhf,bhf->blh", query, key.sum(1))
        return jnp.einsum("blhf,bhfd->blhd", query, summary) / (weights[..., None] + 1e-6)


class Encoder(nn.Module):
    """Gives the vector of a learnt token in front of the sequence, or pools those of all."""

    task: Task
    args: argparse.Namespace
    is_training: bool

    def attend(self, x: Array, is_token: Array) -> Array:
        args = self.args
        projected = nn.Dense(3 * args.qkv, use_bias=False)(nn.LayerNorm()(x))
        query, key, value = jnp.unstack(projected.reshape(*x.shape[:2], 3, args.heads, -1), axis=2)
        if args.model == "performer":
            attended = FavorAttention(args.features)(query, key, value, is_token)
        else:
            attended = nn.dot_product_attention(
                query,
                key,
                value,
                mask=is_token[:, None, None],
                broadcast_dropout=False,
                dropout_rng=self.make_rng("dropout") if self.is_training else None,
                dropout_rate=args.attention_dropout,
                deterministic=not self.is_training,
            )
        return nn.Dense(args.width, use_bias=False)(attended.reshape(*x.shape[:2], -1))

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        task, args = self.task, self.args
        dropout = nn.Dropout(args.dropout, deterministic=not self.is_training)
        tokens = jnp.pad(tokens, [(0, 0), (1, 0)], constant_values=task.vocabulary)
        is_token = tokens != PADDING
        x = nn.Embed(task.vocabulary + 1, args.width, embedding_init=nn.initializers.normal(1))(
            tokens
        )
        if args.positions == "learned":
            x = dropout(x + self.param("position", nn.initializers.normal(0.02), x.shape[1:]))
        else:
            x = dropout(
                x + fixed_positions(args.positions, task.length, args.width).astype(x.dtype)
            )
        for _ in range(args.layers):
            x = x + dropout(self.attend(x, is_token))
            hidden = dropout(nn.gelu(nn.Dense(args.mlp)(nn.LayerNorm()(x))))
            x = x + dropout(nn.Dense(args.width)(hidden))
        if args.pool == "first":
            return nn.LayerNorm()(x[:, 0])
        if args.pool == "max":
            return jnp.where(is_token[..., None], nn.LayerNorm()(x), -jnp.inf).max(1)
        return (nn.LayerNorm()(x) * is_token[..., None]).sum(1) / is_token.sum(1, keepdims=True)


class Classifier(nn.Module):
    task: Task
    args: argparse.Namespace

    @nn.compact
    def __call__(self, tokens: Array, is_training: bool = True) -> Array:
        encode, mlp = Encoder(self.task, self.args, is_training), self.args.mlp
        if self.task.has_pairs:
            a, b = encode(tokens[:, 0]), encode(tokens[:, 1])
            x = nn.relu(nn.Dense(mlp)(jnp.concatenate([a, b, a * b, a - b], 1)))
            x = nn.relu(nn.Dense(-(-mlp // 2))(x))
        else:
            x = nn.relu(nn.Dense(mlp)(encode(tokens)))
        return nn.Dense(self.task.classes)(x)


class Learner:
    framework = "JAX"

    def __init__(self, task: Task, args: argparse.Namespace) -> None:
        self.task, self.args, self.has_stepped = task, args, False
        self.model, self.key = Classifier(task, args), jax.random.key(args.seed)
        # Its rate is 1, and a step scales the updates.
        self.optimizer = optax.adamw(1, 0.9, 0.98, 1e-9, weight_decay=args.weight_decay)
        self.state = jax.eval_shape(self.start) if args.plan else jax.jit(self.start)()
        self.options: dict[str, Any] = {
            "in_axes": (None, None, None, 0, 0),
            "micro_batch": args.micro_batch,
        }
        self.budgeted = wholebatch.jax.wrap(self.update, args.memory, **self.options)
        self.jitted_update = jax.jit(self.update if args.plain else self.budgeted, donate_argnums=0)
        classes = wholebatch.jax.wrap(self.classes, args.memory, in_axes=(None, 0))
        self.jitted_classes = jax.jit(self.classes if args.plain else classes)

    def start(self) -> tuple[Tree, Tree]:
        variables = self.model.init(self.key, self.task.batch(self.task.training, [0])[0])
        return variables, self.optimizer.init(variables["params"])

    def update(
        self, state: Tree, key: Array, lr: Array, tokens: Array, labels: Array
    ) -> tuple[Tree, Array, Array]:
        variables, moments = state

        def loss(params: Tree) -> tuple[Array, Array]:
            logits = self.model.apply(variables | {"params": params}, tokens, rngs={"dropout": key})
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), logits

        (value, logits), grads = jax.value_and_grad(loss, has_aux=True)(variables["params"])
        updates, moments = self.optimizer.update(grads, moments, variables["params"])
        params = jax.tree.map(
            lambda param, update: param + lr * update, variables["params"], updates
        )
        return (variables | {"params": params}, moments), value, (logits.argmax(1) == labels).mean()

    def classes(self, variables: Tree, tokens: Array) -> Array:
        return self.model.apply(variables, tokens, is_training=False).argmax(1)

    def step(self, batch: Batch, index: int, lr: float) -> tuple[float, float]:
        key = jax.random.fold_in(self.key, index)
        self.state, loss, accuracy = self.jitted_update(self.state, key, lr, *batch)
        if not (self.has_stepped or self.args.plain):
            print(self.budgeted.report)
        self.has_stepped = True
        return float(loss), float(accuracy)

    def guess(self, batch: Batch) -> NDArray[Any]:
        return np.asarray(self.jitted_classes(self.state[0], batch[0]))

    def weights(self) -> Arrays:
        return list(map(np.array, jax.tree.leaves(self.state[0])))

    def moments(self) -> Arrays:
        return list(map(np.array, jax.tree.leaves(self.state[1])))

    def restore(self, weights: Arrays, moments: Arrays | None = None) -> None:
        leaves = map(jnp.array, weights + (moments or self.moments()))
        self.state = jax.tree.unflatten(jax.tree.structure(self.state), leaves)


def print_plan(learner: Learner, task: Task, args: argparse.Namespace) -> None:
    batch = next(task.batches(args.batch, args.seed))
    arguments = learner.update, learner.state, learner.key, jnp.float32(args.lr), *batch
    try:
        wholebatch.jax.plan(*arguments, memory=1, **learner.options)
    except wholebatch.BudgetError as error:
        print(f"The least budget for a step: {-(-error.needed_bytes // MIB)} MiB\n")
    print(wholebatch.jax.plan(*arguments, memory=args.memory, **learner.options))


def main(argv: list[str] | None = None) -> None:
    args, task = parse(__doc__.splitlines()[0], argv)
    try:
        learner = Learner(task, args)
        if args.plan:
            print_plan(learner, task, args)
        else:
            train(args, task, learner)
    except (OSError, ValueError, wholebatch.BudgetError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
