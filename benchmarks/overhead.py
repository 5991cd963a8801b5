"""What the engine itself costs: for each operator, for each micro-batch, and as the batch grows.

python benchmarks/overhead.py
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from measure import Step, median_seconds
from models import ResNet, Transformer, mlp
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

import wholebatch as wb


class Counter(TorchDispatchMode):
    operators = 0

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.operators += 1
        return func(*args, **(kwargs or {}))


def classify(model: nn.Module, x: Tensor, y: Tensor, **options: Any) -> Step:
    def step() -> None:
        model.zero_grad()
        with wb.budget(**options):
            F.cross_entropy(model(wb.split(x)), y).backward()

    step()
    return step


def labelled(x: Tensor) -> tuple[Tensor, Tensor]:
    return x, torch.randint(10, (len(x),))


def text_classifier() -> nn.Module:
    return nn.Sequential(Transformer(100, 16, 64, 4, 0.1), nn.Flatten(), nn.Linear(1024, 10))


def rows_of_one() -> None:
    model, (x, y) = mlp(784, 128, 10), labelled(torch.randn(32, 784))

    def loop() -> None:
        model.zero_grad()
        for row, label in zip(x.split(1), y.split(1), strict=True):
            (F.cross_entropy(model(row), label) / len(x)).backward()

    ours = classify(model, x, y, memory="1GiB", micro_batch=1)
    seconds = median_seconds({"loop": loop, "ours": ours}, rounds=200)
    print(f"784-128-10, 32 micro-batches of 1: {seconds['ours'] / seconds['loop']:.2f} x hand loop")


def batch_that_fits() -> None:
    cases = {
        "784-128-10": (mlp(784, 128, 10), torch.randn(32, 784)),
        "Transformer": (text_classifier(), torch.randint(100, (4, 16))),
        "ResNet-18": (ResNet(18), torch.randn(2, 3, 32, 32)),
    }
    for name, (model, x) in cases.items():
        step = functools.partial(classify, model, *labelled(x), memory="1GiB")
        steps = {"plain": step(enabled=False), "ours": step()}
        with Counter() as counter:
            steps["plain"]()
        seconds = median_seconds(steps, rounds=50)
        extra = (seconds["ours"] - seconds["plain"]) / counter.operators
        print(f"{name}, not split: {extra * 1e6:+.0f} µs for each of {counter.operators} operators")


def tenfold_batch() -> None:
    cases = {
        "MLP": (mlp(784, 512, 512, 10), torch.randn(40_960, 784)),
        "Transformer": (text_classifier(), torch.randint(100, (2560, 16))),
    }
    for name, (model, x) in cases.items():
        batches = {1: x[: len(x) // 10], 10: x}
        steps = {k: classify(model, *labelled(x), memory="16MiB") for k, x in batches.items()}
        seconds = median_seconds(steps, rounds=5)
        print(f"{name}, ten times the batch in 16 MiB: {seconds[10] / seconds[1]:.1f} x the time")


if __name__ == "__main__":
    rows_of_one()
    batch_that_fits()
    tenfold_batch()
