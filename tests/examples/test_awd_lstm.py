"""The AWD-LSTM example: its recipe, its readers and its checkpoints."""

import codecs
import importlib
import io
import random
import re
from pathlib import Path

import pytest
import torch

from support import assert_same, snapshot

TINY = ["--embedding=8", "--hidden=12", "--layers=2", "--batch=4", "--bptt=8", "--epoch-steps=2"]
TEXT = "Ça va, naïve café?\nIt’s <unk>.\n\n" * 20  # noqa: RUF001


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module("awd_lstm")


@pytest.fixture
def text(tmp_path):
    lines = (" ".join(random.choices("abcdefgh", k=5)) for _ in range(110))
    (tmp_path / "text.txt").write_text("\n".join(lines))
    return tmp_path / "text.txt"


@pytest.fixture
def run(example, text, capsys):
    def run(*args):
        example.main([str(arg) for arg in (text, *TINY, "--device=cpu", *args)])
        return capsys.readouterr().out

    return run


def perplexities(output):
    return [float(x) for x in re.findall(r"(?:train|valid|averaged|test) (\d+\.\d+)", output)]


def test_the_default_is_the_full_recipe(example):
    _, recipe = example.parse(["data"])
    with torch.device("meta"):
        model = example.LanguageModel(10_000, recipe)
    sizes = [(layer.module.input_size, layer.module.hidden_size, layer.p) for layer in model.layers]
    assert sizes == [(400, 1150, 0.5), (1150, 1150, 0.5), (1150, 400, 0.5)]
    assert sum(param.numel() for param in model.parameters()) == 24_221_600
    assert list(vars(recipe).values())[4:16] == [
        *(20, 70, 30, 0.25, 1.2e-6),
        *(0.4, 0.25, 0.4, 0.1, 0.5, 2, 1),
    ]


def test_a_split_step_equals_the_plain_one(run):
    # These three are drawn by counter in a block. Weight and embedding dropout are not.
    args = ["--epochs=2", "--lr=3", *(f"--{x}-dropout=0" for x in ("input", "hidden", "output"))]
    expected = perplexities(run(*args, "--plain"))
    assert perplexities(run(*args, "--micro-batch=3")) == pytest.approx(expected, rel=1e-3)
    assert len(expected) == 5


def test_a_run_resumed_before_and_after_the_switch_is_the_same_bit_for_bit(run, tmp_path):
    whole, parts = tmp_path / "whole.pt", tmp_path / "parts.pt"
    output = run("--memory=8MiB", "--epochs=22", "--checkpoint", whole)
    assert int(re.search(r"epoch (\d+): .*switching to averaging", output)[1]) < 19
    assert "leaks: none" in output
    resumed = [run("--memory=8MiB", f"--epochs={n}", "--checkpoint", parts) for n in (3, 20, 22)]
    assert resumed[-1].splitlines()[1].startswith("epoch 21")
    assert_same(*(snapshot(saved=torch.load(path)) for path in (parts, whole)), tolerance=0)


def test_a_save_that_is_cut_short_leaves_the_old_checkpoint(run, tmp_path, monkeypatch):
    def cut_short(_, file):
        file.write(b"half")
        raise KeyboardInterrupt

    path = tmp_path / "run.pt"
    run("--plain", "--epochs=1", "--checkpoint", path)
    before = path.read_bytes()
    monkeypatch.setattr(torch, "save", cut_short)
    with pytest.raises(KeyboardInterrupt):
        run("--plain", "--epochs=2", "--checkpoint", path)
    assert path.read_bytes() == before
    assert sorted(file.name for file in tmp_path.iterdir()) == ["run.pt", "text.txt"]


def test_a_file_that_is_not_this_runs_checkpoint_is_refused_and_kept(run, text, tmp_path):
    run("--plain", "--epochs=1", "--checkpoint", tmp_path / "run.pt")
    with pytest.raises(SystemExit, match="made with --hidden 12"):
        run("--plain", "--hidden=13", "--checkpoint", tmp_path / "run.pt")
    before = text.read_bytes()
    with pytest.raises(SystemExit, match="not a checkpoint"):
        run("--plain", "--checkpoint", text)
    assert text.read_bytes() == before


def test_a_damaged_checkpoint_is_refused_with_the_cause_and_kept(run, tmp_path):
    def assert_refused(cause):
        before = path.read_bytes()
        with pytest.raises(SystemExit, match=f"(?s)run.pt: .*{cause}"):
            run("--plain", "--epochs=2", "--checkpoint", path)
        assert path.read_bytes() == before

    path = tmp_path / "run.pt"
    run("--plain", "--epochs=1", "--checkpoint", path)
    whole = path.read_bytes()
    bias = torch.load(path)["model"]["bias"].numpy().tobytes()
    for data, cause in [(whole[:-100], "cut short"), (whole.replace(bias, bias[::-1]), "checksum")]:
        path.write_bytes(data)
        assert_refused(cause)
    for damage, cause in [
        (lambda saved: saved.pop("random"), "lacks 'random'"),
        (lambda saved: saved["progress"].pop("epoch"), "lacks 'epoch'"),
        (lambda saved: saved["progress"].update(position=-4), "position is damaged"),
        (lambda saved: saved["progress"]["state"].pop(), "state is damaged"),
        (lambda saved: saved["progress"]["best_weights"].pop("bias"), "Missing key.*bias"),
        (lambda saved: saved["optimizer"]["param_groups"][0].pop("best"), "lacks 'best'"),
    ]:
        damage(saved := torch.load(io.BytesIO(whole)))
        torch.save(saved, path)
        assert_refused(cause)


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        codecs.BOM_UTF8 + TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").replace(" ", "\xa0").encode("cp1252"),
        TEXT.encode("utf-16"),
        TEXT.encode("utf-16-le"),
    ],
)
def test_one_file_is_read_however_it_was_saved(example, tmp_path, data):
    (tmp_path / "text").write_bytes(data)
    corpus = example.read_corpus(tmp_path / "text", 0)
    words = "ça va , naïve café ? <eos> it's <unk> . <eos>"
    assert [corpus.words[token] for token in corpus.valid] == words.split()
    assert (len(corpus.train), len(corpus.test)) == (198, 11)


@pytest.mark.parametrize("layout", ["ptb.{}.txt", "wiki.{}.tokens", "{}.txt"])
def test_a_folder_is_read_as_tokenized(example, tmp_path, layout):
    parts = {"train": " The N, \n \n N, \n", "valid": "The new", "test": "N,\r\n"}
    for part, content in parts.items():
        with pytest.raises(ValueError, match=re.escape(layout.format(part))):
            example.read_corpus(tmp_path, 0)
        (tmp_path / layout.format(part)).write_text(content, "utf-8-sig")
    corpus = example.read_corpus(tmp_path, 0)
    parts = (corpus.train, corpus.valid, corpus.test)
    assert [" ".join(corpus.words[token] for token in part) for part in parts] == [
        "The N, <eos> <eos> N, <eos>",
        "The <unk> <eos>",
        "N, <eos>",
    ]
    assert example.read_corpus(tmp_path, 2).words == ["<unk>", "<eos>"]


@pytest.mark.parametrize(("data", "cause"), [(b"a b c", "needs 12"), (b"PK\3\4\0", "not text")])
def test_a_text_that_cannot_be_used_is_named(run, text, data, cause):
    text.write_bytes(data)
    with pytest.raises(SystemExit, match=f"text.txt: .*{cause}"):
        run()
