"""Trains one small Transformer three ways, and compares memory, time and the weights reached.

    python -m wholebatch.demo [TEXT_FILE]

Each line of the file is a sample, padded to the longest. So micro-batches differ in their number of
tokens, and the usual accumulation loop, which averages their mean losses, trains another model.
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


class LanguageModel(nn.Module):
    def __init__(self, width: int = 96) -> None:
        super().__init__()
        self.embed = nn.Embedding(257, width)
        self.position = nn.Parameter(torch.zeros(LENGTH, width))
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, "gelu", batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(width, 257)

    def forward(self, tokens: Tensor) -> Tensor:
        """The mean loss over all tokens that are not padding."""
        inputs, targets = tokens[:, :-1], tokens[:, 1:]
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH)
        logits = self.head(self.layers(self.embed(inputs) + self.position, mask))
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


def train(way: str, lines: list[bytes], args: argparse.Namespace) -> Outcome:
    torch.manual_seed(0)
    model = LanguageModel()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    start = nn.utils.parameters_to_vector(model.parameters()).detach()
    WAYS[way](model, batch_of(lines, PIECES), args.memory)  # Loads the kernels.

    before, began = resident_peak(), time.perf_counter()
    for step in range(1, args.steps + 1):
        optimizer.zero_grad()
        loss = WAYS[way](model, batch_of(lines, args.batch), args.memory)
        optimizer.step()
        print(f"\r{way:<18} step {step:>3}/{args.steps}  loss {loss:.4f}", end="", flush=True)
    seconds, peak = time.perf_counter() - began, resident_peak() - before
    print()
    moved = nn.utils.parameters_to_vector(model.parameters()) - start
    return Outcome(peak, seconds, moved.tolist())


def train_alone(way: str, lines: list[bytes], args: argparse.Namespace) -> Outcome:
    """In a process of its own, so that the operating system can tell its peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(train, way, lines, args).result()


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
        outcomes = {way: train_alone(way, lines, args) for way in WAYS}
    except (ValueError, wb.BudgetError) as error:
        sys.exit(f"\n{error}")

    reference = torch.tensor(outcomes["plain"].moved)
    print(f"\n{'':<18}{'peak memory':>13}{'time':>10}{'distance from plain':>22}")
    for way, outcome in outcomes.items():
        distance = (torch.tensor(outcome.moved) - reference).norm() / reference.norm()
        peak = outcome.peak_bytes / MIB
        print(f"{way:<18}{peak:>9.0f} MiB{outcome.seconds:>8.1f} s{distance:>22.1e}")
    print(
        "\nMemory is the growth of the resident set. Distance is that between the final weights,\n"
        "over how far the plain run's weights moved. About 1e-6 is float32 rounding."
    )


if __name__ == "__main__":
    main()
