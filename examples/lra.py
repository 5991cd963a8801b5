"""Long Range Arena: a Transformer or a Performer on long sequences, at the full batch size.

    python examples/lra.py --memory 256MiB
    python examples/lra.py --task text --model performer --data reviews/ --memory 1GiB
    python examples/lra.py --task image --plan

The tasks are ListOps, documents as bytes, and pictures as sequences of pixels. Without --data, the
last two use a stand-in that needs no download.
"""

import argparse
import bisect
import itertools
import sys
import time
import warnings
from collections.abc import Callable

import torch
import torch.nn.functional as F
from lra_tasks import PADDING, Task, parse
from torch import Tensor, nn

import wholebatch as wb

MIB = 1 << 20


class SoftmaxAttention(nn.Module):
    """Takes [batch, heads, length, depth], and holds a [length, length] matrix for each head."""

    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.dropout = dropout

    def forward(self, query: Tensor, key: Tensor, value: Tensor, is_token: Tensor) -> Tensor:
        dropout = self.dropout if self.training else 0.0
        return F.scaled_dot_product_attention(query, key, value, is_token[:, None, None], dropout)


class FavorAttention(nn.Module):
    """The Performer's estimate of softmax attention, from positive orthogonal random features."""

    projection: Tensor

    def __init__(self, depth: int, features: int) -> None:
        super().__init__()
        blocks = [nn.init.orthogonal_(torch.empty(depth, depth)) for _ in range(0, features, depth)]
        lengths = torch.randn(features, depth).norm(dim=1, keepdim=True)
        self.register_buffer("projection", torch.cat(blocks)[:features] * lengths)

    def exponents(self, x: Tensor) -> Tensor:
        x = x * x.size(-1) ** -0.25
        return x @ self.projection.T - x.square().sum(-1, keepdim=True) / 2

    def forward(self, query: Tensor, key: Tensor, value: Tensor, is_token: Tensor) -> Tensor:
        query = self.exponents(query)
        key = self.exponents(key).masked_fill(~is_token[:, None, :, None], -torch.inf)
        # Both shifts cancel in the quotient.
        query = (query - query.detach().amax(-1, keepdim=True)).exp()
        key = (key - key.detach().amax((-2, -1), keepdim=True)).exp()
        return query @ (key.mT @ value) / (query @ key.sum(-2).unsqueeze(-1) + 1e-6)


class Layer(nn.Module):
    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__()
        self.heads = args.heads
        self.project = nn.Sequential(
            nn.LayerNorm(args.width), nn.Linear(args.width, 3 * args.width, bias=False)
        )
        self.attend = (
            FavorAttention(args.width // args.heads, args.features)
            if args.model == "performer"
            else SoftmaxAttention(args.dropout)
        )
        self.merge = nn.Sequential(
            nn.Linear(args.width, args.width, bias=False), nn.Dropout(args.dropout)
        )
        self.mlp = nn.Sequential(
            nn.LayerNorm(args.width),
            nn.Linear(args.width, args.mlp),
            nn.GELU(),
            nn.Dropout(args.dropout),
            nn.Linear(args.mlp, args.width),
            nn.Dropout(args.dropout),
        )

    def forward(self, x: Tensor, is_token: Tensor) -> Tensor:
        query, key, value = self.project(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.merge(self.attend(query, key, value, is_token).transpose(1, 2).flatten(2))
        return x + self.mlp(x)  # type: ignore[no-any-return]


class Classifier(nn.Module):
    """An encoder that reads its answer from a learnt token in front of the sequence."""

    def __init__(self, task: Task, args: argparse.Namespace) -> None:
        super().__init__()
        self.first_token = task.vocabulary
        self.embed = nn.Embedding(task.vocabulary + 1, args.width)
        self.position = nn.Parameter(torch.randn(task.length + 1, args.width) * 0.02)
        self.dropout = nn.Dropout(args.dropout)
        self.layers = nn.ModuleList(Layer(args) for _ in range(args.layers))
        self.head = nn.Sequential(
            nn.LayerNorm(args.width),
            nn.Linear(args.width, args.mlp),
            nn.ReLU(),
            nn.Linear(args.mlp, task.classes),
        )

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = F.pad(tokens, (1, 0), value=self.first_token)
        x = self.dropout(self.embed(tokens) + self.position)
        for layer in self.layers:
            x = layer(x, tokens != PADDING)
        return self.head(x[:, 0])  # type: ignore[no-any-return]


def least_mebibytes(plan: Callable[[int], wb.Report]) -> int:
    """What a refusal asks for is enough, but a little less may do."""

    def needed(mebibytes: int) -> int:
        try:
            with warnings.catch_warnings(action="ignore"):  # That so little memory costs time.
                plan(mebibytes * MIB)
        except wb.BudgetError as error:
            return -(-error.needed_bytes // MIB)
        return mebibytes

    return bisect.bisect_left(range(needed(1)), True, lo=1, key=lambda size: needed(size) == size)


def run(args: argparse.Namespace, task: Task) -> None:
    torch.manual_seed(args.seed)
    model = Classifier(task, args)
    optimizer = torch.optim.AdamW(model.parameters(), args.lr, (0.9, 0.98), weight_decay=0.1)
    batches = (tuple(map(torch.tensor, batch)) for batch in task.batches(args.batch, args.seed))

    def step(tokens: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        logits = model(tokens)
        loss = F.cross_entropy(logits, labels)
        torch.autograd.backward(loss)
        return loss, (logits.argmax(1) == labels).float().mean()

    if args.plan:
        batch = next(batches)

        def plan(memory: int | str | None) -> wb.Report:
            return wb.plan(step, *batch, memory=memory, micro_batch=args.micro_batch)

        weights = sum(parameter.nbytes for parameter in model.parameters())
        print(f"Weights and optimizer state, outside the budget: {3 * weights / MIB:.0f} MiB")
        print(f"The least budget for a step: {least_mebibytes(plan)} MiB\n")
        print(plan(args.memory))
        return

    budgeted = wb.wrap(step, args.memory, micro_batch=args.micro_batch, enabled=not args.plain)
    for index, batch in enumerate(itertools.islice(batches, args.steps), 1):
        began = time.perf_counter()
        loss, accuracy = budgeted(*batch)
        optimizer.step()
        optimizer.zero_grad()
        seconds = time.perf_counter() - began
        if index == 1 and not args.plain:
            print(budgeted.report)
        print(
            f"step {index}: loss {loss:.4f}, accuracy {accuracy:.3f}, {seconds:.1f} s", flush=True
        )


def main(argv: list[str] | None = None) -> None:
    try:
        run(*parse(__doc__.splitlines()[0], argv))
    except (ValueError, wb.BudgetError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
