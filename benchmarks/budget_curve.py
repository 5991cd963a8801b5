"""Time against budget for a ResNet-18 step, with and without spill, beside checkpointing.

    python benchmarks/budget_curve.py [--plot docs/budget_curve.png]

All ways take turns in each round. Needs Linux, for the resident set, and matplotlib.
"""

import argparse
import functools
import tempfile
import warnings
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from measure import MIB, median_seconds, peak_mebibytes
from models import ResNet

import wholebatch as wb

BUDGETS = (96, 128, 256, 512)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, default=Path("budget_curve.png"))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "wholebatch: under a budget")
    model, x, y = ResNet(18), torch.randn(128, 3, 112, 112), torch.randint(10, (128,))

    def step(checkpointed: bool = False, budget: int = 0, spill: str | None = None) -> None:
        model.checkpointed = checkpointed
        with wb.budget(budget * MIB or None, spill=spill, enabled=budget > 0):
            F.cross_entropy(model(wb.split(x)), y).backward()
        model.zero_grad()

    with tempfile.TemporaryDirectory() as folder:
        ways = {("plain", 0): step, ("torch.utils.checkpoint", 0): functools.partial(step, True)}
        for name, spill in (("wholebatch", None), ("wholebatch with spill", folder)):
            ways |= {(name, b): functools.partial(step, False, b, spill) for b in BUDGETS}
        step()
        times = median_seconds(ways, args.rounds)
        peaks = {way: peak_mebibytes(run) for way, run in ways.items()}

    plain = times["plain", 0]
    print(f"plain step: {plain:.2f} s\n{'':<24}{'budget':>8}{'resident':>10}{'time':>8}")
    curves: dict[str, list[tuple[float, float]]] = {}
    for (name, budget), peak in peaks.items():
        ratio = times[name, budget] / plain
        print(f"{name:<24}{budget or '':>8}{peak:>10.0f}{ratio:>7.2f}x")
        curves.setdefault(name, []).append((budget or peak, ratio))

    figure = Figure(figsize=(6.5, 4), layout="constrained")
    axes = figure.subplots()
    for name, points in curves.items():
        axes.plot(*zip(*points, strict=True), marker="o", label=name)
    axes.set_xscale("log")
    axes.set_xticks((*BUDGETS, 1024), map(str, (*BUDGETS, 1024)))
    axes.minorticks_off()
    axes.set(
        xlabel="budget, or measured peak (MiB)", ylabel="time over the plain step", ylim=(0, None)
    )
    axes.set_title("ResNet-18, 128 images of 112 x 112")
    axes.legend()
    figure.savefig(args.plot)


if __name__ == "__main__":
    main()
