"""Steps with much elementwise work, with and without `compile`, beside the compiled hand loop.

python benchmarks/compiled.py
"""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from measure import Step, median_seconds, processor
from torch import Tensor, nn
from workloads import PIECES, classifier_loss, full_batch, hand_loop

import wholebatch as wb


class Gated(nn.Linear):
    """A residual layer of this width, whose two halves meet in `gate`."""

    def __init__(self, width: int, gate: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__(width, 2 * width)
        self.gate = gate

    def forward(self, x: Tensor) -> Tensor:
        return x + self.gate(*super().forward(x).chunk(2, -1))


def wavelet(a: Tensor, b: Tensor) -> Tensor:
    return torch.cos(3 * a) * torch.exp(-(a * a + b * b))


def normed_swiglu(a: Tensor, b: Tensor) -> Tensor:
    y = F.silu(a) * b
    return y * torch.rsqrt(y.square().mean(-1, keepdim=True) + 1e-6)


def steps_of(width: int, gate: Callable[[Tensor, Tensor], Tensor]) -> dict[str, Step]:
    model = nn.Sequential(*(Gated(width, gate) for _ in range(4)), nn.Linear(width, 10))
    rows = (1 << 23) // width
    batch = torch.randn(rows, width), torch.randint(10, (rows,))
    step = full_batch(classifier_loss(model), *batch)
    memory = wb.plan(step).unsplit_bytes // PIECES
    return {
        "peer": hand_loop(classifier_loss(torch.compile(model)), *batch),
        "ours": wb.wrap(step, memory),
        "compiled": wb.wrap(step, memory, compile=True),
    }


def main() -> None:
    torch.manual_seed(0)
    print(f"{processor()}\n")
    print("| Step | Time over the peer's | With `compile` |\n|---|--:|--:|")
    for name, build in {
        "Wavelet activations, width 32": functools.partial(steps_of, 32, wavelet),
        "SwiGLU with RMS norm, width 128": functools.partial(steps_of, 128, normed_swiglu),
    }.items():
        steps = build()
        median_seconds(steps, rounds=1)
        peer, ours, compiled = median_seconds(steps, rounds=7).values()
        print(f"| {name} | {ours / peer:.2f} | {compiled / peer:.2f} |", flush=True)


if __name__ == "__main__":
    main()
