"""The Long Range Arena example in Flax."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from jax_support import QUICK

EXAMPLE = Path(__file__).parents[2] / "examples" / "lra_flax.py"
TINY = ["--layers=1", "--width=8", "--heads=2", "--mlp=12", "--batch=7", "--length=36", "--steps=3"]

pytestmark = pytest.mark.slow


def run(*flags):
    quick = " ".join(f"--{name}={str(value).lower()}" for name, value in QUICK.items())
    command = [sys.executable, EXAMPLE, *TINY, *flags]
    return subprocess.check_output(command, text=True, env=os.environ | {"XLA_FLAGS": quick})


@pytest.mark.parametrize("model", ["transformer", "performer"])
def test_it_trains_as_the_plain_step_does(model):
    flags = f"--model={model}", "--features=8", "--lr=0.01"
    budgeted, plain = run(*flags, "--micro-batch=3"), run(*flags, "--plain")
    found, wanted = ([float(x) for x in re.findall(r"loss ([\d.]+)", t)] for t in (budgeted, plain))
    assert len(wanted) == 3 and found == pytest.approx(wanted, abs=2e-4)
    assert re.search(r"1 +7 +3 ", budgeted) and "want of a rule" not in budgeted


@pytest.mark.parametrize("task", ["retrieval", "pathfinder"])
def test_a_run_continues_from_its_checkpoint(tmp_path, task):
    flags = f"--task={task}", "--length=64", "--validate-every=2", "--scored-rows=9", "--lr=0.01"
    whole = run(*flags, "--steps=4", "--plain")
    run(*flags, f"--checkpoint={tmp_path / 'run'}", "--plain")
    rest = run(*flags, "--steps=4", f"--checkpoint={tmp_path / 'run'}", "--micro-batch=3")
    last = r"step 4: loss \d\.\d\d|^test .*"
    assert len(found := re.findall(last, rest, re.M)) == 2 and found == re.findall(
        last, whole, re.M
    )


def test_it_plans():
    output = run("--plan", "--memory=1MiB")
    assert "The least budget for a step: 1 MiB" in output and "an estimate" in output
