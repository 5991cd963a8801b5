"""Whole steps with the engine's own matrix products, over the same steps with other products.

python benchmarks/products.py
"""

import functools

import torch
from measure import Step, median_seconds, processor
from models import mlp
from workloads import WORKLOADS, Workload, classifier_loss, full_batch

import wholebatch as wb
from wholebatch import _C

#: The names are those of src/kernels/products.h.
WAYS = ("", "dense", "onednn", "blas")


def steps_of(workload: Workload, **options: object) -> dict[str, Step]:
    def step(way: str) -> None:
        _C.try_products(way)
        with wb.budget("128MiB", **options):
            workload.step()
        workload.model.zero_grad()

    return {way: functools.partial(step, way) for way in WAYS}


def compare(name: str, steps: dict[str, Step], rounds: int) -> None:
    median_seconds(steps, rounds=1)
    ours, dense, onednn, blas = median_seconds(steps, rounds).values()
    print(
        f"| {name} | {dense / onednn:.2f} | {dense / blas:.2f} | {ours / dense:.2f} |", flush=True
    )


def main() -> None:
    if not all(map(_C.try_products, WAYS)):
        raise SystemExit("This needs an x86 processor with AVX2, and a PyTorch with oneDNN.")
    torch.manual_seed(0)
    print(f"{processor()}\n")
    print("| Workload | Dense loops over oneDNN | Over BLAS | All loops over the dense ones |")
    print("|---|--:|--:|--:|")
    for name in ("MLP", "LM", "padded LM", "contrastive", "MAML"):
        compare(name, steps_of(WORKLOADS[name]()), rounds=5)
    model = mlp(784, 1024, 10)
    step = full_batch(classifier_loss(model), torch.randn(256, 784), torch.randint(10, (256,)))
    compare("MLP, `micro_batch=1`", steps_of(Workload(model, step, {}), micro_batch=1), rounds=15)


if __name__ == "__main__":
    main()
