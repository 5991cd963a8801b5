"""Trains one small Transformer three ways, and compares memory, time and the weights reached.

    python -m wholebatch.demo [TEXT_FILE]

Each line of the file is a sample, padded to the longest. So micro-batches differ in their number of
tokens, and the usual accumulation loop, which averages their mean losses, trains another model.
Then it trains on a single row that is too long for the budget, which no such loop can split.
"""

import argparse
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import wholebatch as wb
from wholebatch._text import read_text

PADDING = 0
LENGTH = 80
PIECES = 8
MIB = 1 << 20
#: The long row has a token for so many bytes of the budget. The plain step needs far more.
BYTES_FOR_A_TOKEN = 8 << 10
LONGEST_ROW = 16_384
LONG_ROW_STEPS = 2


class Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.project(x).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        output: Tensor = x + self.mlp(x)
        return output


class LanguageModel(nn.Module):
    def __init__(self, width: int = 96, length: int = LENGTH) -> None:
        super().__init__()
        self.embed = nn.Embedding(257, width)
        self.position = nn.Parameter(torch.zeros(length, width))
        self.layers = nn.Sequential(Layer(width), Layer(width), nn.LayerNorm(width))
        self.head = nn.Linear(width, 257)

    def forward(self, tokens: Tensor) -> Tensor:
        """The mean loss over all tokens that are not padding."""
        inputs, targets = tokens[:, :-1], tokens[:, 1:]
        logits = self.head(self.layers(self.embed(inputs) + self.position[: inputs.size(1)]))
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=PADDING)


def plain(model: nn.Module, tokens: Tensor, memory: str) -> float:
    loss: Tensor = model(tokens)
    loss.backward()
    return loss.item()


def accumulation_loop(model: nn.Module, tokens: Tensor, memory: str) -> float:
    total = 0.0
    for piece in tokens.chunk(PIECES):
        loss = model(piece) / PIECES
        loss.backward()
        total += loss.item()
    return total


def wholebatch(model: nn.Module, tokens: Tensor, memory: str) -> float:
    with wb.budget(memory):
        loss: Tensor = model(wb.split(tokens))
        loss.backward()
    return loss.item()


WAYS = {"plain": plain, "accumulation loop": accumulation_loop, "wholebatch": wholebatch}


def read_lines(path: Path | None) -> list[bytes]:
    text = "\n".join(topics.values()) if path is None else read_text(path)
    lines = [line.strip().encode()[:LENGTH] for line in text.splitlines() if line.strip()]
    if not lines:
        raise ValueError("it has no lines of text")
    return lines


def batch_of(lines: list[bytes], rows: int) -> Tensor:
    """Random lines, sorted by length as a bucketing loader would have them."""
    chosen = sorted((lines[i] for i in torch.randint(len(lines), (rows,)).tolist()), key=len)
    tokens = [
        [byte + 1 for byte in b"\n" + line] + [PADDING] * (LENGTH - len(line)) for line in chosen
    ]
    return torch.tensor(tokens)


def long_row(lines: list[bytes], length: int) -> Tensor:
    """Consecutive lines, from a random one on."""
    first = int(torch.randint(len(lines), ()))
    text = b"\n".join(lines[(first + index) % len(lines)] for index in range(length + 1))
    return torch.tensor([[byte + 1 for byte in text[: length + 1]]])


def resident_peak() -> int:
    status = Path("/proc/self/status")
    if status.exists():  # On Linux, getrusage would start from the parent's peak.
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


@dataclass
class Outcome:
    peak_bytes: int
    seconds: float
    moved: list[float]


@dataclass
class Job:
    """A batch is `rows` lines, or with one row, `length` tokens of text."""

    lines: list[bytes]
    memory: str
    steps: int
    rows: int
    length: int = LENGTH

    def batch(self) -> Tensor:
        if self.rows == 1:
            return long_row(self.lines, self.length)
        return batch_of(self.lines, self.rows)


def train(way: str, job: Job) -> Outcome:
    torch.manual_seed(0)
    model = LanguageModel(length=job.length)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    start = nn.utils.parameters_to_vector(model.parameters()).detach()
    WAYS[way](model, batch_of(job.lines, PIECES)[:, :5], job.memory)  # Loads the kernels.

    before, began = resident_peak(), time.perf_counter()
    for step in range(1, job.steps + 1):
        optimizer.zero_grad()
        loss = WAYS[way](model, job.batch(), job.memory)
        optimizer.step()
        print(f"\r{way:<18} step {step:>3}/{job.steps}  loss {loss:.4f}", end="", flush=True)
    seconds, peak = time.perf_counter() - began, resident_peak() - before
    print()
    moved = nn.utils.parameters_to_vector(model.parameters()) - start
    return Outcome(peak, seconds, moved.tolist())


def train_alone(way: str, job: Job) -> Outcome:
    """In a process of its own, so that the operating system can tell its peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(train, way, job).result()


def compare(job: Job, ways: list[str], suffix: str = "") -> list[str]:
    """A line of the table for each way."""
    outcomes = {way: train_alone(way, job) for way in ways}
    reference, lines = torch.tensor(outcomes["plain"].moved), []
    for way, outcome in outcomes.items():
        distance = (torch.tensor(outcome.moved) - reference).norm() / reference.norm()
        peak = outcome.peak_bytes / MIB
        lines.append(
            f"{way + suffix:<20}{peak:>9.0f} MiB{outcome.seconds:>8.1f} s{distance:>22.1e}"
        )
    return lines


def compare_on_long_row(lines: list[bytes], memory: str) -> list[str]:
    budget = wb.plan(torch.sum, torch.ones(2), memory=memory).budget_bytes
    length = min(max(LENGTH, budget // BYTES_FOR_A_TOKEN), LONGEST_ROW)
    print(f"\nOne row of {length:,} tokens, which an accumulation loop cannot split\n", flush=True)
    try:
        return compare(
            Job(lines, memory, LONG_ROW_STEPS, 1, length), ["plain", "wholebatch"], ", one row"
        )
    except wb.BudgetError as error:
        return [f"That row needs a budget of {error.needed_bytes / MIB:.1f} MiB."]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m wholebatch.demo",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("text", nargs="?", type=Path, help="default: Python's own help texts")
    parser.add_argument("--memory", default="64MiB", help="wholebatch's budget")
    parser.add_argument("--batch", type=int, default=384, help=f"a multiple of {PIECES}")
    parser.add_argument("--steps", type=int, default=12)
    args = parser.parse_args(argv)
    if args.steps < 1 or args.batch < PIECES or args.batch % PIECES:
        parser.error(f"--steps must be positive, and --batch a positive multiple of {PIECES}")
    try:
        lines = read_lines(args.text)
    except (OSError, ValueError) as error:
        parser.error(f"cannot use {args.text}: {error}")

    print(
        f"{len(lines)} lines of text, batches of {args.batch}, a budget of {args.memory}\n",
        flush=True,
    )
    try:
        wb.budget(args.memory)
        table = compare(Job(lines, args.memory, args.steps, args.batch), list(WAYS))
        table += ["", *compare_on_long_row(lines, args.memory)]
    except (ValueError, wb.BudgetError) as error:
        sys.exit(f"\n{error}")

    print(f"\n{'':<20}{'peak memory':>13}{'time':>10}{'distance from plain':>22}", *table, sep="\n")
    print(
        "\nMemory is the growth of the resident set. Distance is that between the final weights,\n"
        "over how far the plain run's weights moved. About 1e-6 is float32 rounding."
    )


if __name__ == "__main__":
    main()
