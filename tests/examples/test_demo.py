"""The demo."""

import codecs
import sys
import unicodedata

import pytest
import torch

import wholebatch as wb
from commands import assert_demo_runs
from support import assert_exact
from wholebatch import demo

TEXT = "Ça va, naïve café?\n\n  second line \n"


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


def test_one_long_row_is_exact_in_a_budget_that_it_exceeds(float64):
    def step(model, tokens):
        model(wb.split(tokens)).backward()

    row = demo.long_row(demo.read_lines(None), 2048)
    report = assert_exact(step, demo.LanguageModel(8, 2048), row, memory="3MiB")
    assert row.shape == (1, 2049) and report.unsplit_bytes > 2 * report.budget_bytes


@pytest.mark.slow
def test_the_demo_prints_its_tables():
    assert_demo_runs(sys.executable)
