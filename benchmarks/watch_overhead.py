"""What a watch adds to a training step of about 50 ms, and what a search costs.

python benchmarks/watch_overhead.py
"""

import argparse
import statistics
import time
import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn

import wholebatch as wb

Step = Callable[[], Tensor]


def training_step(rows: int) -> tuple[nn.Module, Step]:
    """Narrow layers, since a watch pays for each allocation and not for its size."""
    layer = nn.TransformerEncoderLayer(64, 4, 256, 0.0, batch_first=True)
    model = nn.TransformerEncoder(layer, 6, enable_nested_tensor=False)
    optimizer, x = torch.optim.AdamW(model.parameters()), torch.randn(rows, 32, 64)

    def step() -> Tensor:
        optimizer.zero_grad()
        loss: Tensor = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, step


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()

    for rows in range(4, 1024, 2):
        model, step = training_step(rows)
        if min(seconds(step) for _ in range(4)) > 0.048:
            break

    # A machine's speed drifts by more than the overhead, so neighbouring steps are compared.
    def counted() -> float:
        with wb.watch(model):
            return seconds(step)

    plain, ratios = [], []
    for index in range(args.steps):
        before = counted() if index % 2 else None
        plain.append(seconds(step))
        ratios.append((before or counted()) / plain[-1])
    base, counting = statistics.median(plain), statistics.median(ratios) - 1

    with wb.watch(model) as watcher:
        pairs = [(seconds(step), seconds(watcher.step)) for _ in range(args.steps)]
    assert not watcher.findings
    reading = sum(inside for _, inside in pairs) / sum(outside for outside, _ in pairs)

    print(f"a plain step          {1e3 * base:6.1f} ms")
    print(f"counting allocations  {counting:+8.2%}")
    print(f"step(), on average    {reading:+8.2%}")
    print(f"overhead              {counting + reading:+8.2%}")

    with wb.watch(model) as watcher, warnings.catch_warnings(action="ignore"):
        losses, searching = [], 0.0
        for _ in range(20):
            losses.append(step())
            searching += seconds(watcher.step)
    assert watcher.findings
    print(f"step(), over the 20 steps that find a leak  {1e3 * searching:.0f} ms")


if __name__ == "__main__":
    main()
