"""Contrastive training of a text encoder, against the negatives of all processes.

    torchrun --nproc-per-node 2 examples/contrastive.py --batch 1024 --memory 64MiB

The encoder learns to match the two halves of a line. The step is written for one batch, with no
all-gather, and its result does not depend on the number of processes. Without --text, the lines are
those of Python's own manual.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from launch import make_parser, own_memory, own_share, positive, process_group, say
from torch import Tensor, nn

import wholebatch as wb

PADDING = 0
SHORTEST_LINE, LONGEST_LINE = 16, 128  # in bytes; longer lines are cut


class Encoder(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(257, width, PADDING)
        self.body = nn.Sequential(
            nn.Conv1d(width, 2 * width, 5, padding=2), nn.GELU(), nn.Dropout(0.1)
        )
        self.head = nn.Sequential(nn.BatchNorm1d(2 * width), nn.Linear(2 * width, width))

    def forward(self, tokens: Tensor) -> Tensor:
        is_token = (tokens != PADDING)[:, None]
        features = (self.body(self.embed(tokens).mT) * is_token).sum(2) / is_token.sum(2)
        return F.normalize(self.head(features))


def read_lines(path: Path | None) -> list[bytes]:
    text = "\n".join(topics.values()).encode() if path is None else path.read_bytes()
    lines = (line.strip()[:LONGEST_LINE] for line in text.splitlines())
    return list(dict.fromkeys(line for line in lines if len(line) >= SHORTEST_LINE))


def pad_alike(texts: list[bytes], device: torch.device) -> Tensor:
    """Pads to the longest text of any process. Only the number of rows may differ between them."""
    longest = torch.tensor(max(map(len, texts), default=0), device=device)
    dist.all_reduce(longest, dist.ReduceOp.MAX)
    tokens = torch.full((len(texts), int(longest)), PADDING)
    for row, text in zip(tokens, texts, strict=True):
        row[: len(text)] = torch.tensor(list(text)) + 1
    return tokens.to(device)


def train(args: argparse.Namespace, lines: list[bytes], device: torch.device) -> dict[str, float]:
    """Runs in every process of the default group. Returns the last step's figures."""
    torch.manual_seed(args.seed)
    encoder = Encoder(args.width).to(device)
    wb.distributed.broadcast(encoder)
    optimizer = torch.optim.AdamW(encoder.parameters(), args.lr)
    shuffler = torch.Generator().manual_seed(args.seed)

    for step in range(1, args.steps + 1):
        chosen = torch.randperm(len(lines), generator=shuffler)[: args.batch].tolist()
        own = [lines[chosen[index]] for index in own_share(len(chosen))]
        starts = pad_alike([line[: len(line) // 2] for line in own], device)
        ends = pad_alike([line[len(line) // 2 :] for line in own], device)
        with wb.budget(
            own_memory(args, device), micro_batch=args.micro_batch, batch_across=dist.group.WORLD
        ) as run:
            starts, ends = wb.split((starts, ends))  # From here on, the rows of all processes.
            logits = 10 * encoder(starts) @ encoder(ends).T
            targets = torch.arange(len(logits), device=device)
            loss = (F.cross_entropy(logits, targets) + F.cross_entropy(logits.T, targets)) / 2
            torch.autograd.backward(loss)
            accuracy = (logits.argmax(1) == targets).float().mean()
        optimizer.step()
        optimizer.zero_grad()

        if step == 1:
            say(run.report)
        if step == 1 or step % 10 == 0 or step == args.steps:
            say(f"step {step}: loss {loss.item():.4f}, accuracy {accuracy.item():.3f}")
    return {"loss": loss.item(), "accuracy": accuracy.item()}


def parse(
    parser: argparse.ArgumentParser, argv: list[str] | None
) -> tuple[argparse.Namespace, list[bytes]]:
    parser.add_argument("--text", type=Path, help="a file with a passage on each line")
    parser.add_argument("--batch", type=positive, default=512, help="pairs, of all processes")
    parser.add_argument("--steps", type=positive, default=100)
    parser.add_argument("--width", type=positive, default=64, help="of an embedding")
    parser.add_argument("--lr", type=float, default=0.005)
    args = parser.parse_args(argv)
    try:
        lines = read_lines(args.text)
    except OSError as error:
        parser.error(str(error))
    if min(len(lines), args.batch) < 2:
        parser.error(f"a batch needs two different lines of {SHORTEST_LINE} bytes or more")
    return args, lines


def main(argv: list[str] | None = None) -> None:
    args, lines = parse(make_parser(__doc__), argv)
    with process_group(args.cpu) as device:
        train(args, lines, device)


if __name__ == "__main__":
    main()
