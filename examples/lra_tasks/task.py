"""A task, its three splits, and their batches."""

import functools
import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self, TypeVar

import numpy as np
from numpy.typing import NDArray

#: Tokens of shape [rows, length] or [rows, 2, length], padded on the right, and their labels.
Batch = tuple[NDArray[np.int32], NDArray[np.int64]]
#: One sequence of symbols or a pair of them, and a label.
Sample = tuple[list[bytes], int]
T = TypeVar("T")

PADDING = 0


@dataclass(frozen=True)
class Split:
    """Samples that are read or generated when they are asked for."""

    size: int
    sample: Callable[[int], Sample]

    @classmethod
    def of(cls, items: Sequence[T], read: Callable[[T], Sample]) -> Self:
        return cls(len(items), lambda index: read(items[index]))

    @classmethod
    def generated(cls, name: str, size: int, draw: Callable[[random.Random], Sample]) -> Self:
        """The samples depend on `name` alone, so every run is scored on the same ones."""
        return cls(size, lambda index: draw(random.Random(f"{name} {index}")))


def hold_out(items: Sequence[T], tenths: int) -> list[list[T]]:
    """The items for training, and then that many parts of a tenth each. They never change."""
    shuffled, tenth = random.Random(0).sample(items, len(items)), len(items) // 10
    held = [shuffled[index * tenth : (index + 1) * tenth] for index in range(tenths)]
    return [shuffled[tenths * tenth :], *held]


@dataclass(frozen=True)
class Task:
    """Labelled sequences of at most `length` symbols, which are the integers below `symbols`."""

    symbols: int
    classes: int
    length: int
    training: Split
    validation: Split
    test: Split
    has_pairs: bool = False

    @property
    def vocabulary(self) -> int:
        """The number of tokens, which are `PADDING` and each symbol plus one."""
        return self.symbols + 1

    def batch(self, split: Split, indices: Iterable[int]) -> Batch:
        samples = [split.sample(index) for index in indices]
        tokens = np.full((len(samples), 1 + self.has_pairs, self.length), PADDING, np.int32)
        for row, (sequences, _) in zip(tokens, samples, strict=True):
            for place, sequence in zip(row, sequences, strict=True):
                symbols = np.frombuffer(sequence[: self.length], np.uint8)
                place[: len(symbols)] = symbols.astype(np.int32) + 1
        labels = np.array([label for _, label in samples], np.int64)
        return tokens if self.has_pairs else tokens[:, 0], labels

    def batches(self, rows: int, seed: int, skip: int = 0) -> Iterator[Batch]:
        """Goes through the training split for ever, in a new order each time."""
        size = self.training.size

        @functools.lru_cache(1)
        def order(epoch: int) -> list[int]:
            return random.Random(f"{seed} {epoch}").sample(range(size), size)

        for first in itertools.count(skip * rows, rows):
            places = (divmod(place, size) for place in range(first, first + rows))
            yield self.batch(self.training, (order(epoch)[place] for epoch, place in places))
