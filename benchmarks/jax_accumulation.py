"""Times a wrapped Flax Transformer step against accumulation written by hand with `lax.scan`.

    python benchmarks/jax_accumulation.py

The budget is an eighth of what XLA takes for the plain step. The hand-written step gets the
micro-batch that the planner chose, and does the same work: dropout, a token-weighted loss, the
gradient and the logits.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

import wholebatch.jax

MIB = 1 << 20
VOCABULARY = 256
Tree = Any


class Transformer(nn.Module):
    width: int
    layers: int

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        dropout = nn.Dropout(0.1, deterministic=False)
        x = nn.Embed(VOCABULARY, self.width)(tokens)
        x += self.param("positions", nn.initializers.normal(0.02), x.shape[1:])
        for _ in range(self.layers):
            attention = nn.MultiHeadDotProductAttention(4)
            x += dropout(attention(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens)))
            x += dropout(nn.Dense(self.width)(nn.gelu(nn.Dense(4 * self.width)(nn.LayerNorm()(x)))))
        return nn.Dense(VOCABULARY)(nn.LayerNorm()(x))


def by_hand(gradient: Callable[..., Tree], micro_batch: int) -> Callable[..., Tree]:
    def step(params: Tree, key: Array, batch: Tree) -> Tree:
        total = batch["weights"].sum()

        def add(sums: Tree, piece: Tree) -> tuple[Tree, Array]:
            (loss, logits), grads = gradient(params, piece[0], piece[1], total)
            return jax.tree.map(jnp.add, sums, (loss, grads)), logits

        pieces = jax.tree.map(lambda x: x.reshape(-1, micro_batch, *x.shape[1:]), batch)
        keys = jax.random.split(key, len(pieces["tokens"]))
        zeros = jnp.zeros(()), jax.tree.map(jnp.zeros_like, params)
        (loss, grads), logits = lax.scan(add, zeros, (keys, pieces))
        return (loss, logits.reshape(-1, *logits.shape[2:])), grads

    return step


def xla_bytes(compiled: Any) -> int:
    analysis = compiled.memory_analysis()
    return int(analysis.temp_size_in_bytes + analysis.output_size_in_bytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in {
        "batch": 64,
        "length": 128,
        "width": 128,
        "layers": 2,
        "runs": 15,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()

    model, key = Transformer(args.width, args.layers), jax.random.key(0)
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=(args.batch, args.length))
    batch = {"tokens": tokens, "labels": np.roll(tokens, -1, 1), "weights": tokens % 3 / 2}
    arguments = jax.device_put((jax.jit(model.init)(key, tokens[:1]), key, batch))

    def loss(params: Tree, key: Array, batch: Tree, total: Array) -> tuple[Array, Array]:
        logits = model.apply(params, batch["tokens"], rngs={"dropout": key})
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"])
        return (losses * batch["weights"]).sum() / total, logits

    gradient = jax.value_and_grad(loss, has_aux=True)

    def step(params: Tree, key: Array, batch: Tree) -> Tree:
        return gradient(params, key, batch, batch["weights"].sum())

    steps = {"plain": jax.jit(step).lower(*arguments).compile()}
    wrapped = wholebatch.jax.wrap(step, xla_bytes(steps["plain"]) // 8, in_axes=(None, None, 0))
    steps["wholebatch"] = jax.jit(wrapped).lower(*arguments).compile()
    assert wrapped.report is not None
    micro_batch = wrapped.report.sweeps[-1].micro_batch
    if args.batch % micro_batch:
        parser.error(f"the hand-written step needs a --batch that {micro_batch} divides")
    steps["by hand"] = jax.jit(by_hand(gradient, micro_batch)).lower(*arguments).compile()

    seconds: dict[str, list[float]] = {name: [] for name in steps}
    # The two take turns, so that a drifting machine affects both alike.
    for name in ["wholebatch", "by hand"] * (args.runs + 1) + ["plain"] * (args.runs // 2 + 2):
        began = time.perf_counter()
        jax.block_until_ready(steps[name](*arguments))
        seconds[name].append(time.perf_counter() - began)
    medians = {name: statistics.median(times[1:]) for name, times in seconds.items()}
    print(f"JAX {jax.__version__}, {args.batch} rows in micro-batches of {micro_batch}")
    for name, compiled in steps.items():
        print(
            f"{name:>10}  {xla_bytes(compiled) / MIB:6.1f} MiB  {medians[name]:6.3f} s  "
            f"{medians[name] / medians['by hand']:.2f} times by hand"
        )


if __name__ == "__main__":
    main()
