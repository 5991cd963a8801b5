"""The two tasks on documents as bytes: their class, and whether two belong together."""

import argparse
import importlib
import inspect
import itertools
import random
from pathlib import Path
from pydoc_data.topics import topics

from wholebatch._text import read_text

from .files import class_folders, find, table
from .task import Sample, Split, Task, hold_out

#: The documents of each class.
Classes = list[list[bytes]]

MODULES = ["argparse", "difflib", "doctest", "inspect", "pickle", "pydoc", "tarfile", "typing"]
PAIRS = {"train": 100_000, "eval": 2_000, "test": 2_000}


def _from_texts(texts: list[str], length: int) -> list[Classes]:
    """Each text is a class, whose documents are its pieces."""
    sources = [text.encode() for text in texts]
    pieces = [[s[start : start + length] for start in range(0, len(s), length)] for s in sources]
    return [list(split) for split in zip(*(hold_out(each, 2) for each in pieces), strict=True)]


def _from_folders(root: Path, length: int) -> list[Classes]:
    count, splits = class_folders(find(root, "aclImdb/") or root)
    documents: list[Classes] = [[[] for _ in range(count)] for _ in splits]
    for classes, files in zip(documents, splits, strict=True):
        for path, label in files:
            try:
                classes[label].append(read_text(path).encode()[:length])
            except ValueError as error:
                raise ValueError(f"cannot use {path}: {error}") from None
    return documents


def text(length: int, root: Path | None = None) -> Task:
    """From IMDb or other class folders. Without them, it tells Python's manual from its library."""
    if root is None:
        manual, library = "\n".join(topics.values()), inspect.getsource(argparse)
        splits = _from_texts([manual[: len(library)], library], length)
    else:
        splits = _from_folders(root, length)

    def labelled(classes: Classes) -> Split:
        samples = [([one], label) for label, each in enumerate(classes) for one in each]
        return Split(len(samples), samples.__getitem__)

    return Task(256, len(splits[0]), length, *map(labelled, splits))


def _released_pair(fields: list[bytes]) -> Sample:
    if len(fields) != 5 or fields[0] not in (b"0", b"1", b"0.0", b"1.0"):
        raise ValueError("expected a label of 0 or 1, two ids and two texts, with tabs between")
    return fields[3:], int(float(fields[0]))


def _pairs(name: str, classes: Classes) -> Split:
    """Half of them have two documents of one class."""
    classes = [documents for documents in classes if len(documents) > 1]

    def draw(rng: random.Random) -> Sample:
        first, second = rng.sample(classes, 2)
        is_match = rng.random() < 0.5
        pair = rng.sample(first, 2) if is_match else [rng.choice(first), rng.choice(second)]
        return pair, int(is_match)

    return Split.generated(name, PAIRS[name] if len(classes) > 1 else 0, draw)


def retrieval(length: int, root: Path | None = None) -> Task:
    """From the benchmark's pairs of papers, from class folders, or from Python's own modules."""
    if root and (first := find(root, "new_aan_pairs.train.tsv")):
        paths = [first.with_name(f"new_aan_pairs.{name}.tsv") for name in PAIRS]
        splits = [table(path, _released_pair) for path in paths]
    else:
        if root:
            documents = _from_folders(root, length)
        else:
            sources = [inspect.getsource(importlib.import_module(name)) for name in MODULES]
            documents = _from_texts(sources, length)
        splits = list(itertools.starmap(_pairs, zip(PAIRS, documents, strict=True)))
        if not splits[0].size:
            raise ValueError("retrieval needs two classes of two documents or more")
    return Task(256, 2, length, *splits, has_pairs=True)
