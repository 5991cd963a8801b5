"""The Long Range Arena example: its generator, its readers and its two models."""

import gzip
import importlib
import random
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
TINY = ["--layers=2", "--width=8", "--heads=2", "--mlp=12", "--batch=7", "--length=36"]


@pytest.fixture
def lra(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module("lra")


@pytest.fixture
def tasks(lra):
    return importlib.import_module("lra_tasks")


def evaluate(words):
    """An expression's value and depth, and the numbers of arguments in it."""
    stack, depth, counts = [[]], 0, set()
    for word in words:
        if word == "]":
            name, *values = stack.pop()
            counts.add(len(values))
            results = {"[MIN": min(values), "[MAX": max(values), "[SM": sum(values) % 10}
            stack[-1].append(int(np.median(values)) if name == "[MED" else results[name])
        elif word.isdigit():
            stack[-1].append(int(word))
            depth = max(depth, len(stack))
        else:
            stack.append([word])
    [[value]] = stack
    return value, depth, counts


def test_listops_has_the_published_shape_and_true_labels(tasks):
    tokens, labels = next(tasks.listops(2000).batches(20, seed=0))
    rows = [[tasks.WORDS[token - 1] for token in row if token != tasks.PADDING] for row in tokens]
    values, depths, counts = zip(*map(evaluate, rows), strict=True)
    assert list(values) == labels.tolist()
    assert all(500 <= len(words) <= 2000 for words in rows)
    assert max(depths) == 10
    assert set().union(*counts) == set(range(2, 11))
    assert set().union(*rows) == {*"0123456789]", "[MIN", "[MAX", "[MED", "[SM"}


def test_the_tasks_load_no_framework():
    code = "import sys, lra_tasks; sys.exit(bool({'torch', 'jax'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], cwd=EXAMPLES, check=True)


def test_text_is_the_bytes_of_each_class_folder(tasks, tmp_path):
    for name, content in {"neg/a.txt": "é", "pos/b.txt": "longer", "pos/.DS_Store": "?"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content, "utf-8")
    tokens, labels = next(tasks.text(3, tmp_path).batches(20, seed=0))
    seen = {(label, *row) for label, row in zip(labels.tolist(), tokens.tolist(), strict=True)}
    assert seen == {(0, 0xC3 + 1, 0xA9 + 1, tasks.PADDING), (1, *(byte + 1 for byte in b"lon"))}


def test_images_come_from_idx_files_or_class_folders(tasks, tmp_path):
    pixels = bytes([0, 7, 200, 255])
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
        picture = pytest.importorskip("PIL.Image").frombytes("L", (2, 2), pixels)
        picture.save(tmp_path / name / "picture.png")
    assert tasks.image(4, tmp_path).sample(random.Random(0))[0] == pixels

    images = gzip.compress(b"\0\0\x08\x03" + np.array([1, 2, 2], ">u4").tobytes() + pixels)
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(images)
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(b"\0\0\x08\x01\0\0\0\x01\x05")
    tokens, labels = next(tasks.image(1024, tmp_path).batches(1, seed=0))
    assert (tokens.tolist(), labels.tolist()) == ([[1, 8, 201, 256]], [5])

    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(images[:-9])
    with pytest.raises(ValueError, match="not a whole IDX file"):
        tasks.image(1024, tmp_path)


@pytest.mark.parametrize("model", ["transformer", "performer"])
@pytest.mark.parametrize("task", ["listops", "text", "image"])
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


PUBLISHED_STEP = """
import sys

import lra
from wholebatch.demo import resident_peak

lra.main([*sys.argv[1:], "--width=16", "--mlp=16", "--length=64", "--steps=1"])  # Loads the code.
print("published")
before = resident_peak()
lra.main([*sys.argv[1:], "--memory=256MiB", "--steps=1"])
print(f"resident {(resident_peak() - before) / 2**20:.1f} MiB")
"""


@pytest.mark.slow
@pytest.mark.parametrize(("task", "weights_and_state"), [("listops", 114), ("text", 52)])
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
        (["--task=text", f"--data={EXAMPLES / 'cpp'}"], "a folder of files for each class"),
    ],
)
def test_bad_flags_are_explained(lra, capsys, flags, message):
    with pytest.raises(SystemExit):
        lra.main([*TINY, *flags])
    assert message in capsys.readouterr().err
