"""Word-level corpora: a folder in the Penn Treebank or WikiText layout, or one text file."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from wholebatch._text import read_text

END, UNKNOWN = "<eos>", "<unk>"
PARTS = ("train", "valid", "test")
LAYOUTS = ("ptb.{}.txt", "wiki.{}.tokens", "wiki.{}.raw", "{}.txt")
TOKEN = re.compile(r"<unk>|\w+(?:'\w+)*|\S")


@dataclass
class Corpus:
    words: list[str]
    train: Tensor
    valid: Tensor
    test: Tensor


def read_corpus(path: Path, most_words: int) -> Corpus:
    """Words that are not among the training part's most frequent become <unk>. 0 keeps them all."""
    parts = read_folder(path) if path.is_dir() else read_file(path)
    counts = Counter(word for word in parts[0] if word != UNKNOWN)
    words = [
        UNKNOWN,
        *(word for word, _ in counts.most_common(most_words - 1 if most_words else None)),
    ]
    index = {word: number for number, word in enumerate(words)}
    tokens = (torch.tensor([index.get(w, 0) for w in part], dtype=torch.long) for part in parts)
    return Corpus(words, *tokens)


def read_folder(folder: Path) -> list[list[str]]:
    """These files are tokenized already, and each of their lines ends a sentence."""
    files = {file.name.lower(): file for file in folder.iterdir()}
    layout = next((name for name in LAYOUTS if name.format("train") in files), None)
    if layout is None:
        raise ValueError(f"it has none of {', '.join(name.format('train') for name in LAYOUTS)}")
    parts = []
    for name in map(layout.format, PARTS):
        if name not in files:
            raise ValueError(f"it lacks {name}")
        try:
            lines = read_text(files[name]).rstrip().splitlines()
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        parts.append([word for line in lines for word in (*line.split(), END)])
    return parts


def read_file(file: Path) -> list[list[str]]:
    """Lower-cased words and punctuation. The last two twentieths are for validation and testing."""
    lines = read_text(file).lower().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'").splitlines()
    words = [word for line in lines if line.strip() for word in (*TOKEN.findall(line), END)]
    held_out = len(words) // 20
    valid, test = len(words) - 2 * held_out, len(words) - held_out
    return [words[:valid], words[valid:test], words[test:]]
