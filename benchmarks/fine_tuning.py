"""The least budget for fine-tuning on a CPU, beside the thriftiest loop that users write.

    python benchmarks/fine_tuning.py [NAME ...]

The loop takes one row at a time, with activation checkpointing. Needs transformers, peft and
bitsandbytes, and Linux for the resident set.
"""

import argparse
import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor

import torch
from language_models import in_4_bits, llama, with_adapters
from measure import MIB, peak_mebibytes
from torch import Tensor

import wholebatch as wb

ROWS, LENGTH = 16, 128
SIZES = {
    "vocab_size": 4096,
    "hidden_size": 512,
    "intermediate_size": 1408,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
}
MODELS = {
    "LoRA": lambda: with_adapters(llama(torch.float32, **SIZES)),
    "QLoRA": lambda: with_adapters(in_4_bits(llama(torch.float32, **SIZES))),
    "bfloat16": lambda: llama(torch.bfloat16, **SIZES),
    "autocast": lambda: llama(torch.float32, **SIZES),
}


def compare(name: str) -> str:
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    model, tokens = MODELS[name](), torch.randint(SIZES["vocab_size"], (ROWS, LENGTH))

    def step(rows: Tensor) -> None:
        with torch.autocast("cpu", torch.bfloat16, enabled=name == "autocast"):
            loss = model(input_ids=rows, labels=rows).loss
        (loss * len(rows) / ROWS).backward()

    def take_gradient() -> Tensor:
        parts = [p.grad.flatten().float() for p in model.parameters() if p.requires_grad]
        model.zero_grad()
        return torch.cat(parts)

    step(tokens)
    plain = take_gradient()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    step(tokens[:1])
    model.zero_grad()
    loop = peak_mebibytes(lambda: [step(row) for row in tokens.split(1)])
    gradients = [take_gradient()]
    model.gradient_checkpointing_disable()

    graph = wb.plan(step, tokens).graph_bytes
    least = graph + MIB
    while True:
        try:
            wb.plan(step, tokens, memory=least)
            break
        except wb.BudgetError as error:
            least = error.needed_bytes
    bar = int(1.1 * loop * MIB) + graph
    budgeted = wb.wrap(step, max(bar, least))
    grown = peak_mebibytes(lambda: budgeted(tokens))
    gradients.append(take_gradient())

    figures = (loop, graph / MIB, bar / MIB, least / MIB, grown)
    distances = ((gradient - plain).norm() / plain.norm() for gradient in gradients)
    return (
        f"{name:<10}{''.join(f'{figure:>9.1f}' for figure in figures)}"
        f"{budgeted.report.recompute_ratio:>11.2f}{''.join(f'{d:>11.1e}' for d in distances)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=" ".join(MODELS))
    names = parser.parse_args().names or list(MODELS)
    if unknown := set(names) - MODELS.keys():
        parser.error(f"there is no model {unknown.pop()}")
    print("MiB: the loop's growth, the graph, the bar of 1.1 x loop + graph, and the least budget.")
    print(
        "Then for a run under the bar: growth, recompute ratio, and distances from the plain step."
    )
    heads = "".join(f"{head:>9}" for head in ("loop", "graph", "bar", "least", "growth"))
    print(f"{'':<10}{heads}{'recompute':>11}{'of loop':>11}{'of ours':>11}")
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as fresh:
        for line in fresh.map(compare, names):
            print(line, flush=True)


if __name__ == "__main__":
    main()
