"""The tasks and flags of the Long Range Arena examples. It needs NumPy and no framework."""

import argparse
import gzip
import inspect
import math
import random
import statistics
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from numpy.typing import NDArray

from wholebatch._text import read_text

#: Tokens of shape [rows, length], padded on the right, and a label for each row.
Batch = tuple[NDArray[np.int32], NDArray[np.int64]]
Sample = tuple[Sequence[int], int]

PADDING = 0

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


@dataclass(frozen=True)
class Task:
    """A source of labelled sequences, whose symbols are the integers below `symbols`."""

    symbols: int
    classes: int
    length: int
    sample: Callable[[random.Random], Sample]

    @property
    def vocabulary(self) -> int:
        """The number of tokens, which are `PADDING` and each symbol plus one."""
        return self.symbols + 1

    def batches(self, rows: int, seed: int) -> Iterator[Batch]:
        rng = random.Random(seed)
        while True:
            tokens = np.full((rows, self.length), PADDING, np.int32)
            labels = np.empty(rows, np.int64)
            for row in range(rows):
                symbols, labels[row] = self.sample(rng)
                tokens[row, : len(symbols)] = np.fromiter(symbols, np.int32) + 1
            yield tokens, labels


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


def listops(length: int) -> Task:
    if length < SHORTEST_EXPRESSION:
        raise ValueError(f"ListOps needs a --length of {SHORTEST_EXPRESSION} or more")
    symbol_of = {word: symbol for symbol, word in enumerate(WORDS)}

    def sample(rng: random.Random) -> Sample:
        source, value = expression(rng, min(500, length // 4), length)
        return [symbol_of[word] for word in source.split()], value

    return Task(len(WORDS), 10, length, sample)


def _files_by_class(root: Path) -> list[list[Path]]:
    def is_shown(path: Path) -> bool:
        return not any(part.startswith((".", "__MACOSX")) for part in path.relative_to(root).parts)

    classes = [
        [path for path in sorted(folder.rglob("*")) if path.is_file() and is_shown(path)]
        for folder in sorted(root.iterdir())
        if folder.is_dir()
    ]
    if len(classes := [files for files in classes if files]) < 2:
        raise ValueError(f"{root} must hold a folder of files for each class, and two at least")
    return classes


def _read_document(path: Path) -> bytes:
    try:
        return read_text(path).encode()
    except ValueError as error:
        raise ValueError(f"cannot use {path}: {error}") from None


def text(length: int, root: Path | None) -> Task:
    """Documents in UTF-8. Without `root`, it is to tell Python's manual from its library."""
    if root is None:
        sources = ("\n".join(topics.values()).encode(), inspect.getsource(argparse).encode())
        classes = [
            [source[start : start + length] for start in range(0, len(source), length)]
            for source in sources
        ]
    else:
        classes = [
            [_read_document(path)[:length] for path in files] for files in _files_by_class(root)
        ]

    def sample(rng: random.Random) -> Sample:
        label = rng.randrange(len(classes))
        return rng.choice(classes[label]), label

    return Task(256, len(classes), length, sample)


def _read_idx(path: Path, rank: int) -> NDArray[np.uint8]:
    try:
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        if data[:4] != bytes([0, 0, 8, rank]):
            raise ValueError(f"it does not hold bytes in {rank} dimensions")
        shape = np.frombuffer(data, ">u4", count=rank, offset=4)
        return np.frombuffer(data, np.uint8, offset=4 + 4 * rank).reshape(shape)
    except (ValueError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is not a whole IDX file: {error}") from None


def _idx_images(root: Path) -> tuple[NDArray[np.uint8], Sequence[int]] | None:
    pictures, labels = (sorted(root.glob(f"train-{part}?idx*")) for part in ("images", "labels"))
    if not pictures or not labels:
        return None
    return _read_idx(pictures[0], 3), _read_idx(labels[0], 1).tolist()


def _folder_images(root: Path, side: int) -> tuple[NDArray[np.uint8], Sequence[int]]:
    from PIL import Image

    known = Image.registered_extensions()
    pictures, labels = [], []
    for label, files in enumerate(_files_by_class(root)):
        for path in (path for path in files if path.suffix.lower() in known):
            with Image.open(path) as picture:
                pictures.append(np.asarray(picture.convert("L").resize((side, side))))
            labels.append(label)
    return np.array(pictures, np.uint8), labels


def _stripes(side: int) -> tuple[NDArray[np.uint8], Sequence[int]]:
    """Noisy waves that run in one of four directions."""
    rng = np.random.default_rng(0)
    labels = rng.integers(4, size=1024)
    angle = (labels * np.pi / 4)[:, None, None]
    y, x = np.mgrid[:side, :side]
    wave = np.sin(x * np.cos(angle) + y * np.sin(angle) + rng.uniform(0, 2 * np.pi, angle.shape))
    pictures = 128 + 80 * wave + rng.normal(0, 20, wave.shape)
    return pictures.clip(0, 255).astype(np.uint8), labels.tolist()


def image(length: int, root: Path | None) -> Task:
    """Grey pictures, row after row. IDX files keep their own size, and others are scaled."""
    if (side := math.isqrt(length)) ** 2 != length:
        raise ValueError(f"an image needs a --length that is a square, such as {side**2}")
    pictures, labels = (
        _stripes(side) if root is None else _idx_images(root) or _folder_images(root, side)
    )
    if len(pictures) != len(labels) or not labels:
        raise ValueError(f"{root} has {len(pictures)} pictures and {len(labels)} labels")

    def sample(rng: random.Random) -> Sample:
        index = rng.randrange(len(labels))
        return pictures[index].tobytes(), labels[index]

    return Task(256, max(labels) + 1, pictures[0].size, sample)


SIZES = {
    "listops": {"layers": 4, "width": 512, "heads": 8, "mlp": 1024, "batch": 32, "length": 2000},
    "text": {"layers": 4, "width": 256, "heads": 4, "mlp": 1024, "batch": 32, "length": 4000},
    "image": {"layers": 1, "width": 128, "heads": 8, "mlp": 128, "batch": 256, "length": 1024},
}
_COUNTS = (*SIZES["listops"], "features", "steps", "micro_batch")


def parse(description: str, argv: list[str] | None) -> tuple[argparse.Namespace, Task]:
    """The flags, with the task's sizes for those that were left out, and the task."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--task", choices=list(SIZES), default="listops")
    parser.add_argument("--model", choices=["transformer", "performer"], default="transformer")
    parser.add_argument("--data", type=Path, help="a folder for each class, or IDX images")
    parser.add_argument("--memory", help="the budget, such as 4GiB (default: what is free)")
    parser.add_argument("--micro-batch", type=int, help="the most rows in a micro-batch")
    how = parser.add_mutually_exclusive_group()
    how.add_argument("--plan", action="store_true", help="print the memory that a step needs")
    how.add_argument("--plain", action="store_true", help="train without wholebatch")
    for name in SIZES["listops"]:
        defaults = ", ".join(f"{sizes[name]} for {task}" for task, sizes in SIZES.items())
        parser.add_argument(f"--{name}", type=int, help=f"default: {defaults}")
    parser.add_argument("--features", type=int, default=256, help="the Performer's, for each head")
    parser.add_argument("--dropout", type=float, default=0.1, help="also of attention weights")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--seed", type=int, default=0)

    args = parser.parse_args(argv)
    vars(args).update({k: size for k, size in SIZES[args.task].items() if vars(args)[k] is None})
    for name in _COUNTS:
        if (count := vars(args)[name]) is not None and count < 1:
            parser.error(f"--{name.replace('_', '-')} must be 1 or more")
    if args.width % args.heads:
        parser.error("--width must be a multiple of --heads")
    if not 0 <= args.dropout < 1 or not args.lr >= 0:
        parser.error("--dropout must be from 0 to below 1, and --lr must not be negative")
    if args.task == "listops" and args.data:
        parser.error("ListOps is generated. Leave --data out, or choose another --task")
    try:
        if args.task == "listops":
            return args, listops(args.length)
        return args, (text if args.task == "text" else image)(args.length, args.data)
    except (OSError, ValueError) as error:
        parser.error(str(error))
