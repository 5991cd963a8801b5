"""Each example runs briefly on generated data, and gives the same figures however it is split."""

import importlib
import re
import tarfile
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parents[2] / "examples"
OMNIGLOT = ["--iterations=3", "--tasks=2", "--eval-tasks=4", "--filters=4"]
SEQ2SEQ = ["--tiny", "--iterations=1", "--support=7", "--batch-size=4"]


@pytest.fixture
def run(monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)

    def run(name, *args):
        importlib.import_module(name).main([str(arg) for arg in args])
        return capsys.readouterr().out

    return run


@pytest.fixture(scope="module")
def omniglot(tmp_path_factory):
    image = pytest.importorskip("PIL.Image")
    root = tmp_path_factory.mktemp("data") / "omniglot"
    generator = torch.Generator().manual_seed(0)
    for part in ("images_background", "images_evaluation"):
        for character in range(6):
            folder = root / part / "alphabet" / f"character{character}"
            folder.mkdir(parents=True)
            for drawing in range(8):
                ink = torch.rand(35, 35, generator=generator) < 0.8
                image.fromarray(ink.numpy()).save(folder / f"{drawing}.png")
    return root


def figures(pattern, output):
    found = [float(text) for text in re.findall(pattern + r" (\d+\.\d+)", output)]
    assert found, output
    return found


def assert_same_figures(pattern, output, expected):
    assert figures(pattern, output) == pytest.approx(figures(pattern, expected), abs=2e-3)


@pytest.mark.parametrize("options", [[], ["--learn-lr", "--steps=2"]])
def test_sinusoid_matches_plain_pytorch(run, options):
    args = ["sinusoid", "--iterations=3", "--tasks=2", *options]
    assert_same_figures(r"step \d:", run(*args, "--micro-batch=3"), run(*args, "--plain"))


def test_omniglot_matches_plain_pytorch(run, omniglot):
    output = run("omniglot", omniglot, *OMNIGLOT, "--micro-batch=3", "--memory=256MiB")
    assert_same_figures(": loss", output, run("omniglot", omniglot, *OMNIGLOT, "--plain"))
    assert "accuracy on 4 5-way 1-shot tasks" in output


def test_omniglot_reads_an_archive_as_it_does_a_folder(run, omniglot, tmp_path):
    with tarfile.open(tmp_path / "omniglot.tar.xz", "w:xz") as archive:
        archive.add(omniglot, "omniglot")
    outputs = [run("omniglot", path, *OMNIGLOT, "--plain") for path in (archive.name, omniglot)]
    assert_same_figures("(?:loss|tasks:)", *outputs)


def test_omniglot_holds_out_random_characters_or_alphabets(run, omniglot):
    load = importlib.import_module("omniglot").load
    (training, test), alphabets = load(omniglot), load(omniglot, "alphabets")
    assert [len(part) for part in (training, test, *alphabets)] == [7, 5, 6, 6]
    assert len(torch.cat([training, test]).unique(dim=0)) == 12


def test_omniglot_says_what_a_folder_lacks(run, omniglot):
    with pytest.raises(SystemExit, match="images_evaluation"):
        run("omniglot", omniglot / "images_background", *OMNIGLOT)


@pytest.mark.parametrize("options", [["--workers=2"], ["--workers=0", "--first-order"]])
def test_seq2seq_matches_plain_pytorch_and_generates(run, options):
    pytest.importorskip("transformers")
    args = ["seq2seq_maml", *SEQ2SEQ, *options]
    output, expected = run(*args, "--micro-batch=3"), run(*args, "--plain")
    assert_same_figures("(?:support|query|adapted) loss", output, expected)
    assert output.splitlines()[-4:] == expected.splitlines()[-4:]
    assert " -> " in output.splitlines()[-1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_the_examples_read_a_text_however_it_was_saved(run, tmp_path, monkeypatch, encoding):
    pytest.importorskip("transformers")
    gpt2, lra, seq2seq = map(
        importlib.import_module, ("finetune_gpt2", "lra_tasks", "seq2seq_maml")
    )
    text = "Ça va, naïve\n\ncafé €5\n"
    for name in ("a", "b"):
        (path := tmp_path / name / "text.txt").parent.mkdir()
        path.write_text(text, encoding, newline="\r\n")
    assert seq2seq.load_phrases(path) == [["ça", "va", "naïve", "café"]]
    assert lra.text(100, tmp_path).training.sample(0)[0] == [text.encode()]
    read = []
    monkeypatch.setattr(gpt2, "paragraphs", read.append)
    with pytest.raises(SystemExit):
        run("finetune_gpt2", "--text", path)
    assert read == [text]


def test_seq2seq_takes_its_phrases_from_the_named_file(run, tmp_path):
    pytest.importorskip("transformers")
    text = tmp_path / "text.txt"
    text.write_text("north south east west\n" * 11)
    output = run("seq2seq_maml", *SEQ2SEQ, "--text", text, "--workers=0", "--plain")
    assert "'north south east west' -> " in output


def test_finetune_gpt2_learns_the_named_text_alike_under_two_budgets(run, tmp_path):
    transformers = pytest.importorskip("transformers")
    vocabulary = {token: index for index, token in enumerate(["<|endoftext|>", "Ġ", *"abc"])}
    transformers.GPT2Tokenizer(vocabulary, []).save_pretrained(tmp_path)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=5, **sizes)).save_pretrained(
        tmp_path
    )
    (tmp_path / "text.txt").write_text("".join("abc " * n + "\n\n" for n in range(1, 34)))

    args = ["finetune_gpt2", "--model", tmp_path, "--text", tmp_path / "text.txt", "--steps=3"]
    output = run(*args, "--memory=4MiB", "--device=cpu", "--output", tmp_path / "tuned")
    assert_same_figures(": loss", output, run(*args, "--device=cpu"))
    assert figures(": loss", output)[-1] < figures(": loss", output)[0]
    assert (tmp_path / "tuned" / "config.json").exists()


def test_finetune_lora_learns_alike_under_two_budgets(run, tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("peft")
    vocabulary = {token: index for index, token in enumerate(["<|endoftext|>", "Ġ", *"aeiost"])}
    tokenizer = transformers.GPT2Tokenizer(vocabulary, [])
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=8, num_hidden_layers=1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    args = ["finetune_lora", "--model", tmp_path, "--steps=4", "--batch-size=99", "--device=cpu"]
    with pytest.raises(SystemExit):  # It has no chat template.
        run(*args)

    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained(tmp_path)
    output = run(*args, "--memory=2MiB", "--output", tmp_path / "tuned")
    assert_same_figures(": loss", output, run(*args))
    assert figures(": loss", output)[-1] < figures(": loss", output)[0]
    assert (tmp_path / "tuned" / "adapter_config.json").exists()


def test_finetune_resnet_trains_on_a_folder_alike_under_two_budgets(run, omniglot, tmp_path):
    timm = pytest.importorskip("timm")
    timm.models._hub.save_for_hf(timm.create_model("test_resnet"), tmp_path)
    images = omniglot / "images_background" / "alphabet"

    args = ["finetune_resnet", f"--model=local-dir:{tmp_path}", "--size=64", "--steps=2"]
    args += ["--images", images, "--device=cpu"]
    output = run(*args, "--memory=16MiB", "--output", tmp_path / "tuned.pt")
    assert_same_figures(": loss", output, run(*args))
    assert torch.load(tmp_path / "tuned.pt")["fc.bias"].shape == (6,)
    with pytest.raises(SystemExit):
        run(*args, "--images", images / "character0")
