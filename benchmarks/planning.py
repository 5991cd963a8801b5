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
ROUNDS = 5

Layer = Callable[[Tensor, Tensor], Tensor]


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


def make_chain(layer: Layer, count: int) -> tuple[Callable[[Tensor], None], Tensor, int]:
    """A step with a chain of barriers, its batch, and a quarter of its unsplit memory."""
    warnings.simplefilter("ignore")
    weight, x = torch.empty(32, 32, requires_grad=True), torch.empty(100_000, 32)

    def step(x: Tensor, layers: int = count) -> None:
        hidden = x @ weight
        for _ in range(layers):
            hidden = layer(hidden, weight)
        hidden.square().mean().backward()

    return step, x, wb.plan(lambda x: step(x, 3), x, memory="1GiB").unsplit_bytes * count // 12


def chain_mebibytes(layer: Layer, count: int) -> float:
    step, x, memory = make_chain(layer, count)
    return peak_mebibytes(lambda: wb.plan(step, x, memory=memory))


def chain_seconds(layer: Layer, count: int, turn: int) -> float:
    step, x, memory = make_chain(layer, count)
    # A cap that no micro-batch reaches, and that keeps the plan from being found in the cache.
    return planning_seconds(step, (x,), memory=memory, micro_batch=len(x) + turn)


def print_growth() -> None:
    print(f"\n{'':<14}{'layers':>8}{'seconds':>9}{'MiB':>7}")
    spawn = multiprocessing.get_context("spawn")
    for name, layer in (("BatchNorm", normalise), ("Sinkhorn", balance)):
        rounds = [[chain_seconds(layer, count, turn) for count in LAYERS] for turn in range(ROUNDS)]
        # Each in a new process, whose heap has no slack yet.
        with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as fresh:
            grown = list(fresh.map(chain_mebibytes, [layer] * len(LAYERS), LAYERS))
        figures = torch.stack([torch.tensor(rounds).median(0).values, torch.tensor(grown)], 1)
        for count, (seconds, mebibytes) in zip(LAYERS, figures.tolist(), strict=True):
            print(f"{name:<14}{count:>8}{seconds:>9.3f}{mebibytes:>7.1f}")
        for time_ratio, memory_ratio in (figures[1:] / figures[:-1]).tolist():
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
