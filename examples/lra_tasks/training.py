"""The schedule, the scores and the checkpoints, for a learner in any framework."""

import argparse
import collections
import itertools
import json
import math
import time
import zipfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from saving import replacing

from .flags import RECIPE, flag
from .task import Batch, Split, Task

Arrays = list[NDArray[Any]]

CHECKPOINT_FORMAT = 1
#: A step is printed if it comes this many seconds after the last, or is one of the first.
PRINT_SECONDS, FIRST_STEPS = 5, 100


class Learner(Protocol):
    framework: str

    def step(self, batch: Batch, index: int, lr: float) -> tuple[float, float]:
        """Updates the weights, and returns the loss and the accuracy before that."""

    def guess(self, batch: Batch) -> NDArray[Any]:
        """A class for each row."""

    def weights(self) -> Arrays:
        """A copy."""

    def moments(self) -> Arrays:
        """The optimizer's state."""

    def restore(self, weights: Arrays, moments: Arrays | None = None) -> None: ...


def learning_rate(args: argparse.Namespace, index: int) -> float:
    """For the step that `index` counts, from 1."""
    if args.schedule == "constant":
        return float(args.lr)
    if index <= args.warmup:
        return float(args.lr * index / args.warmup)
    if args.schedule == "rsqrt":
        return float(args.lr * math.sqrt(args.warmup / index))
    progress = min(1, (index - args.warmup) / args.decay_steps)
    return float(args.lr * (1 + math.cos(math.pi * progress)) / 2)


@dataclass
class Run:
    args: argparse.Namespace
    task: Task
    learner: Learner
    index: int = 0
    #: The best validation so far.
    best_index: int = 0
    best_accuracy: float = -1
    best_weights: Arrays = field(default_factory=list)

    def score(self, split: Split) -> tuple[float, str]:
        """The accuracy, and a text that also has what the best constant guess would score."""
        count = min(split.size, self.args.scored_rows or split.size)
        indices = [index * split.size // count for index in range(count)]  # Files may be sorted.
        right, classes = 0, collections.Counter[int]()
        for first in range(0, count, self.args.batch):
            batch = self.task.batch(split, indices[first : first + self.args.batch])
            right += int((self.learner.guess(batch) == batch[1]).sum())
            classes.update(batch[1].tolist())
        chance = max(classes.values()) / count
        return right / count, f"{right / count:.4f} on {count} rows (commonest class {chance:.4f})"

    def validate(self) -> None:
        if self.task.validation.size:
            accuracy, text = self.score(self.task.validation)
            print(f"validation after step {self.index}: {text}", flush=True)
            if accuracy > self.best_accuracy:
                self.best_index, self.best_accuracy = self.index, accuracy
                self.best_weights = self.learner.weights()

    def test(self) -> None:
        if not self.task.validation.size or not self.task.test.size:
            print("no test score: the data are too few to hold a tenth out")
        elif not self.best_weights:
            print(f"no test score: the first validation is after step {self.args.validate_every}")
        else:
            self.learner.restore(self.best_weights)
            print(
                f"test with the weights of step {self.best_index}: {self.score(self.task.test)[1]}"
            )

    def recipe(self) -> dict[str, object]:
        splits = self.task.training, self.task.validation, self.task.test
        first_rows = self.task.batch(self.task.training, range(min(8, splits[0].size)))[0]
        data = [*(split.size for split in splits), zlib.crc32(first_rows.tobytes())]
        flags = {flag(name): vars(self.args)[name] for name in RECIPE}
        return {"the framework": self.learner.framework, **flags, "data": data}

    def save(self, path: Path) -> None:
        weights, moments = self.learner.weights(), self.learner.moments()
        groups = {"weights": weights, "moments": moments, "best": self.best_weights}
        facts = {
            "format": CHECKPOINT_FORMAT,
            "recipe": self.recipe(),
            "progress": [self.index, self.best_index, self.best_accuracy],
            "counts": {name: len(arrays) for name, arrays in groups.items()},
        }
        arrays = {f"{name}{i}": each for name in groups for i, each in enumerate(groups[name])}
        with replacing(path) as file:
            np.savez(file, facts=json.dumps(facts), **arrays)

    def load(self, path: Path) -> None:
        try:
            with path.open("rb") as file, np.lib.npyio.NpzFile(file) as saved:
                facts = json.loads(str(saved["facts"]))
                weights, moments, best = (
                    [saved[f"{name}{i}"] for i in range(facts["counts"][name])]
                    for name in ("weights", "moments", "best")
                )
        except (KeyError, ValueError, EOFError, zipfile.BadZipFile):
            raise ValueError("it is no checkpoint of this script, or it is damaged") from None
        if facts["format"] != CHECKPOINT_FORMAT:
            raise ValueError("a newer version of this script wrote it")
        for name, value in self.recipe().items():
            if (then := facts["recipe"].get(name)) != value:
                raise ValueError(
                    f"it was made with {'other data' if name == 'data' else f'{name} {then}'}"
                )
        self.learner.restore(weights, moments)
        self.index, self.best_index, self.best_accuracy = facts["progress"]
        self.best_weights = best


def train(args: argparse.Namespace, task: Task, learner: Learner) -> None:
    """A step's batch, rate and dropout follow from its number, so a run continues exactly."""
    run = Run(args, task, learner)
    if args.checkpoint and args.checkpoint.exists():
        try:
            run.load(args.checkpoint)
        except ValueError as error:
            raise ValueError(
                f"cannot continue from {args.checkpoint}: {error}. Another name starts a new run."
            ) from None
        print(f"continuing after step {run.index}")
    batches = task.batches(args.batch, args.seed, skip=run.index)
    printed = time.perf_counter()
    for batch in itertools.islice(batches, max(0, args.steps - run.index)):
        run.index += 1
        began = time.perf_counter()
        loss, accuracy = learner.step(batch, run.index, learning_rate(args, run.index))
        now = time.perf_counter()
        is_due = run.index % args.validate_every == 0
        is_last = run.index == args.steps
        if is_due or is_last or run.index <= FIRST_STEPS or now - printed > PRINT_SECONDS:
            figures = f"loss {loss:.4f}, accuracy {accuracy:.3f}, {now - began:.1f} s"
            print(f"step {run.index}: {figures}", flush=True)
            printed = now
        if is_due:
            run.validate()
        if args.checkpoint and (is_due or is_last):
            run.save(args.checkpoint)
    run.test()
