"""Long Range Arena: a Transformer or a Performer on long sequences, at the full batch size.

    python examples/lra.py --task pathfinder --preset small --memory 16MiB
    python examples/lra.py --task listops --data lra_release --memory 1GiB --checkpoint listops.npz
    python examples/lra.py --task retrieval --plan

The tasks are ListOps, text, retrieval, image and Pathfinder. Without --data, each uses samples that
need no download.
"""

import argparse
import bisect
import sys
import warnings
import zlib
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from lra_models import Classifier
from lra_tasks import Arrays, Batch, Task, parse, train
from numpy.typing import NDArray
from torch import Tensor

import wholebatch as wb

MIB = 1 << 20
MOMENTS = ("step", "exp_avg", "exp_avg_sq")


class Learner:
    framework = "PyTorch"

    def __init__(self, task: Task, args: argparse.Namespace) -> None:
        torch.manual_seed(args.seed)
        self.args, self.has_stepped = args, False
        self.device = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
        self.model = Classifier(task, args).to(self.device)
        self.optimizer = torch.optim.AdamW(
            self.model.parameters(), args.lr, (0.9, 0.98), 1e-9, args.weight_decay
        )
        options = {
            "memory": args.memory,
            "micro_batch": args.micro_batch,
            "enabled": not args.plain,
        }
        self.budgeted_backward = wb.wrap(self.backward, **options)
        self.budgeted_classes = wb.wrap(lambda tokens: self.model(tokens).argmax(1), **options)

    def tensors(self, batch: Batch) -> list[Tensor]:
        return [torch.tensor(part, device=self.device) for part in batch]

    def backward(self, tokens: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.model(tokens)
        loss = F.cross_entropy(logits, labels)
        loss.backward()
        return loss, (logits.argmax(1) == labels).float().mean()

    def step(self, batch: Batch, index: int, lr: float) -> tuple[float, float]:
        torch.manual_seed(zlib.crc32(f"{self.args.seed} {index}".encode()))
        self.model.train()
        loss, accuracy = self.budgeted_backward(*self.tensors(batch))
        self.optimizer.param_groups[0]["lr"] = lr
        self.optimizer.step()
        self.optimizer.zero_grad()
        if not (self.has_stepped or self.args.plain):
            print(self.budgeted_backward.report)
        self.has_stepped = True
        return loss.item(), accuracy.item()

    @torch.no_grad()
    def guess(self, batch: Batch) -> NDArray[np.int64]:
        self.model.eval()
        return self.budgeted_classes(self.tensors(batch)[0]).numpy(force=True)

    def weights(self) -> Arrays:
        return [tensor.numpy(force=True).copy() for tensor in self.model.state_dict().values()]

    def moments(self) -> Arrays:
        states = self.optimizer.state_dict()["state"]
        return [states[i][name].numpy(force=True) for i in sorted(states) for name in MOMENTS]

    def restore(self, weights: Arrays, moments: Arrays | None = None) -> None:
        names = self.model.state_dict()
        self.model.load_state_dict(dict(zip(names, map(torch.tensor, weights), strict=True)))
        if moments:
            saved = map(torch.tensor, moments)
            count = len(moments) // len(MOMENTS)
            states = {i: {name: next(saved) for name in MOMENTS} for i in range(count)}
            self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": states})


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


def print_plan(learner: Learner, task: Task, args: argparse.Namespace) -> None:
    batch = learner.tensors(next(task.batches(args.batch, args.seed)))

    def plan(memory: int | str | None) -> wb.Report:
        return wb.plan(learner.backward, *batch, memory=memory, micro_batch=args.micro_batch)

    weights = sum(parameter.nbytes for parameter in learner.model.parameters())
    print(f"Weights and optimizer state, outside the budget: {3 * weights / MIB:.0f} MiB")
    print(f"The least budget for a step: {least_mebibytes(plan)} MiB\n")
    print(plan(args.memory))


def main(argv: list[str] | None = None) -> None:
    args, task = parse(__doc__.splitlines()[0], argv)
    try:
        learner = Learner(task, args)
        if args.plan:
            print_plan(learner, task, args)
        else:
            train(args, task, learner)
    except (OSError, ValueError, wb.BudgetError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
