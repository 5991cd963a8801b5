"""Fine-tunes a pretrained GPT-2 on the paragraphs of a text, with a batch that need not fit.

    python examples/finetune_gpt2.py
    python examples/finetune_gpt2.py --text novel.txt --batch-size 256 --memory 2GiB

Without --text it trains on the language reference that ships with Python. Paragraphs differ in
length, so the loss is a mean over unequal numbers of tokens, which an accumulation loop gets wrong.
"""

import argparse
import random
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import wholebatch as wb
from wholebatch._text import read_text


def paragraphs(text: str) -> list[str]:
    """Those of more than one word, since the first token is never predicted."""
    return [" ".join(words) for part in text.split("\n\n") if len(words := part.split()) > 1]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--text", type=Path, help="a text file, with blank lines between paragraphs"
    )
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--memory", default="1GiB", help="the budget (default: %(default)s)")
    parser.add_argument("--batch-size", type=int, default=32, help="paragraphs in a step")
    parser.add_argument("--length", type=int, default=128, help="the most tokens in a paragraph")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--output", type=Path, help="a folder to save the tuned model in")
    args = parser.parse_args(argv)
    if min(args.batch_size, args.steps, args.length - 1) < 1:
        parser.error("--batch-size and --steps must be 1 or more, and --length 2 or more")
    try:
        text = read_text(args.text) if args.text else "\n\n".join(topics.values())
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {args.text}: {error}")
    if not (corpus := paragraphs(text)):
        parser.error(f"{args.text} has no paragraph of two words or more")

    random.seed(0)
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(args.model).to(args.device).train()
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5)

    for step in range(1, args.steps + 1):
        texts = random.sample(corpus, min(args.batch_size, len(corpus)))
        batch = tokenizer(
            texts, padding=True, truncation=True, max_length=args.length, return_tensors="pt"
        ).to(args.device)
        batch["labels"] = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)

        with wb.budget(args.memory) as run:
            loss = model(**wb.split(batch)).loss
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()

        if step == 1:
            print(run.report)
        print(f"step {step}: loss {loss.item():.3f}", flush=True)

    if args.output:
        model.save_pretrained(args.output)
        tokenizer.save_pretrained(args.output)


if __name__ == "__main__":
    main()
