"""Few-shot classification of Omniglot characters with second-order MAML.

    python examples/omniglot.py omniglot.tar.xz --memory 16MiB

The data follow the MAML paper: 1,200 characters for training and the other 423 for the score, each
in four rotations. The model is a Conv4 with BatchNorm. Its statistics are those of the whole
support or query set, however small the micro-batches are.
"""

import argparse
import io
import tarfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

import wholebatch as wb
from wholebatch.meta import MAML

WAYS = 5  # in evaluation; training on more classes at once learns faster
QUERIES = 3  # for each class in training, beside its one support drawing
SIDE = 28
TEST_SHARE = 423 / 1623


class Task(NamedTuple):
    support: Tensor
    support_labels: Tensor
    query: Tensor
    query_labels: Tensor


def png_files(path: Path) -> Iterator[tuple[PurePath, bytes]]:
    if path.is_dir():
        for file in path.resolve().rglob("*.png"):
            yield file, file.read_bytes()
        return
    with tarfile.open(path) as archive:
        for member in archive:
            if member.name.endswith(".png") and (content := archive.extractfile(member)):
                yield PurePath(member.name), content.read()


def load(path: Path, split: str = "characters") -> tuple[Tensor, Tensor]:
    """Returns the training and the test images, as [character, drawing, 1, SIDE, SIDE]."""
    drawings = defaultdict(list)
    for file, content in sorted(png_files(path)):
        image = Image.open(io.BytesIO(content)).convert("L")
        pixels = np.array(image.resize((SIDE, SIDE), Image.Resampling.BILINEAR))
        drawings[file.parent].append(torch.from_numpy(pixels))

    def characters(part: str) -> Tensor:
        found = [torch.stack(d) for folder, d in drawings.items() if part in folder.parts]
        if len(found) < WAYS:
            raise SystemExit(f"{path}: expected {WAYS} or more characters under {part}/")
        return 1 - torch.stack(found).unsqueeze(2) / 255

    parts = characters("images_background"), characters("images_evaluation")
    if split == "alphabets":
        return parts
    images = torch.cat(parts)
    images = images[torch.randperm(len(images), generator=torch.Generator().manual_seed(0))]
    tested = max(WAYS, round(TEST_SHARE * len(images)))
    return images[:-tested], images[-tested:]


def with_rotations(images: Tensor) -> Tensor:
    """Each quarter turn of a character counts as a new one."""
    return torch.cat([images.rot90(turns, (-2, -1)) for turns in range(4)])


def sample_task(
    images: Tensor, ways: int, generator: torch.Generator, queries: int = QUERIES
) -> Task:
    classes = torch.randperm(images.size(0), generator=generator)[:ways]
    order = torch.rand(len(classes), images.size(1), generator=generator).argsort()
    drawn = images[classes[:, None], order[:, : 1 + queries]]
    labels = torch.arange(len(classes))
    return Task(drawn[:, 0], labels, drawn[:, 1:].flatten(0, 1), labels.repeat_interleave(queries))


def conv4(filters: int, ways: int) -> nn.Module:
    def layer(channels: int, *, pool: bool) -> nn.Module:
        """Halves the side, by pooling or, more cheaply, by striding."""
        return nn.Sequential(
            nn.Conv2d(channels, filters, 3, stride=1 if pool else 2, padding=1, bias=False),
            nn.MaxPool2d(2, ceil_mode=True) if pool else nn.Identity(),
            nn.BatchNorm2d(filters, track_running_stats=False),
        )

    # Labels are arbitrary in each task, so the head starts with no preference among them.
    head = nn.Linear(4 * filters, ways)
    nn.init.zeros_(head.weight)
    nn.init.zeros_(head.bias)
    return nn.Sequential(
        layer(1, pool=False),  # 14 x 14
        nn.ReLU(),
        layer(filters, pool=True),  # 7 x 7
        nn.ReLU(),
        layer(filters, pool=True),  # 4 x 4
        nn.ReLU(),
        layer(filters, pool=False),  # 2 x 2, with no ReLU: centred features adapt better
        nn.Flatten(),
        nn.LayerNorm(4 * filters, elementwise_affine=False),  # No drawing wins by its length.
        head,
    )


def query_logits(maml: MAML, task: Task, *, first_order: bool = False) -> Tensor:
    learner = maml.clone(first_order=first_order)
    ways = len(task.support)  # A task with fewer classes uses the head's first outputs.
    learner.adapt(F.cross_entropy(learner(task.support)[:, :ways], task.support_labels))
    logits: Tensor = learner(task.query)[:, :ways]
    return logits


def accumulate_gradient(maml: MAML, tasks: list[Task]) -> Tensor:
    """Adds the gradient of the mean query loss to the model's, and returns that loss."""
    losses = []
    for task in tasks:
        task = Task(*wb.split(task[:2]), *wb.split(task[2:]))
        loss = F.cross_entropy(query_logits(maml, task), task.query_labels) / len(tasks)
        loss.backward()
        losses.append(loss.detach())
    return torch.stack(losses).sum()


def train(maml: MAML, images: Tensor, args: argparse.Namespace) -> None:
    images = with_rotations(images)
    generator = torch.Generator().manual_seed(args.seed)
    optimizer = torch.optim.Adam(maml.parameters(), args.lr)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.iterations)
    start, losses = time.perf_counter(), []
    for iteration in range(1, args.iterations + 1):
        tasks = [sample_task(images, args.ways, generator) for _ in range(args.tasks)]
        with wb.budget(args.memory, micro_batch=args.micro_batch, enabled=not args.plain) as run:
            loss = accumulate_gradient(maml, tasks)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()

        losses.append(loss.item())
        if iteration == 1 and not args.plain:
            print(run.report)
        if iteration % 200 == 0 or iteration == args.iterations:
            seconds = time.perf_counter() - start
            print(f"iteration {iteration}: loss {np.mean(losses):.4f}, {seconds:.0f} s", flush=True)
            losses.clear()


def evaluate(maml: MAML, images: Tensor, count: int) -> None:
    generator = torch.Generator().manual_seed(0)  # Every run is scored on the same tasks.
    images, scores = with_rotations(images), []
    for _ in range(count):
        task = sample_task(images, WAYS, generator, queries=1)  # As many as shots, as in the paper.
        guesses = query_logits(maml, task, first_order=True).argmax(1)
        scores.append(100 * (guesses == task.query_labels).float().mean().item())
    mean, error = np.mean(scores), np.std(scores) / count**0.5
    print(f"accuracy on {count} {WAYS}-way 1-shot tasks: {mean:.2f} % (standard error {error:.2f})")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected 1 or more, but got {text}")
    return int(text)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="omniglot.tar.xz, or the folder it unpacks to")
    parser.add_argument("--memory", help="the budget, such as 64MiB (default: what is free)")
    parser.add_argument("--micro-batch", type=positive, help="the most rows in a micro-batch")
    parser.add_argument("--plain", action="store_true", help="train in plain PyTorch")
    parser.add_argument("--iterations", type=positive, default=4000, help="outer steps")
    parser.add_argument("--tasks", type=positive, default=1, help="tasks in an outer step")
    parser.add_argument("--ways", type=positive, default=32, help="classes in a training task")
    parser.add_argument("--eval-tasks", type=positive, default=2000, help="tasks to score")
    parser.add_argument("--filters", type=positive, default=64, help="channels of each layer")
    parser.add_argument("--lr", type=float, default=0.005, help="Adam's initial rate")
    parser.add_argument("--inner-lr", type=float, default=1.0, help="the rate of the inner step")
    parser.add_argument(
        "--split",
        choices=["characters", "alphabets"],
        default="characters",
        help="what is held out: 423 random characters, or the 20 alphabets of images_evaluation",
    )
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    if args.ways < WAYS:
        parser.error(f"--ways must be {WAYS} or more")
    if not args.data.exists():
        parser.error(f"{args.data} does not exist")

    training, test = load(args.data, args.split)
    print(f"{len(training)} characters for training, and {len(test)} for the score")
    torch.manual_seed(args.seed)
    maml = MAML(conv4(args.filters, args.ways), args.inner_lr)
    train(maml, training, args)
    evaluate(maml, test, args.eval_tasks)


if __name__ == "__main__":
    main()
