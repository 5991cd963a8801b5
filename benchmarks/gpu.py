"""Steps on a GPU under a budget, against the hand-written loop with the same micro-batch.

    python benchmarks/gpu.py [--rounds N]

The loop is the faster peer, although with BatchNorm it gives another result.
"""

import argparse
import functools
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from measure import MIB, Step, median_seconds
from models import ResNet, mlp
from torch import Tensor, nn

import wholebatch as wb


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(256, 512, 2, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.lstm(x)[0][:, -1]


class Encoder(nn.Module):
    def __init__(self, dropout: float) -> None:
        super().__init__()
        layers = (
            nn.TransformerEncoderLayer(512, 8, 2048, dropout, batch_first=True) for _ in "abcd"
        )
        self.layers = nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x).mean(1)


@dataclass(frozen=True)
class Workload:
    model: Callable[[], nn.Module]
    shape: tuple[int, ...]
    #: The budget is the plain step's memory over this.
    shrink: int = 8
    autocast: bool = False
    #: The batch waits in pinned memory.
    on_host: bool = False


WIDE = functools.partial(mlp, 1024, 4096, 4096, 10)
WORKLOADS = {
    "MLP": Workload(WIDE, (1 << 16, 1024)),
    "MLP from the host": Workload(WIDE, (1 << 15, 1024), shrink=4, on_host=True),
    "ResNet-18": Workload(functools.partial(ResNet, 18), (512, 3, 224, 224), 2, autocast=True),
    "encoder": Workload(functools.partial(Encoder, 0.0), (128, 1024, 512), autocast=True),
    "encoder with dropout": Workload(
        functools.partial(Encoder, 0.1), (128, 1024, 512), autocast=True
    ),
    "LSTM": Workload(Recurrent, (2048, 128, 256)),
    "LSTM under autocast": Workload(Recurrent, (2048, 128, 256), autocast=True),
}


def peak_bytes(step: Step) -> int:
    """By the allocator's own count."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


class Steps:
    """A workload's step in each way. All have run once when this has been built."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        with torch.device("cuda"):
            self.model = workload.model()
        place = {"device": "cpu", "pin_memory": True} if workload.on_host else {"device": "cuda"}
        x = torch.empty(workload.shape, **place).uniform_()
        self.batch = x, torch.zeros(len(x), dtype=torch.long, **place)
        self.plain()
        self.budget = peak_bytes(self.plain) // workload.shrink
        self.budgeted()
        self.micro_batch = min(s.micro_batch for s in self.report.sweeps if s.rows == len(x))
        self.loop()

    def _step(self, batch: Iterable[Tensor], share: float = 1) -> None:
        x, y = (tensor.to("cuda", non_blocking=True) for tensor in batch)
        with torch.autocast("cuda", torch.bfloat16, enabled=self.workload.autocast):
            loss = F.cross_entropy(self.model(x), y)
        (loss * share).backward()

    def plain(self) -> None:
        self._step(self.batch)
        self.model.zero_grad()

    def budgeted(self) -> None:
        with wb.budget(self.budget) as run:
            self._step(wb.split(self.batch))
        assert run.report is not None
        self.report = run.report
        self.model.zero_grad()

    def loop(self) -> None:
        for x, y in zip(*(tensor.split(self.micro_batch) for tensor in self.batch), strict=True):
            self._step((x, y), len(x) / len(self.batch[0]))
        self.model.zero_grad()


def finished(step: Step) -> None:
    step()
    torch.cuda.synchronize()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "wholebatch: under a budget")
    print("| Step | Budget (MiB) | Peak (MiB) | Time over the loop | Over the plain step |")
    print("|---|---|---|---|---|")
    for name, workload in WORKLOADS.items():
        steps = Steps(workload)
        peak = peak_bytes(steps.budgeted)
        torch.cuda.synchronize()
        ways = {"budgeted": steps.budgeted, "loop": steps.loop, "plain": steps.plain}
        times = median_seconds(
            {k: functools.partial(finished, v) for k, v in ways.items()}, args.rounds
        )
        ratios = " | ".join(f"{times['budgeted'] / times[peer]:.2f}" for peer in ("loop", "plain"))
        print(f"| {name} | {steps.budget // MIB} | {peak // MIB} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
