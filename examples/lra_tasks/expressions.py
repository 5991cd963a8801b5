"""ListOps: the value of a nested expression."""

import random
import statistics
from collections.abc import Callable
from pathlib import Path

from .files import find, table
from .task import Sample, Split, Task

OPERATORS: dict[str, Callable[[list[int]], int]] = {
    "[MIN": min,
    "[MAX": max,
    "[MED": lambda values: int(statistics.median(values)),
    "[SM": lambda values: sum(values) % 10,
}
WORDS = [*"0123456789", *OPERATORS, "]"]
MOST_DEPTH = 10
MOST_ARGUMENTS = 10
SHORTEST_EXPRESSION = 4
SYMBOLS = {word.encode(): symbol for symbol, word in enumerate(WORDS)}
SIZES = {"train": 96_000, "val": 2_000, "test": 2_000}


def expression(rng: random.Random, shortest: int = 500, longest: int = 2000) -> tuple[str, int]:
    """A ListOps expression such as "[MAX 2 [MIN 4 7 ] 0 ]" of so many words, and its value."""
    words: list[str] = []

    def grow(depth: int) -> int:
        if depth == MOST_DEPTH or len(words) > longest or (depth > 1 and rng.random() > 0.25):
            words.append(rng.choice(WORDS[:10]))
            return int(words[-1])
        words.append(operator := rng.choice(list(OPERATORS)))
        values = [grow(depth + 1) for _ in range(rng.randint(2, MOST_ARGUMENTS))]
        words.append("]")
        return OPERATORS[operator](values)

    while True:
        words.clear()
        value = grow(1)
        if shortest <= len(words) <= longest:
            return " ".join(words), value


def _sample(fields: list[bytes]) -> Sample:
    words = fields[0].translate(None, b'()"').split()  # The round brackets add nothing.
    if len(fields) != 2 or not (words and len(fields[1]) == 1 and fields[1].isdigit()):
        raise ValueError("expected an expression, a tab and a digit")
    try:
        return [bytes(map(SYMBOLS.__getitem__, words))], int(fields[1])
    except KeyError as error:
        raise ValueError(f"{error.args[0][:20]!r} is no word of ListOps") from None


def listops(length: int, root: Path | None = None) -> Task:
    """From the benchmark's basic_train.tsv, basic_val.tsv and basic_test.tsv, or generated."""
    if length < SHORTEST_EXPRESSION:
        raise ValueError(f"ListOps needs a --length of {SHORTEST_EXPRESSION} or more")

    def draw(rng: random.Random) -> Sample:
        source, value = expression(rng, min(500, length // 4), length)
        return _sample([source.encode(), b"%d" % value])

    if root is None:
        splits = [Split.generated(name, size, draw) for name, size in SIZES.items()]
    elif first := find(root, "basic_train.tsv"):
        paths = [first.with_name(f"basic_{name}.tsv") for name in SIZES]
        splits = [table(path, _sample, b"Source\tTarget") for path in paths]
    else:
        raise ValueError(f"{root} holds no basic_train.tsv. Without --data, ListOps is generated")
    return Task(len(WORDS), 10, length, *splits[:3])
