"""How long planning takes, the first time and from the cache, and how that grows with the step.

    python benchmarks/planning.py

Needs Linux, for the resident set.
"""

import multiprocessing
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import torch.nn.functional as F
from measure import peak_mebibytes
from models import ResNet, conv4
from torch import Tensor

import wholebatch as wb

LAYERS = (30, 300, 3000)
ROUNDS = 3


def planning_seconds(step: Callable[..., None], batch: tuple[Tensor, ...], **options: Any) -> float:
    """From the end of recording to the report."""
    recorded = 0.0

    def timed(*batch: Tensor) -> None:
        nonlocal recorded
        step(*batch)
        recorded = time.perf_counter()

    wb.plan(timed, *batch, **options)
    return time.perf_counter() - recorded


def normalise(hidden: Tensor, weight: Tensor) -> Tensor:
    return F.batch_norm(hidden @ weight, None, None, training=True).tanh()


def balance(hidden: Tensor, weight: Tensor) -> Tensor:
    """One iteration of Sinkhorn's algorithm."""
    hidden = hidden - hidden.logsumexp(0, keepdim=True)
    return hidden - hidden.logsumexp(1, keepdim=True)


def plan_chain(layer: Callable[[Tensor, Tensor], Tensor], count: int) -> tuple[float, float]:
    """Seconds and MiB for a chain of barriers, in a quarter of the memory that it takes unsplit."""
    warnings.simplefilter("ignore")
    weight, x = torch.empty(32, 32, requires_grad=True), torch.empty(100_000, 32)

    def step(x: Tensor, layers: int = count) -> None:
        hidden = x @ weight
        for _ in range(layers):
            hidden = layer(hidden, weight)
        hidden.square().mean().backward()

    memory = wb.plan(lambda x: step(x, 3), x, memory="1GiB").unsplit_bytes * count // 12
    seconds: list[float] = []
    grown = peak_mebibytes(lambda: seconds.append(planning_seconds(step, (x,), memory=memory)))
    return seconds[0], grown


def plan_chain_afresh(layer: Callable[[Tensor, Tensor], Tensor], count: int) -> tuple[float, float]:
    """In a new process, whose heap has no slack yet."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(plan_chain, layer, count).result()


def print_growth() -> None:
    print(f"\n{'':<14}{'layers':>8}{'seconds':>9}{'MiB':>7}")
    for name, layer in (("BatchNorm", normalise), ("Sinkhorn", balance)):
        rounds = [[plan_chain_afresh(layer, count) for count in LAYERS] for _ in range(ROUNDS)]
        medians = torch.tensor(rounds).median(0).values
        for count, (seconds, mebibytes) in zip(LAYERS, medians.tolist(), strict=True):
            print(f"{name:<14}{count:>8}{seconds:>9.3f}{mebibytes:>7.1f}")
        for time_ratio, memory_ratio in (medians[1:] / medians[:-1]).tolist():
            print(f"{'':<14}{'10 x':>8}{time_ratio:>7.1f} x{memory_ratio:>5.1f} x")


def main() -> None:
    warnings.filterwarnings("ignore", "wholebatch: under a budget")
    resnet, maml = ResNet(50), wb.meta.MAML(conv4(20), lr=0.1)

    def classify(x: Tensor, y: Tensor) -> None:
        F.cross_entropy(resnet(x), y).backward()

    def adapt(x: Tensor, y: Tensor) -> None:
        learner = maml.clone()
        for _ in range(20):
            learner.adapt(F.cross_entropy(learner(x), y))
        F.cross_entropy(learner(x), y).backward()

    labels = torch.zeros(256, dtype=torch.long)
    cases = {
        "ResNet-50, 256 images of 224": (classify, (torch.empty(256, 3, 224, 224), labels)),
        "Conv4, 20 inner steps": (adapt, (torch.empty(256, 1, 28, 28), labels)),
    }
    print(f"{'':<30}{'budget':>8}{'spill':>7}{'first':>9}{'cached':>9}")
    with tempfile.TemporaryDirectory() as folder:
        for name, (step, batch) in cases.items():
            for memory, spill in (("4GiB", None), ("512MiB", None), ("512MiB", folder)):
                first, cached = (
                    planning_seconds(step, batch, memory=memory, spill=spill) for _ in range(2)
                )
                case = f"{name:<30}{memory:>8}{'yes' if spill else 'no':>7}"
                print(f"{case}{first:>7.2f} s{cached:>7.2f} s")
    print_growth()


if __name__ == "__main__":
    main()
