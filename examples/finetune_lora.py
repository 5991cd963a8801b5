"""Fine-tunes a chat model with LoRA, on a batch that need not fit.

    python examples/finetune_lora.py
    python examples/finetune_lora.py --batch-size 64 --memory 256MiB --dtype bfloat16

It learns to answer questions from the language reference that ships with Python. The loss is a mean
over the tokens of the answers alone, whose number differs from row to row. Needs peft.
"""

import argparse
import random
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

import wholebatch as wb

IGNORED = -100


def conversations(tokenizer: Any, length: int) -> list[tuple[list[int], list[int]]]:
    """For each topic, the tokens of a question and of its answer, together at most `length`."""
    pairs = []
    for topic, text in topics.items():
        turn = [{"role": "user", "content": f"What does Python's reference say about {topic}?"}]
        prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
        answer = " ".join(text.split("\n\n")[1].split()) + tokenizer.eos_token
        asked, answered = tokenizer([prompt, answer], add_special_tokens=False).input_ids
        if len(asked) < length:
            pairs.append((asked, answered[: length - len(asked)]))
    return pairs


def collate(pairs: list[tuple[list[int], list[int]]]) -> dict[str, torch.Tensor]:
    def padded(rows: list[list[int]], value: int) -> torch.Tensor:
        return pad_sequence([torch.tensor(row) for row in rows], True, value)

    return {
        "input_ids": padded([asked + answered for asked, answered in pairs], 0),
        "attention_mask": padded([[1] * (len(a) + len(b)) for a, b in pairs], 0),
        "labels": padded([[IGNORED] * len(asked) + answered for asked, answered in pairs], IGNORED),
    }


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument("--memory", default="512MiB", help="the budget (default: %(default)s)")
    parser.add_argument("--batch-size", type=int, default=16, help="conversations in a step")
    parser.add_argument("--length", type=int, default=96, help="the most tokens in one")
    parser.add_argument("--rank", type=int, default=8, help="of the adapters")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--output", type=Path, help="a folder to save the adapters in")
    args = parser.parse_args(argv)
    if min(args.batch_size, args.rank, args.steps) < 1:
        parser.error("--batch-size, --rank and --steps must be 1 or more")

    random.seed(0)
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    if tokenizer.chat_template is None:
        parser.error(f"{args.model} has no chat template. Name an instruction-tuned model")
    if not (pairs := conversations(tokenizer, args.length)):
        parser.error(f"no question is shorter than {args.length} tokens. Raise --length")
    base = AutoModelForCausalLM.from_pretrained(args.model, dtype=getattr(torch, args.dtype))
    adapters = LoraConfig(r=args.rank, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(base, adapters).to(args.device).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 2e-3)

    for step in range(1, args.steps + 1):
        batch = collate(random.sample(pairs, min(args.batch_size, len(pairs))))
        batch = {name: tensor.to(args.device) for name, tensor in batch.items()}

        with wb.budget(args.memory) as run:
            loss = model(**wb.split(batch), use_cache=False).loss
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()

        if step == 1:
            print(run.report)
        print(f"step {step}: loss {loss.item():.3f}", flush=True)

    if args.output:
        model.save_pretrained(args.output)


if __name__ == "__main__":
    main()
