"""wholebatch beside the plain step and the other ways of saving memory.

    python benchmarks/peers.py [--plot docs/peers.png] [WORKLOAD ...]

The budget is the memory of the thriftiest peer, or an eighth of the plain step's where no peer
saves any. The last table also gives the time over that of the step's products alone.
Needs Linux, matplotlib, higher, and a C++ compiler for torch.compile.
"""

import argparse
import functools
import multiprocessing
import warnings
from pathlib import Path

import torch
from matplotlib.figure import Figure
from measure import MIB, Step, median_seconds, peak_mebibytes, processor, products_of
from workloads import PIECES, WORKLOADS, Workload

import wholebatch as wb

PLAIN, PRODUCTS, OURS, COMPILED = "plain", "products", "wholebatch", "wholebatch, compiled"
Figures = dict[str, float]


def ways(workload: Workload, mebibytes: float | None) -> dict[str, Step]:
    """Each way of taking the step, from no gradients to none, after one turn to warm up."""

    def budgeted(compile: bool = False) -> None:
        with wb.budget(int(mebibytes * MIB), compile=compile):
            workload.step()

    def cleared(step: Step) -> None:
        step()
        workload.model.zero_grad()

    steps = {PLAIN: workload.step} | workload.peers
    if mebibytes:
        steps |= {OURS: budgeted, COMPILED: functools.partial(budgeted, compile=True)}
    steps = {name: functools.partial(cleared, step) for name, step in steps.items()}
    median_seconds(steps, rounds=1)
    return steps


def build(name: str) -> Workload:
    warnings.filterwarnings("ignore", "wholebatch: under a budget")
    torch.manual_seed(0)
    return WORKLOADS[name]()


def peers_memory(name: str) -> Figures:
    return {way: peak_mebibytes(step) for way, step in ways(build(name), None).items()}


def times_and_memory(name: str, budget: float, rounds: int) -> tuple[Figures, Figures]:
    steps = ways(build(name), budget)
    seconds = median_seconds(steps | {PRODUCTS: products_of(steps[PLAIN])}, rounds)
    return seconds, {way: peak_mebibytes(steps[way]) for way in (OURS, COMPILED)}


def summary(name: str, seconds: Figures, products: float) -> str:
    peer = min(seconds.keys() - {OURS, COMPILED}, key=seconds.__getitem__)
    ratios = (seconds[way] / over for over in (seconds[peer], products) for way in (OURS, COMPILED))
    return f"| {name} | {peer} | {' | '.join(f'{ratio:.2f}' for ratio in ratios)} |"


def draw(path: Path, results: dict[str, tuple[Figures, Figures]]) -> None:
    figure = Figure(figsize=(9, 5.5), layout="constrained")
    colours = {OURS: "C3", COMPILED: "C1"}
    handles = {}
    for index, (name, (seconds, peaks)) in enumerate(results.items(), 1):
        axes = figure.add_subplot(2, (len(results) + 1) // 2, index, title=name)
        for way in seconds:
            colour = colours.setdefault(way, f"C{len(colours) + 2}")
            marker = "*" if way in (OURS, COMPILED) else "o"
            (handles[way],) = axes.plot(peaks[way], seconds[way], marker, color=colour, ms=10)
        axes.set(xlim=(0, 1.1 * max(peaks.values())), ylim=(0, 1.1 * max(seconds.values())))
    figure.supylabel("seconds a step")
    figure.supxlabel("growth of the resident set (MiB)")
    figure.legend(handles.values(), handles, loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=", ".join(WORKLOADS))
    parser.add_argument("--plot", type=Path, default=Path("peers.png"))
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(unknown)}")

    results, summaries = {}, []
    print("| Workload | Way | MiB | Seconds |\n|---|---|--:|--:|")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name in args.workloads or WORKLOADS:
            peaks = pool.apply(peers_memory, (name,))
            least = min(peaks.values())
            budget = least if least < 0.8 * peaks[PLAIN] else peaks[PLAIN] / PIECES
            seconds, ours = pool.apply(times_and_memory, (name, budget, args.rounds))
            products, peaks = seconds.pop(PRODUCTS), peaks | ours
            summaries.append(summary(name, seconds, products))
            results[name] = seconds, peaks
            for way, taken in seconds.items():
                label = name if way == PLAIN else ""
                print(f"| {label} | {way} | {peaks[way]:.0f} | {taken:.2f} |", flush=True)
    print(f"\n{processor()}\n")
    print("| Workload | Fastest peer | Time over it | Compiled | Over the products | Compiled |")
    print("|---|---|--:|--:|--:|--:|", *summaries, sep="\n")
    draw(args.plot, results)


if __name__ == "__main__":
    main()
