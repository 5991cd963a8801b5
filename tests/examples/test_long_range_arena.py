"""The Long Range Arena example: its two models, its schedule, its scores and its checkpoints."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import wholebatch as wb
from support import assert_exact

EXAMPLES = Path(__file__).parents[2] / "examples"
TINY = ["--layers=2", "--width=8", "--heads=2", "--mlp=12", "--batch=7", "--length=64"]
TASKS = ["listops", "text", "retrieval", "image", "pathfinder"]
SCORED = ["--validate-every=2", "--scored-rows=10", "--lr=0.02", "--micro-batch=3"]


@pytest.fixture
def lra(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module("lra")


@pytest.mark.parametrize("model", ["transformer", "performer"])
@pytest.mark.parametrize("task", TASKS)
def test_a_step_with_dropout_is_exact(lra, float64, task, model):
    args, source = lra.parse("", [*TINY, f"--task={task}", f"--model={model}", "--features=6"])

    def step(classifier, batch):
        tokens, labels = wb.split(batch)
        F.cross_entropy(classifier(tokens), labels).backward()

    batch = [torch.tensor(part) for part in next(source.batches(args.batch, seed=0))]
    options = {"micro_batch": 3, "random": "torch", "strict": True}
    report = assert_exact(step, lra.Classifier(source, args), batch, **options)
    assert report.sweeps[-1].micro_batch == 3


def test_the_performer_estimates_softmax_attention(lra):
    lra = importlib.import_module("lra_models")
    query, key, value = torch.randn(3, 2, 2, 9, 4) / 2
    is_token = torch.arange(9) < torch.tensor([[9], [5]])
    expected = lra.SoftmaxAttention(0.0)(query, key, value, is_token)
    estimate = lra.FavorAttention(4, 20_000)(query, key, value, is_token)
    torch.testing.assert_close(estimate, expected, rtol=0, atol=0.01)


def test_the_least_budget_that_plan_prints_is_enough_and_needed(lra, capsys):
    sizes = [*TINY, "--length=400", "--steps=1"]
    lra.main([*sizes, "--plan"])
    least = int(re.search(r"least budget for a step: (\d+) MiB", capsys.readouterr().out)[1])
    lra.main([*sizes, f"--memory={least}MiB"])
    assert "step 1: loss" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="budget"):
        lra.main([*sizes, f"--memory={least - 2}MiB"])


@pytest.mark.parametrize(
    ("flags", "rates"),
    [
        (["--task=listops"], {1: 0.05 / 1000**1.5, 1000: 0.05 / 1000**0.5, 4000: 0.05 / 4000**0.5}),
        (["--task=text"], {4000: 0.025 / 8000**0.5, 20_000: 0.05 / 20_000**0.5}),
        (["--task=pathfinder"], {156: 5e-4, 312: 1e-3, 312 + 31_200: 5e-4, 99_999: 0}),
        (["--lr=0.1"], {1: 0.1, 5000: 0.1}),
        (["--lr=0.1", "--schedule=rsqrt", "--warmup=4"], {2: 0.05, 16: 0.05}),
    ],
)
def test_the_rates_are_the_published_ones(lra, flags, rates):
    args, _ = lra.parse("", flags)
    rate = importlib.import_module("lra_tasks.training").learning_rate
    assert {step: rate(args, step) for step in rates} == pytest.approx(rates)


def scores(output):
    return re.findall(r"^(?:validation|test) .*|^step \d+: loss [\d.]+", output, re.MULTILINE)


def test_the_test_score_is_that_of_the_best_validation(lra, capsys, monkeypatch):
    args, task = lra.parse("", [*TINY, *SCORED, "--task=text", "--steps=6", "--scored-rows=7"])
    learner, seen = lra.Learner(task, args), []

    def guess(batch):
        seen.append(learner.weights())
        return batch[1] if len(seen) == 2 else 1 - batch[1]

    monkeypatch.setattr(learner, "guess", guess)
    lra.train(args, task, learner)
    assert "test with the weights of step 4: 0.0000 on 7 rows" in capsys.readouterr().out
    assert [all(map(np.array_equal, each, seen[3])) for each in seen] == [False, True, False, True]


@pytest.mark.parametrize("model", ["transformer", "performer"])
def test_a_run_with_dropout_continues_bit_for_bit(lra, tmp_path, capsys, model):
    def run(name, steps):
        flags = [f"--model={model}", "--features=6", f"--checkpoint={tmp_path / name}"]
        lra.main([*TINY, *SCORED, *flags, f"--steps={steps}"])
        return scores(capsys.readouterr().out)

    whole, first, rest = run("whole", 6), run("parts", 3), run("parts", 6)
    assert first[:-1] + rest == whole and len(whole) == 10
    with np.load(tmp_path / "whole") as a, np.load(tmp_path / "parts") as b:
        assert a.files == b.files and all(np.array_equal(a[name], b[name]) for name in a.files)
    assert run("parts", 6) == whole[-1:]


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        (lambda data: data, ["--mlp=13"], "made with --mlp 12"),
        (lambda data: data[: len(data) // 2], [], "damaged"),
        (lambda data: data.replace(b"NUMPY", b"NUMPX"), [], "damaged"),
        (lambda data: b"", [], "no checkpoint"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_and_left(lra, tmp_path, change, flags, message):
    command = [*TINY, "--plain", f"--checkpoint={(path := tmp_path / 'run.npz')}"]
    lra.main([*command, "--steps=1"])
    path.write_bytes(data := change(path.read_bytes()))
    with pytest.raises(SystemExit, match=message):
        lra.main([*command, "--steps=2", *flags])
    assert path.read_bytes() == data


@pytest.mark.slow
@pytest.mark.parametrize("task", ["listops", "pathfinder"])
def test_the_small_preset_learns(lra, capsys, task):
    lra.main([f"--task={task}", "--preset=small", "--memory=8MiB"])
    last = re.search(r"test .*: ([\d.]+) .* class ([\d.]+)", capsys.readouterr().out)
    assert float(last[1]) > float(last[2]) + 0.15


PUBLISHED_STEP = """
import sys

import lra
from wholebatch.demo import resident_peak

# Loads the code.
lra.main([*sys.argv[1:], "--width=16", "--mlp=16", "--length=64", "--batch=2", "--steps=1"])
print("published")
before = resident_peak()
lra.main([*sys.argv[1:], "--memory=256MiB", "--steps=1"])
print(f"resident {(resident_peak() - before) / 2**20:.1f} MiB")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "weights_and_state"),
    [("listops", 114), ("text", 52), ("retrieval", 16), ("image", 4), ("pathfinder", 1)],
)
def test_a_step_of_the_published_size_fits_256_mib(task, weights_and_state):
    command = [sys.executable, "-c", PUBLISHED_STEP, f"--task={task}"]
    output = subprocess.check_output(command, cwd=EXAMPLES, text=True).partition("published")[2]
    print(output)
    predicted, counted, resident = (
        float(re.search(rf"{name} +([\d.]+) MiB", output)[1])
        for name in ("predicted", "peak", "resident")
    )
    assert counted <= 256
    assert predicted == pytest.approx(counted, rel=0.1)
    assert resident <= 1.1 * 256 + weights_and_state


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--heads=3"], "multiple of --heads"),
        (["--length=3"], "4 or more"),
        (["--task=image", "--length=37"], "such as 36"),
        (["--task=pathfinder", "--length=49"], "64 or more"),
        (["--task=text", f"--data={EXAMPLES / 'cpp'}"], "a folder of files for each class"),
        (["--task=listops", f"--data={EXAMPLES / 'cpp'}"], "no basic_train.tsv"),
        (["--task=pathfinder", f"--data={EXAMPLES / 'cpp'}"], "pathfinder8/curv_contour_length_14"),
        (["--checkpoint=nowhere/run.npz"], "nowhere is not a folder"),
        (["--lr=nan"], "must be finite"),
    ],
)
def test_bad_flags_are_explained(lra, capsys, flags, message):
    with pytest.raises(SystemExit):
        lra.main([*TINY, *flags])
    assert message in capsys.readouterr().err
