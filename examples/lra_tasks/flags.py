"""The flags, and what each task has for those that are left out."""

import argparse
import math
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path

from .documents import retrieval, text
from .expressions import listops
from .paths import pathfinder
from .pictures import image
from .task import Task

TASKS = {task.__name__: task for task in (listops, text, retrieval, image, pathfinder)}


@dataclass(frozen=True)
class Preset:
    layers: int
    width: int
    heads: int
    qkv: int
    mlp: int
    batch: int
    length: int
    steps: int
    validate_every: int
    lr: float
    warmup: int
    schedule: str = "rsqrt"
    decay_steps: int = 1
    weight_decay: float = 0.1
    dropout: float = 0.1
    attention_dropout: float = 0.1
    pool: str = "first"
    positions: str = "sinusoid"
    scored_rows: int | None = None


def _rsqrt(*sizes: int, steps: int, every: int, warmup: int) -> Preset:
    """The benchmark writes this rate as 0.05 over the square root of the step."""
    return Preset(*sizes, steps, every, 0.05 / math.sqrt(warmup), warmup)


def _cosine(*sizes: int, epoch: int, lr: float, epochs: int = 200) -> Preset:
    steps = epochs * epoch
    return Preset(*sizes, steps, epoch, lr, epoch, "cosine", steps, weight_decay=0)


def _small(*sizes: int, lr: float, epoch: int) -> Preset:
    """With no dropout, so that a plain run has the same curve."""
    preset = _cosine(*sizes, epoch=epoch, lr=lr, epochs=6)
    return replace(preset, dropout=0, attention_dropout=0, pool="mean", scored_rows=2000)


# Layers, width, heads, qkv, MLP, batch and length. The published ones are those of the vanilla
# Transformer in google-research/long-range-arena, with the paper's length for text.
PRESETS = {
    "published": {
        "listops": _rsqrt(4, 512, 8, 512, 1024, 32, 2000, steps=5000, every=50, warmup=1000),
        "text": _rsqrt(4, 256, 4, 256, 1024, 32, 4000, steps=20_000, every=100, warmup=8000),
        "retrieval": _rsqrt(4, 128, 4, 128, 512, 32, 4000, steps=5000, every=100, warmup=8000),
        "image": replace(
            _cosine(1, 128, 8, 64, 128, 256, 1024, epoch=175, lr=5e-4),
            dropout=0.3,
            attention_dropout=0.2,
            positions="learned",
        ),
        "pathfinder": replace(
            _cosine(4, 32, 4, 16, 32, 512, 1024, epoch=312, lr=1e-3), dropout=0.2, pool="mean"
        ),
    },
    "small": {
        "listops": replace(_small(2, 32, 2, 32, 64, 64, 64, lr=3e-3, epoch=150), pool="first"),
        "text": _small(1, 32, 2, 32, 64, 32, 128, lr=3e-3, epoch=50),
        "retrieval": _small(1, 32, 2, 32, 64, 64, 128, lr=3e-3, epoch=150),
        "image": replace(_small(1, 32, 2, 32, 64, 32, 256, lr=3e-3, epoch=50), positions="grid"),
        "pathfinder": replace(
            _small(1, 32, 2, 32, 64, 64, 144, lr=3e-3, epoch=200), positions="grid", pool="max"
        ),
    },
}
_COUNTS = {
    "layers": "of the encoder",
    "width": "of a token's vector",
    "heads": "of attention",
    "qkv": "the width of all heads together, which follows --width",
    "mlp": "the hidden width",
    "batch": "rows in a step",
    "length": "tokens in a row",
    "steps": "the step to stop after",
    "validate_every": "steps between two scores, and between two checkpoints",
    "scored_rows": "the most rows of a split to score",
    "warmup": "steps in which the rate rises to --lr",
    "decay_steps": "steps in which a cosine falls to zero",
}
#: What a checkpoint must have been made with.
RECIPE = [
    "task",
    "model",
    "features",
    "seed",
    *(field.name for field in fields(Preset) if field.name not in ("steps", "validate_every")),
]


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--task", choices=list(TASKS), default="listops")
    parser.add_argument("--model", choices=["transformer", "performer"], default="transformer")
    parser.add_argument("--preset", choices=list(PRESETS), default="published")
    parser.add_argument("--data", type=Path, help="the benchmark's files, or class folders")
    parser.add_argument("--checkpoint", type=Path, help="a file to write, and to continue from")
    parser.add_argument("--memory", help="the budget, such as 1GiB (default: what is free)")
    parser.add_argument("--micro-batch", type=int, help="the most rows in a micro-batch")
    parser.add_argument("--device", help="for PyTorch (default: cuda if there is one)")
    how = parser.add_mutually_exclusive_group()
    how.add_argument("--plan", action="store_true", help="print the memory that a step needs")
    how.add_argument("--plain", action="store_true", help="train without wholebatch")
    parser.add_argument("--features", type=int, default=256, help="the Performer's, for each head")
    parser.add_argument("--seed", type=int, default=0)

    group = parser.add_argument_group("what the preset gives, unless it is named")
    for name, meaning in _COUNTS.items():
        group.add_argument(flag(name), type=int, help=meaning)
    group.add_argument("--lr", type=float, help="a constant rate, or the peak of --schedule")
    group.add_argument("--schedule", choices=["rsqrt", "cosine", "constant"])
    group.add_argument("--weight-decay", type=float)
    group.add_argument("--dropout", type=float)
    group.add_argument("--attention-dropout", type=float, help="follows --dropout")
    group.add_argument(
        "--pool", choices=["first", "mean", "max"], help="the tokens that give the answer"
    )
    group.add_argument(
        "--positions", choices=["sinusoid", "grid", "learned"], help="grid is for pictures"
    )
    return parser


def _with_preset(args: argparse.Namespace) -> argparse.Namespace:
    given = {name: value for name, value in vars(args).items() if value is not None}
    following = {"qkv": "width", "attention_dropout": "dropout"}
    implied = {name: given[leader] for name, leader in following.items() if leader in given}
    if "lr" in given:
        implied["schedule"] = "constant"
    preset = asdict(PRESETS[args.preset][args.task])
    return argparse.Namespace(**vars(args) | preset | implied | given)


def parse(description: str, argv: list[str] | None) -> tuple[argparse.Namespace, Task]:
    parser = _parser(description)
    args = _with_preset(parser.parse_args(argv))
    for name in (*_COUNTS, "features", "micro_batch"):
        if (count := vars(args)[name]) is not None and count < 1:
            parser.error(f"{flag(name)} must be 1 or more")
    if args.qkv % args.heads:
        parser.error("--width, or --qkv if it is given, must be a multiple of --heads")
    if not (0 <= args.dropout < 1 and 0 <= args.attention_dropout < 1):
        parser.error("--dropout and --attention-dropout must be from 0 to below 1")
    if not (0 <= args.lr < math.inf and 0 <= args.weight_decay < math.inf):
        parser.error("--lr and --weight-decay must be finite, and not negative")
    for folder in (args.data, args.checkpoint and args.checkpoint.parent):
        if folder and not folder.is_dir():
            parser.error(f"{folder} is not a folder")
    try:
        return args, TASKS[args.task](args.length, args.data)
    except (OSError, ValueError) as error:
        parser.error(str(error))
