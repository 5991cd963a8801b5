"""MAML for T5, with a support set that comes from a DataLoader.

    python examples/seq2seq_maml.py --memory 3GiB
    python examples/seq2seq_maml.py --tiny --text book.txt

A task asks for the word at one position of a phrase. Only the support set shows which position.
The inner loop adds up the losses of all its mini-batches, so plain PyTorch holds the activations
of every mini-batch of every inner step at once. In a block it needs only `wb.split` added.

The adapted loss is that of the queries after the inner steps, on fixed tasks from held-out phrases.
"""

import argparse
import functools
import random
import re
from collections.abc import Iterable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import (
    AutoTokenizer,
    BatchEncoding,
    ByT5Tokenizer,
    T5Config,
    T5ForConditionalGeneration,
)

import wholebatch as wb
from wholebatch._text import read_text
from wholebatch.meta import MAML

WORDS = 4  # in a phrase

Pair = tuple[str, str]
Task = tuple[list[Pair], list[Pair]]


def load_model(name: str, *, tiny: bool) -> tuple[torch.nn.Module, Any]:
    if not tiny:
        return T5ForConditionalGeneration.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    tokenizer = ByT5Tokenizer()  # It reads bytes, so it has no vocabulary to download.
    config = T5Config(
        vocab_size=len(tokenizer),
        d_model=16,
        d_kv=8,
        d_ff=32,
        num_layers=1,
        num_heads=2,
        decoder_start_token_id=tokenizer.pad_token_id,
    )
    return T5ForConditionalGeneration(config), tokenizer


def load_phrases(path: Path | None) -> list[list[str]]:
    """Cuts a text, by default Python's language reference, into phrases."""
    text = read_text(path) if path else " ".join(topics.values())
    words = re.findall(r"\w+", text.lower())
    return [words[end - WORDS : end] for end in range(WORDS, len(words) + 1, WORDS)]


def sample_task(phrases: list[list[str]], position: int, support: int, query: int) -> Task:
    pairs = [(" ".join(p), p[position]) for p in random.sample(phrases, support + query)]
    return pairs[:support], pairs[support:]


def collate(tokenizer: Any, pairs: list[Pair]) -> BatchEncoding:
    sources, targets = map(list, zip(*pairs, strict=True))
    batch: BatchEncoding = tokenizer(
        sources, text_target=targets, padding=True, return_tensors="pt"
    )
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
    return batch


def mean_loss(learner: MAML, batches: Iterable[BatchEncoding]) -> Tensor:
    losses = [learner(**wb.split(batch)).loss for batch in batches]
    total: Tensor = sum(losses[1:], losses[0])
    return total / len(losses)


def adapt(learner: MAML, support: Iterable[BatchEncoding], steps: int) -> list[Tensor]:
    """Returns the loss before each step."""
    losses = []
    for _ in range(steps):
        losses.append(mean_loss(learner, support))
        learner.adapt(losses[-1])
    return [loss.detach() for loss in losses]


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="google-t5/t5-small", help="a name or a folder")
    parser.add_argument("--tiny", action="store_true", help="use a small random T5 instead")
    parser.add_argument("--text", type=Path, help="a text file (default: Python's reference)")
    parser.add_argument("--memory", help="the budget, such as 3GiB (default: what is free)")
    parser.add_argument("--micro-batch", type=int, help="the most rows in a micro-batch")
    parser.add_argument("--plain", action="store_true", help="run in plain PyTorch")
    parser.add_argument("--first-order", action="store_true", help="drop the second derivatives")
    parser.add_argument("--iterations", type=int, default=8, help="outer steps, of one task each")
    parser.add_argument("--steps", type=int, default=2, help="inner steps")
    parser.add_argument("--support", type=int, default=32, help="phrases in a support set")
    parser.add_argument("--batch-size", type=int, default=16, help="phrases in a mini-batch")
    parser.add_argument("--workers", type=int, default=2, help="the DataLoader's processes")
    parser.add_argument("--inner-lr", type=float, default=1e-3, help="the rate of an inner step")
    parser.add_argument("--lr", type=float, default=1e-3, help="the rate of an outer step")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    if min(args.steps, args.support, args.batch_size) < 1:
        parser.error("--steps, --support and --batch-size must be 1 or more")
    if args.text and not args.text.is_file():
        parser.error(f"{args.text} is not a file")
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    random.seed(args.seed)
    torch.manual_seed(args.seed)
    try:
        phrases = load_phrases(args.text)
    except (OSError, ValueError) as error:
        raise SystemExit(f"cannot read {args.text}: {error}") from None
    count = args.support + args.batch_size
    if len(phrases) < count:
        raise SystemExit(f"the text needs {WORDS * count} words or more")
    random.shuffle(phrases)
    held_out = [
        sample_task(phrases[: WORDS * count], p, args.support, args.batch_size)
        for p in range(WORDS)
    ]
    if len(phrases) >= (WORDS + 1) * count:
        del phrases[: WORDS * count]
    else:
        print("The text is too short to hold phrases out, so training sees them too.")

    model, tokenizer = load_model(args.model, tiny=args.tiny)
    maml = MAML(model.eval(), args.inner_lr, first_order=args.first_order)  # eval: no dropout
    optimizer = torch.optim.Adam(maml.parameters(), args.lr)
    encode = functools.partial(collate, tokenizer)
    loader = functools.partial(
        DataLoader,
        batch_size=args.batch_size,
        shuffle=True,
        num_workers=args.workers,
        collate_fn=encode,
    )

    def block() -> wb.budget:
        return wb.budget(args.memory, micro_batch=args.micro_batch, enabled=not args.plain)

    def score(when: str) -> MAML:
        """Prints the adapted loss, and returns the learner of the last task."""
        losses = []
        for support, query in held_out:
            with block():
                learner = maml.clone(first_order=True)  # No outer gradient follows.
                adapt(learner, loader(support, shuffle=False), args.steps)
                with torch.no_grad():
                    losses.append(mean_loss(learner, [encode(query)]))
                wb.keep(learner)
        print(f"adapted loss {torch.stack(losses).mean():.4f} {when}", flush=True)
        return learner

    score("before training")
    for iteration in range(1, args.iterations + 1):
        support, query = sample_task(phrases, iteration % WORDS, args.support, args.batch_size)
        with block() as run:
            learner = maml.clone()
            inner = adapt(learner, loader(support), args.steps)
            loss = mean_loss(learner, [encode(query)])
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        for step, each in enumerate(inner, 1):
            print(f"  inner step {step}: support loss {each:.4f}")
        print(f"iteration {iteration}: query loss {loss.item():.4f}", flush=True)
        if iteration == 1 and not args.plain:
            print(run.report)
        if iteration % WORDS == 0 and iteration < args.iterations:
            score(f"after iteration {iteration}")
    learner = score("after training")

    shown = held_out[-1][1][:4]
    prompts = tokenizer([source for source, _ in shown], padding=True, return_tensors="pt")
    tokens = learner.generate(**prompts, max_new_tokens=8)
    answers = tokenizer.batch_decode(tokens, skip_special_tokens=True)
    for (source, target), answer in zip(shown, answers, strict=True):
        print(f"{source!r} -> {answer!r}, expected {target!r}")


if __name__ == "__main__":
    main()
