"""Whole steps with the engine's own matrix products, over the same steps with other products.

python benchmarks/products.py
"""

import functools
import itertools

import torch
from measure import Step, median_seconds, processor
from models import Transformer, mlp
from workloads import WORKLOADS, Workload, classifier_loss, full_batch

import wholebatch as wb
from wholebatch import _C

#: The names are those of src/kernels/products.h.
WAYS = [way for way in ("", "dense", "onednn", "blas") if _C.try_products(way)]


def steps_of(workload: Workload, **options: object) -> dict[str, Step]:
    def step(way: str) -> None:
        _C.try_products(way)
        with wb.budget("128MiB", **options):
            workload.step()
        workload.model.zero_grad()

    return {way: functools.partial(step, way) for way in WAYS}


def compare(name: str, steps: dict[str, Step], rounds: int) -> None:
    median_seconds(steps, rounds=1)
    seconds = median_seconds(steps, rounds)
    pairs = ("dense", "onednn"), ("dense", "blas"), ("", "dense")
    cells = (f"{seconds[a] / seconds[b]:.2f}" if b in WAYS else "" for a, b in pairs)
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def perceptron(rows: int, dtype: torch.dtype) -> Workload:
    model = mlp(784, 1024, 10).to(dtype)
    batch = torch.randn(rows, 784, dtype=dtype), torch.randint(10, (rows,))
    return Workload(model, full_batch(classifier_loss(model), *batch), {})


def new_lengths() -> Workload:
    """Each step has a length of its own, as batches of text do."""
    model, lengths = Transformer(1000, 256, 128, 2, 0.0), itertools.count(100)

    def step() -> None:
        tokens = torch.randint(1000, (8, next(lengths)))
        model(wb.split(tokens)).square().mean().backward()

    return Workload(model, step, {})


def main() -> None:
    if "dense" not in WAYS:
        print("The engine has no products of its own for this processor.")
        return
    torch.manual_seed(0)
    print(f"{processor()}\n")
    print("| Workload | Dense loops over oneDNN | Over BLAS | All loops over the dense ones |")
    print("|---|--:|--:|--:|")
    for name in ("MLP", "LM", "padded LM", "contrastive", "MAML"):
        compare(name, steps_of(WORKLOADS[name]()), rounds=9)
    compare("Transformer, a new length each step", steps_of(new_lengths()), rounds=30)
    compare("MLP in float64", steps_of(perceptron(4096, torch.float64)), rounds=5)
    one_by_one = steps_of(perceptron(256, torch.float32), micro_batch=1)
    compare("MLP, `micro_batch=1`", one_by_one, rounds=15)


if __name__ == "__main__":
    main()
