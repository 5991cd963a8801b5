"""Time against budget for a Llama on one long row, beside the patches that people write for it.

    python benchmarks/long_row.py [--plot docs/long_row.png]

All ways take turns in each round. Needs Linux, for the resident set, transformers and matplotlib.
"""

import argparse
import copy
import functools
import warnings
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from matplotlib.figure import Figure
from measure import MIB, Step, median_seconds, peak_mebibytes
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import wholebatch as wb

TOKENS = 8192
BUDGETS = (192, 256, 384, 768)
TILE = 512


class Tiled(nn.Module):
    """Runs a module on a few tokens at a time, and again in the backward pass."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, x: Tensor) -> Tensor:
        tiles = [checkpoint(self.module, tile, use_reentrant=False) for tile in x.split(TILE, 1)]
        return torch.cat(tiles, 1)


def llama() -> nn.Module:
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "vocab_size": 16000}
    config = transformers.LlamaConfig(num_hidden_layers=4, num_attention_heads=4, **sizes)
    return transformers.LlamaForCausalLM(config).train()


def unchanged(model: nn.Module, ids: Tensor, budget: int = 0) -> None:
    with wb.budget(budget * MIB or None, enabled=budget > 0):
        ids = wb.split(ids)
        model(ids, labels=ids, use_cache=False).loss.backward()
    model.zero_grad()


def with_fused_loss(model: nn.Module, ids: Tensor) -> None:
    hidden = model.model(ids, use_cache=False).last_hidden_state[0, :-1]
    options = nn.LinearCrossEntropyOptions()
    F.linear_cross_entropy(hidden, model.lm_head.weight, ids[0, 1:], options=options).backward()
    model.zero_grad()


def ways_of(model: nn.Module, ids: Tensor) -> dict[tuple[str, int], Step]:
    checkpointed = copy.deepcopy(model)
    checkpointed.gradient_checkpointing_enable()
    tiled = copy.deepcopy(checkpointed)
    for layer in tiled.model.layers:
        layer.mlp = Tiled(layer.mlp)
    peers = {
        "plain": (unchanged, model),
        "linear_cross_entropy": (with_fused_loss, model),
        "+ checkpointing": (with_fused_loss, checkpointed),
        "+ tiled MLP": (with_fused_loss, tiled),
    }
    ways: dict[tuple[str, int], Step] = {
        (name, 0): functools.partial(*peer, ids) for name, peer in peers.items()
    }
    return ways | {("wholebatch", b): functools.partial(unchanged, model, ids, b) for b in BUDGETS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, default=Path("long_row.png"))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "wholebatch: under a budget")
    model, ids = llama(), torch.randint(16000, (1, TOKENS))
    ways = ways_of(model, ids)
    unchanged(model, ids[:, :64], BUDGETS[0])
    times = median_seconds(ways, args.rounds)
    peaks = {way: peak_mebibytes(run) for way, run in ways.items()}

    plain = times["plain", 0]
    print(f"plain step: {plain:.2f} s\n{'':<24}{'budget':>8}{'resident':>10}{'time':>8}")
    curves: dict[str, list[tuple[float, float]]] = {}
    for (name, budget), peak in peaks.items():
        ratio = times[name, budget] / plain
        print(f"{name:<24}{budget or '':>8}{peak:>10.0f}{ratio:>7.2f}x")
        curves.setdefault(name, []).append((peak, ratio))

    figure = Figure(figsize=(6.5, 4), layout="constrained")
    axes = figure.subplots()
    for name, points in curves.items():
        axes.plot(*zip(*points, strict=True), marker="o", label=name)
    axes.set_xscale("log")
    ticks = (128, 256, 512, 1024, 2048)
    axes.set_xticks(ticks, map(str, ticks))
    axes.minorticks_off()
    axes.set(xlabel="resident memory (MiB)", ylabel="time over the plain step", ylim=(0, None))
    axes.set_title(f"Llama, one row of {TOKENS:,} tokens")
    axes.legend()
    figure.savefig(args.plot)


if __name__ == "__main__":
    main()
