"""Training for long, on batches whose shape keeps changing, neither leaks nor breaks the budget.

The resident set is measured in a process of its own, which runs this file as a script.
"""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wholebatch as wb

STATUS = Path("/proc/self/status")
MIB = 1 << 20

pytestmark = [
    pytest.mark.cpu,
    pytest.mark.skipif(not STATUS.exists(), reason="reads the resident set from /proc"),
]


def resident_bytes(field="VmRSS"):
    (line,) = (line for line in STATUS.read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024


class Trainer:
    def __init__(self, width, memory):
        torch.manual_seed(0)
        layers = nn.Linear(width, width), nn.LayerNorm(width), nn.Tanh(), nn.Dropout(0.1)
        self.model = nn.Sequential(nn.Embedding(8, width), *layers, nn.Linear(width, 8))
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.memory = memory

    def step(self, rows, length):
        tokens = torch.randint(8, (rows, length))
        with wb.budget(self.memory, strict=True) as run:
            logits = self.model(wb.split(tokens))
            loss = F.cross_entropy(logits.flatten(0, 1), tokens.flatten(), ignore_index=0)
            loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        assert loss.isfinite()
        assert run.report.peak_bytes <= self.memory
        return run.report


def ever_new_lengths():
    """The resident set after each 250 of 2,000 steps."""
    trainer, samples = Trainer(width=8, memory=2 * MIB), []
    for count, length in enumerate((torch.randperm(2000) + 2).tolist(), 1):
        trainer.step(4, length)
        if count % 250 == 0:
            samples.append(resident_bytes())
    return samples


def one_long_batch():
    """How far the resident set rose above its level before any activation, and the long step."""
    trainer = Trainer(width=256, memory=32 * MIB)
    trainer.step(2, 2)  # Loads the kernels, and makes the optimizer's state.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = resident_bytes()
    reports = [trainer.step(80, length) for length in (100, 101, 102, 1000, 103, 104)]
    return {
        "growth": resident_bytes("VmHWM") - before,
        "unsplit": reports[3].unsplit_bytes,
        "micro_batches": [report.sweeps[-1].micro_batch for report in reports],
    }


def in_new_process(scenario):
    command = [sys.executable, __file__, scenario.__name__]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def test_2000_steps_with_ever_new_lengths_keep_memory_flat():
    samples = in_new_process(ever_new_lengths)
    # The bounded caches have filled by step 500. A leak of 1 KiB a step would show.
    assert max(samples[2:]) - samples[1] < 1500 * 1024, samples


def test_a_batch_ten_times_as_long_in_mid_run_stays_inside_the_budget():
    measured = in_new_process(one_long_batch)
    assert measured["unsplit"] > 8 * 32 * MIB
    assert measured["growth"] <= 32 * MIB
    *_, before, long, after, _ = measured["micro_batches"]
    assert long < min(before, after)


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]]()))
