"""AWD-LSTM: a weight-dropped LSTM language model, trained with NT-ASGD in flat memory.

    python examples/awd_lstm.py ptb/ --memory 2GiB --checkpoint ptb.pt
    python examples/awd_lstm.py book.txt --preset small --memory 4MiB

DATA is a folder in the Penn Treebank or WikiText layout, or one text file. The defaults are the
Penn Treebank recipe of Merity, Keskar and Socher, "Regularizing and Optimizing LSTM Language
Models". A run whose checkpoint exists continues from it.
"""

import argparse
import copy
import dataclasses
import itertools
import math
import os
import pickle
import random
import sys
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from saving import replacing
from torch import Tensor, nn
from word_corpus import Corpus, read_corpus

import wholebatch as wb

CHECKPOINT_FORMAT = 1
EVALUATION_BATCH = 10

State = list[tuple[Tensor, Tensor]]
Budget = Callable[[], wb.budget]


def option(default: float, meaning: str) -> Any:
    return dataclasses.field(default=default, metadata={"help": meaning})


@dataclass(frozen=True)
class Recipe:
    embedding: int = option(400, "the width of the tied embeddings")
    hidden: int = option(1150, "the width between layers")
    layers: int = option(3, "LSTM layers")
    vocabulary: int = option(0, "the most words, or 0 for all")
    batch: int = option(20, "sequences in a step")
    bptt: int = option(70, "the usual length of a sequence")
    lr: float = option(30.0, "the learning rate at that length")
    clip: float = option(0.25, "the largest norm of the gradient")
    weight_decay: float = option(1.2e-6, "the L2 penalty")
    input_dropout: float = option(0.4, "on the first layer's input")
    hidden_dropout: float = option(0.25, "between layers")
    output_dropout: float = option(0.4, "on the last layer's output")
    embedding_dropout: float = option(0.1, "of whole words")
    weight_dropout: float = option(0.5, "on the recurrent weights")
    ar: float = option(2.0, "the penalty on activations")
    tar: float = option(1.0, "the penalty on their change over time")
    epoch_steps: int = option(0, "steps in an epoch, or 0 for the whole text")
    train_tokens: int = option(0, "the most tokens to train on, or 0 for all")
    valid_tokens: int = option(0, "the most tokens to validate on, or 0 for all")
    seed: int = option(141, "of weights, lengths and masks")


PRESETS = {
    "full": Recipe(),
    "small": Recipe(
        embedding=32,
        hidden=64,
        layers=2,
        vocabulary=500,
        bptt=35,
        lr=16.0,
        epoch_steps=40,
        # Averaging pays once learning has levelled off, which on so little text takes seconds.
        train_tokens=6000,
        valid_tokens=3500,
    ),
}
EPOCHS = {"full": 500, "small": 140}


class LanguageModel(nn.Module):
    def __init__(self, words: int, recipe: Recipe) -> None:
        super().__init__()
        self.recipe = recipe
        self.embedding = nn.Parameter(torch.empty(words, recipe.embedding).uniform_(-0.1, 0.1))
        self.bias = nn.Parameter(torch.zeros(words))
        self.widths = [*[recipe.hidden] * (recipe.layers - 1), recipe.embedding]
        self.layers = nn.ModuleList(
            wb.nn.WeightDrop(nn.LSTM(before, width), ["weight_hh_l0"], recipe.weight_dropout)
            for before, width in itertools.pairwise([recipe.embedding, *self.widths])
        )

    def first_state(self, rows: int) -> State:
        zeros = self.bias.new_zeros
        return [(zeros(1, rows, width), zeros(1, rows, width)) for width in self.widths]

    def dropout(self, x: Tensor, p: float) -> Tensor:
        """One mask for all time steps of a sequence."""
        return x * F.dropout(torch.ones_like(x[:1]), p) if self.training else x

    def forward(self, tokens: Tensor, state: State) -> tuple[Tensor, Tensor, State]:
        """For [time + 1, batch] tokens: the mean loss, the penalty, and the state to go on from."""
        recipe, inputs, targets = self.recipe, tokens[:-1], tokens[1:]
        kept = F.dropout(torch.ones_like(self.bias), recipe.embedding_dropout, self.training)
        x = F.embedding(inputs, self.embedding) * F.embedding(inputs, kept.unsqueeze(1))
        x = self.dropout(x, recipe.input_dropout)
        rates = [*[recipe.hidden_dropout] * (recipe.layers - 1), recipe.output_dropout]
        after = []
        for layer, before, rate in zip(self.layers, state, rates, strict=True):
            raw, (h, c) = layer(x, before)
            x = self.dropout(raw, rate)
            after.append((h.detach(), c.detach()))
        logits = F.linear(x, self.embedding, self.bias)
        loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten())
        penalty = recipe.ar * x.square().mean() + recipe.tar * raw.diff(dim=0).square().mean()
        return loss, penalty, after


def in_columns(tokens: Tensor, columns: int, part: str) -> Tensor:
    if (length := len(tokens) // columns) < 3:
        raise ValueError(f"its {part} part has {len(tokens)} tokens, and needs {3 * columns}")
    return tokens[: length * columns].view(columns, length).t().contiguous()


@dataclass
class Progress:
    """What a checkpoint holds beside the model, the optimizer and the random generators."""

    state: State
    position: int = 0
    epoch: int = 0
    best_loss: float = math.inf
    best_weights: dict[str, Tensor] | None = None


class Run:
    def __init__(self, corpus: Corpus, recipe: Recipe, budget: Budget, device: str) -> None:
        random.seed(recipe.seed)
        torch.manual_seed(recipe.seed)
        self.recipe, self.budget, self.words = recipe, budget, corpus.words
        train = corpus.train[: recipe.train_tokens or None]
        self.train = in_columns(train, recipe.batch, "training").to(device)
        valid = corpus.valid[: recipe.valid_tokens or None]
        self.valid = in_columns(valid, EVALUATION_BATCH, "validation").to(device)
        self.test = in_columns(corpus.test, EVALUATION_BATCH, "test").to(device)
        self.model = LanguageModel(len(corpus.words), recipe).to(device)
        self.optimizer = wb.optim.NTASGD(
            self.model.parameters(), recipe.lr, weight_decay=recipe.weight_decay
        )
        self.progress = Progress(self.model.first_state(recipe.batch))

    def train_step(self) -> float:
        recipe, progress = self.recipe, self.progress
        usual = recipe.bptt if random.random() < 0.95 else recipe.bptt / 2
        length = max(5, int(random.gauss(usual, 5)))
        tokens = self.train[progress.position : progress.position + length + 1].clone()
        with self.budget():
            loss, penalty, state = self.model(*wb.split((tokens, progress.state), dim=1))
            (loss + penalty).backward()
            progress.state = wb.keep(state)
        nn.utils.clip_grad_norm_(self.model.parameters(), recipe.clip)
        self.optimizer.param_groups[0]["lr"] = recipe.lr * (len(tokens) - 1) / recipe.bptt
        self.optimizer.step()
        self.optimizer.zero_grad()
        progress.position += length
        if progress.position > len(self.train) - 3:
            progress.position, progress.state = 0, self.model.first_state(recipe.batch)
        return loss.item()

    def train_epoch(self) -> float:
        self.model.train()
        steps, losses = self.recipe.epoch_steps, [self.train_step()]
        while len(losses) < steps if steps else self.progress.position > 0:
            losses.append(self.train_step())
        self.progress.epoch += 1
        return sum(losses) / len(losses)

    @torch.no_grad()
    def evaluate(self, text: Tensor) -> float:
        self.model.eval()
        state, total = self.model.first_state(text.size(1)), 0.0
        for start in range(0, len(text) - 1, self.recipe.bptt):
            tokens = text[start : start + self.recipe.bptt + 1].clone()
            with self.budget():
                loss, state = wb.keep(self.model(*wb.split((tokens, state), dim=1))[::2])
            total += loss.item() * (len(tokens) - 1)
        return total / (len(text) - 1)

    def validate(self) -> str:
        """Keeps the best weights so far, and starts averaging when it is time."""
        loss = self.evaluate(self.valid)
        text = f"valid {perplexity(loss)}"
        with self.optimizer.averaged():
            if self.optimizer.averaging:
                loss = self.evaluate(self.valid)
                text += f", averaged {perplexity(loss)}"
            if loss < self.progress.best_loss:
                self.progress.best_loss = loss
                self.progress.best_weights = copy.deepcopy(self.model.state_dict())
        if not self.optimizer.averaging and self.optimizer.observe(loss):
            text += ", switching to averaging"
        return text

    def save(self, path: Path) -> None:
        is_cuda = self.train.is_cuda
        checkpoint = {
            "format": CHECKPOINT_FORMAT,
            "recipe": dataclasses.asdict(self.recipe),
            "words": self.words,
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "progress": vars(self.progress),
            "random": random.getstate(),
            "torch_random": torch.get_rng_state(),
            "cuda_random": torch.cuda.get_rng_state(self.train.device) if is_cuda else None,
        }
        with replacing(path) as file:
            torch.save(checkpoint, file)

    def load(self, path: Path) -> None:
        saved = read_checkpoint(path, self.train.device)
        try:
            self.resume(saved)
        except KeyError as error:
            raise ValueError(f"it is damaged: it lacks {error}") from None
        except (AttributeError, IndexError, RuntimeError, TypeError) as error:
            raise ValueError(f"it is damaged: {error}") from None

    def resume(self, saved: dict[str, Any]) -> None:
        for name, value in dataclasses.asdict(self.recipe).items():
            if saved["recipe"][name] != value:
                raise ValueError(f"it was made with {flag(name)} {saved['recipe'][name]}")
        if saved["words"] != self.words:
            raise ValueError("it was made from another text")
        progress = Progress(**{name: saved["progress"][name] for name in vars(self.progress)})
        for name, is_valid in {
            "state": shapes_of(progress.state) == shapes_of(self.progress.state),
            "position": progress.position in range(len(self.train) - 2),
            "epoch": isinstance(progress.epoch, int) and progress.epoch >= 0,
            "best loss": progress.best_loss >= 0,
        }.items():
            if not is_valid:
                raise ValueError(f"its {name} is damaged, or it was made from another text")
        if progress.best_weights is not None:
            self.model.load_state_dict(progress.best_weights)  # Checks their names and shapes.
        self.model.load_state_dict(saved["model"])
        self.optimizer.load_state_dict(saved["optimizer"])
        self.progress = progress
        random.setstate(saved["random"])
        torch.set_rng_state(saved["torch_random"].cpu())
        if self.train.is_cuda and saved["cuda_random"] is not None:
            torch.cuda.set_rng_state(saved["cuda_random"].cpu(), self.train.device)


def shapes_of(state: State) -> list[list[torch.Size]]:
    return [[tensor.shape for tensor in pair] for pair in state]


def read_checkpoint(path: Path, device: torch.device) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load ignores the checksums.
            if (member := archive.testzip()) is not None:
                raise ValueError(f"it is damaged: {member} fails its checksum")
        saved = torch.load(path, map_location=device)
    except (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError, EOFError, LookupError):
        raise ValueError("it is not a checkpoint of this script, or it is cut short") from None
    if not isinstance(saved, dict) or saved.get("format") != CHECKPOINT_FORMAT:
        raise ValueError("it is not a checkpoint of this script")
    return saved


def perplexity(loss: float) -> str:
    return f"{math.exp(min(loss, 30)):.3f}"


def resident_memory() -> str:
    if not (pages := Path("/proc/self/statm")).exists():
        return ""
    resident = int(pages.read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
    return f", resident {resident / 2**20:.1f} MiB"


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse(argv: list[str] | None) -> tuple[argparse.Namespace, Recipe]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--preset", choices=PRESETS, default="full")
    parser.add_argument("--epochs", type=int, help=f"default: {EPOCHS}")
    parser.add_argument("--memory", help="the budget of a step (default: what is safely free)")
    parser.add_argument("--micro-batch", type=int, help="the most sequences at a time")
    parser.add_argument("--plain", action="store_true", help="run without budget blocks")
    parser.add_argument("--checkpoint", type=Path, help="a file to write after each epoch")
    parser.add_argument("--plot", type=Path, help="an image file for the memory curve")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    for field in dataclasses.fields(Recipe):
        meaning = f"{field.metadata['help']} (full: {field.default})"
        parser.add_argument(flag(field.name), type=type(field.default), help=meaning)
    args = parser.parse_args(argv)
    given = {name: value for name in vars(Recipe()) if (value := getattr(args, name)) is not None}
    for name, value in given.items():
        least = int(name in ("embedding", "hidden", "layers", "batch", "bptt"))
        if not least <= value < (1 if name.endswith("dropout") else math.inf):
            parser.error(f"{flag(name)} cannot be {value}")
    for path in (args.checkpoint, args.plot):
        if path and not os.access(path.parent, os.W_OK):
            parser.error(f"cannot write to the folder {path.parent}")
    args.epochs = EPOCHS[args.preset] if args.epochs is None else args.epochs
    return args, dataclasses.replace(PRESETS[args.preset], **given)


def train(run: Run, args: argparse.Namespace) -> None:
    with wb.watch(run.model, run.optimizer) as watcher:
        while run.progress.epoch < args.epochs:
            scores = f"train {perplexity(run.train_epoch())}, {run.validate()}"
            if args.checkpoint:
                run.save(args.checkpoint)
            watcher.step()
            print(f"epoch {run.progress.epoch}: {scores}{resident_memory()}", flush=True)
    print(f"leaks: {', '.join(finding.holder for finding in watcher.findings) or 'none'}")
    if args.plot:
        watcher.plot(args.plot)
    if run.progress.best_weights is not None:
        run.model.load_state_dict(run.progress.best_weights)
    print(f"with the best weights: test {perplexity(run.evaluate(run.test))}")


def main(argv: list[str] | None = None) -> None:
    args, recipe = parse(argv)

    def budget() -> wb.budget:
        return wb.budget(args.memory, micro_batch=args.micro_batch, enabled=not args.plain)

    reading = args.data
    try:
        run = Run(read_corpus(args.data, recipe.vocabulary), recipe, budget, args.device)
        if args.checkpoint and args.checkpoint.exists():
            run.load(reading := args.checkpoint)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot use {reading}: {error}")
    weights = sum(param.numel() for param in run.model.parameters())
    print(f"{run.train.numel():,} tokens, {len(run.words):,} words, {weights:,} weights")
    try:
        train(run, args)
    except (OSError, ValueError, wb.BudgetError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
