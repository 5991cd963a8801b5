"""What a step of Llama-8B takes on top of its weights, by PyTorch's CUDA allocator.

    CUDA_MOCK_MIB=4000000 python tests/cuda_mock.py benchmarks/llama_8b.py

Under the mock no kernel runs, so this needs no GPU. It gives the least of some budgets under which
the step does at most 1.6 times the plain step's work, beside transformers' checkpointing.
"""

import bisect
import contextlib
import math
import warnings
from collections.abc import Callable, Sequence

import torch
import transformers.masking_utils
from language_models import in_4_bits, llama, with_adapters
from torch import Tensor, nn

import wholebatch as wb

GIB = 1 << 30
SIZES = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
BATCHES = ((8, 2048), (4, 8192), (1, 32768))
#: In GiB, for a step that ends with 15 GiB of gradients, and for one that does not.
LARGE_BUDGETS = (20, 22, 24)
SMALL_BUDGETS = (2, 3, 4, 6, 8, 12, 16)
MOST_WORK = 1.6


def peak_gibibytes(step: Callable[[], object]) -> float:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - before) / GIB


def least_budget(
    step: Callable[[Tensor], None], tokens: Tensor, budgets: Sequence[int], atomic: bool
) -> str:
    """By bisection, since more budget never gives a costlier plan."""
    works: dict[int, float] = {}

    def is_enough(budget: int) -> bool:
        budgeted = wb.wrap(step, budget * GIB, atomic=atomic)
        with contextlib.suppress(wb.BudgetError):
            budgeted(tokens)
            works[budget] = budgeted.report.recompute_ratio
        return works.get(budget, math.inf) <= MOST_WORK

    index = bisect.bisect_left(budgets, True, key=is_enough)
    if index == len(budgets):
        return f"over {budgets[-1]}"
    return f"{budgets[index]} ({works[budgets[index]]:.2f})"


def print_row(
    name: str, model: nn.Module, budgets: Sequence[int], steps_inside: bool = False
) -> None:
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])

    def step(tokens: Tensor) -> None:
        model.zero_grad()
        model(input_ids=tokens, labels=tokens).loss.backward()
        if steps_inside:
            optimizer.step()
            model.zero_grad()

    cells = []
    for batch in BATCHES:
        tokens = torch.ones(batch, dtype=torch.long)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        step(tokens[:1, :8])
        model.zero_grad()
        peer = peak_gibibytes(lambda tokens=tokens: step(tokens))
        model.gradient_checkpointing_disable()
        model.zero_grad()
        cells.append(f"{peer:>7.1f} {least_budget(step, tokens, budgets, not steps_inside):>10}")
        model.zero_grad()
    print(f"{name:<22}{'   '.join(cells)}", flush=True)


def main() -> None:
    warnings.simplefilter("ignore")
    torch.set_default_device("cuda")
    # This reads the positions, and under the mock would take any row for several packed ones.
    transformers.masking_utils.find_packed_sequence_indices = lambda positions: None
    print("GiB with checkpointing, then the budget with its work in brackets.")
    print(" " * 22 + "   ".join(f"{rows} x {length}".rjust(18) for rows, length in BATCHES))
    print_row("full", llama(torch.bfloat16, **SIZES), LARGE_BUDGETS)
    print_row(
        "full, AdamW inside", llama(torch.bfloat16, **SIZES), SMALL_BUDGETS, steps_inside=True
    )
    print_row("LoRA", with_adapters(llama(torch.bfloat16, **SIZES)), SMALL_BUDGETS)
    quantised = in_4_bits(llama(torch.bfloat16, **SIZES))
    print_row("LoRA on 4 bits", with_adapters(quantised), SMALL_BUDGETS)


if __name__ == "__main__":
    main()
