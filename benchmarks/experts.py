"""A mixture of experts over many steps, each with new routing: memory, and time spent planning.

    python benchmarks/experts.py

Needs transformers, and Linux for the resident set.
"""

import argparse
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import torch
from measure import MIB, median_seconds, resident_bytes
from transformers import MixtralConfig, MixtralForCausalLM

import wholebatch as wb
from wholebatch import _C

WORDS = 128
BATCH = (32, 128)
MEMORY = 24 * MIB


def train(implementation: str, steps: int) -> str:
    torch.manual_seed(0)
    config = MixtralConfig(
        vocab_size=WORDS,
        hidden_size=64,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_local_experts=8,
        output_router_logits=True,
        experts_implementation=implementation,
    )
    model = MixtralForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters())

    def step(enabled: bool = True) -> wb.Report | None:
        tokens = torch.randint(WORDS, BATCH)
        with wb.budget(MEMORY, enabled=enabled) as run:
            model(wb.split(tokens), labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return run.report

    samples = []
    began = time.perf_counter()
    for count in range(1, steps + 1):
        report = step()
        if count % (steps // 6) == 0:
            samples.append(f"{resident_bytes() / MIB:.0f}")
    share = _C.planning_seconds() / (time.perf_counter() - began)
    seconds = median_seconds({True: step, False: lambda: step(enabled=False)}, rounds=9)
    assert report is not None
    return (
        f"{implementation:<12}{report.unsplit_bytes / MIB:>8.0f}{report.peak_bytes / MIB:>6.0f}"
        f"{share:>10.1%}{seconds[True] / seconds[False]:>12.2f}   {' '.join(samples)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300, help="at least 6")
    steps = max(6, parser.parse_args().steps)
    print(f"{'':<12}{'unsplit':>8}{'peak':>6}{'planning':>10}{'over plain':>12}   resident MiB")
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as fresh:
        for line in fresh.map(train, ("grouped_mm", "eager"), (steps, steps)):
            print(line, flush=True)


if __name__ == "__main__":
    main()
