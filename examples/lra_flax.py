"""ListOps and the other Long Range Arena tasks in Flax, at the full batch size.

    python examples/lra_flax.py --memory 4GiB
    python examples/lra_flax.py --model performer --plan

The flags and the models are those of lra.py. The step is an ordinary one, with the optimizer in it.
"""

import argparse
import itertools
import sys
import time
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array
from lra_tasks import PADDING, Task, parse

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


class Classifier(nn.Module):
    """An encoder that reads its answer from a learnt token in front of the sequence."""

    task: Task
    args: argparse.Namespace

    def attend(self, x: Array, is_token: Array) -> Array:
        args = self.args
        projected = nn.Dense(3 * args.width, use_bias=False)(nn.LayerNorm()(x))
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
                dropout_rng=self.make_rng("dropout"),
                dropout_rate=args.dropout,
            )
        return nn.Dense(args.width, use_bias=False)(attended.reshape(x.shape))

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        task, args = self.task, self.args
        dropout = nn.Dropout(args.dropout, deterministic=False)
        tokens = jnp.pad(tokens, [(0, 0), (1, 0)], constant_values=task.vocabulary)
        x = nn.Embed(task.vocabulary + 1, args.width)(tokens)
        x = dropout(x + self.param("position", nn.initializers.normal(0.02), x.shape[1:]))
        for _ in range(args.layers):
            x = x + dropout(self.attend(x, tokens != PADDING))
            hidden = dropout(nn.gelu(nn.Dense(args.mlp)(nn.LayerNorm()(x))))
            x = x + dropout(nn.Dense(args.width)(hidden))
        return nn.Dense(task.classes)(nn.relu(nn.Dense(args.mlp)(nn.LayerNorm()(x[:, 0]))))


def run(args: argparse.Namespace, task: Task) -> None:
    model = Classifier(task, args)
    optimizer = optax.adamw(args.lr, 0.9, 0.98, weight_decay=0.1)
    batches = task.batches(args.batch, args.seed)
    key = jax.random.key(args.seed)

    def start() -> tuple[Tree, Tree]:
        variables = model.init(key, jnp.ones((1, task.length), int))
        return variables, optimizer.init(variables["params"])

    def step(state: Tree, key: Array, tokens: Array, labels: Array) -> tuple[Tree, Array, Array]:
        variables, moments = state

        def loss(params: Tree) -> tuple[Array, Array]:
            logits = model.apply(variables | {"params": params}, tokens, rngs={"dropout": key})
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), logits

        (value, logits), grads = jax.value_and_grad(loss, has_aux=True)(variables["params"])
        updates, moments = optimizer.update(grads, moments, variables["params"])
        variables = variables | {"params": optax.apply_updates(variables["params"], updates)}
        return (variables, moments), value, (logits.argmax(1) == labels).mean()

    options: dict[str, Any] = {"in_axes": (None, None, 0, 0), "micro_batch": args.micro_batch}
    if args.plan:
        arguments = jax.eval_shape(start), key, *next(batches)
        try:
            wholebatch.jax.plan(step, *arguments, memory=1, **options)
        except wholebatch.BudgetError as error:
            print(f"The least budget for a step: {-(-error.needed_bytes // MIB)} MiB\n")
        print(wholebatch.jax.plan(step, *arguments, memory=args.memory, **options))
        return

    budgeted = wholebatch.jax.wrap(step, args.memory, **options)
    jitted = jax.jit(step if args.plain else budgeted, donate_argnums=0)
    state = jax.jit(start)()
    for index, batch in enumerate(itertools.islice(batches, args.steps), 1):
        began = time.perf_counter()
        state, loss, accuracy = jitted(state, jax.random.fold_in(key, index), *batch)
        line = f"step {index}: loss {loss:.4f}, accuracy {accuracy:.3f}"
        if index == 1 and not args.plain:
            print(budgeted.report)
        print(f"{line}, {time.perf_counter() - began:.1f} s", flush=True)


def main(argv: list[str] | None = None) -> None:
    try:
        run(*parse(__doc__.splitlines()[0], argv))
    except (ValueError, wholebatch.BudgetError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
