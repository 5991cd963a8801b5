"""How long planning takes, the first time and from the cache.

python benchmarks/planning.py
"""

import tempfile
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from models import ResNet, conv4
from torch import Tensor

import wholebatch as wb


def planning_seconds(step: Callable[..., None], batch: tuple[Tensor, ...], **options: Any) -> float:
    """From the end of recording to the report."""
    recorded = 0.0

    def timed(*batch: Tensor) -> None:
        nonlocal recorded
        step(*batch)
        recorded = time.perf_counter()

    wb.plan(timed, *batch, **options)
    return time.perf_counter() - recorded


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


if __name__ == "__main__":
    main()
