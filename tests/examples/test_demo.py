"""The demo, and the two ways to install the package that it ships in."""

import codecs
import os
import re
import subprocess
import sys
import unicodedata
from pathlib import Path

import pytest
import torch

from wholebatch import demo

ROOT = Path(__file__).parents[2]
TEXT = "Ça va, naïve café?\n\n  second line \n"
SHORT = ["--steps=2", "--batch=64", "--memory=16MiB"]


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        codecs.BOM_UTF8 + TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode("cp1252"),
        TEXT.encode("utf-16"),
        TEXT.encode("utf-16-be"),
        TEXT.encode("utf-32"),
        unicodedata.normalize("NFD", TEXT).encode() + b"\x1a",
    ],
)
def test_text_is_read_however_it_was_saved(tmp_path, data):
    (tmp_path / "text").write_bytes(data)
    assert demo.read_lines(tmp_path / "text") == ["Ça va, naïve café?".encode(), b"second line"]


def test_a_file_that_no_encoding_can_read_whole_is_taken_for_damaged_utf8(tmp_path):
    (tmp_path / "text").write_bytes(b"stray \xff\n" + "“naïve”\n".encode())
    assert demo.read_lines(tmp_path / "text")[-1] == "“naïve”".encode()


def test_the_only_accent_may_come_late_and_the_last_letter_may_be_cut(tmp_path):
    for end, wanted in [("café".encode("cp1252"), "café"), ("é é é".encode()[:-1], "é é \ufffd")]:
        (tmp_path / "text").write_bytes(b"plain words\n" * 30_000 + end)
        assert demo.read_lines(tmp_path / "text")[-1] == wanted.encode()


@pytest.mark.parametrize(("data", "cause"), [(b" \n", "no lines"), (b"PK\3\4\0", "not text")])
def test_a_file_with_no_text_is_refused(tmp_path, capsys, data, cause):
    (tmp_path / "text").write_bytes(data)
    with pytest.raises(SystemExit):
        demo.main([str(tmp_path / "text")])
    assert cause in capsys.readouterr().err


def test_only_wholebatch_has_the_plain_gradient(float64):
    model, tokens = demo.LanguageModel(width=8), demo.batch_of(demo.read_lines(None), 16)
    gradients = {}
    for name, way in demo.WAYS.items():
        model.zero_grad()
        way(model, tokens, "4MiB")
        gradients[name] = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    torch.testing.assert_close(gradients["wholebatch"], gradients["plain"], rtol=0, atol=1e-12)
    assert (gradients["accumulation loop"] - gradients["plain"]).abs().max() > 1e-4


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def assert_demo_runs(python, **options):
    table = run(python, "-m", "wholebatch.demo", *SHORT, **options)
    distances = dict(re.findall(r"^(\w[\w ]+?) +\d+ MiB .* (\S+)$", table, re.MULTILINE))
    assert float(distances["wholebatch"]) < 1e-4 < float(distances["accumulation loop"])


@pytest.mark.slow
def test_the_demo_prints_its_table():
    assert_demo_runs(sys.executable)


@pytest.mark.slow
@pytest.mark.skipif("WHOLEBATCH_TEST_INSTALL" not in os.environ, reason="see `make test-install`")
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_in_a_clean_environment_runs_the_demo(tmp_path, source):
    outside = {"cwd": tmp_path, "env": {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}}
    run(sys.executable, "-m", "venv", tmp_path / "clean")
    python = tmp_path / "clean" / "bin" / "python"
    if source == "wheel":
        options = ["--no-build-isolation", "--no-deps", "--wheel-dir", tmp_path]
        options.append("--config-settings=build-dir=build/wheel")
        run(sys.executable, "-m", "pip", "wheel", *options, ROOT)
        wanted = [*tmp_path.glob("*.whl"), f"torch=={torch.__version__.partition('+')[0]}"]
    else:
        wanted = [f"git+{ROOT.as_uri()}"]
    run(python, "-m", "pip", "install", "--no-compile", *wanted, **outside)
    assert_demo_runs(python, **outside)
