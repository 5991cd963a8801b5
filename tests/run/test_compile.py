"""`compile=True` keeps the promises. Each region takes seconds to compile, so these are few."""

import collections
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wholebatch as wb
from support import assert_exact, assert_same, needs, run_step
from wholebatch import _C, _inductor

MIB = 1 << 20

pytestmark = [pytest.mark.values, pytest.mark.usefixtures("float64")]


@pytest.fixture
def counts(monkeypatch):
    """Has even small regions compiled, and counts the `functions` made and their `calls`."""
    assert _inductor.works()
    counts, lower = collections.Counter(), _inductor._lower

    def counted(*args):
        function = lower(*args)
        counts["functions"] += 1

        def call(*inputs):
            counts["calls"] += 1
            return function(*inputs)

        return call

    monkeypatch.setattr(_inductor, "_lower", counted)
    _C.set_trial(compiles_all=True)
    yield counts
    _C.set_trial()


def test_a_step_is_exact_and_is_compiled_once(counts, capsys):
    def step(model, x):
        a, b = model(wb.split(x)).chunk(2, -1)
        (a.sin() * (-b.square()).exp()).sum().backward()

    arguments = nn.Linear(5, 8), torch.randn(12, 5)
    assert_exact(step, *arguments, micro_batch=4, compile=True)
    first = counts.copy()
    assert first["calls"] == 3 * first["functions"] > 0
    assert "compiling" in capsys.readouterr().err

    assert_exact(step, *arguments, micro_batch=4, compile=True)
    assert (counts["functions"], counts["calls"]) == (first["functions"], 2 * first["calls"])
    assert not capsys.readouterr().err


def test_a_scalar_that_changes_between_steps_has_its_new_value(counts):
    x = torch.randn(12, 7)
    for scale in (0.5, 0.25, 3.0, 4.0):
        assert_exact(
            lambda x, s=scale: (wb.split(x).cos() * s).tanh(), x, micro_batch=4, compile=True
        )
    assert 0 < counts["functions"] <= 2


def test_a_scalar_on_the_other_side_is_another_function(counts):
    for subtract in (lambda x: torch.sub(x, 2.0), lambda x: torch.sub(2.0, x)):
        x = torch.randn(12, 6)
        assert_exact(lambda x, f=subtract: f(wb.split(x)).sin(), x, micro_batch=4, compile=True)
    assert counts["functions"] == 2


def test_pieces_may_have_their_channels_last(counts):
    def step(model, x):
        y = model[0](wb.split(x))
        model[1](y.sigmoid() * y).sum().backward()

    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 2, 3)).float()
    assert_exact(step, model, torch.randn(6, 3, 8, 7).float(), micro_batch=3, compile=True)
    assert counts["calls"]


def test_draws_keep_their_numbers(counts):
    def step(x):
        return (F.dropout(wb.split(x), 0.3) * torch.randn_like(x)).sigmoid().square()

    x = torch.randn(12, 9)
    expected, _ = run_step(step, x, micro_batch=5)
    assert_same(run_step(step, x, micro_batch=4, compile=True)[0], expected)
    assert counts["calls"]


def test_a_value_that_is_computed_again_still_equals_its_maximum(counts):
    def step(w, x):
        (wb.split(x) * w).sin().exp().cos().amax(0).sum().backward()

    w, x = torch.randn(256, requires_grad=True), torch.randn(4096, 256)
    report = assert_exact(step, w, x, memory=2 * MIB, compile=True)
    assert report.recompute_ratio > 1


def test_a_value_that_the_step_computes_twice_equals_itself(counts):
    def step(x):
        second = wb.split(x).clamp(max=50).exp().topk(2).values[:, -1:]
        again = x.clamp(max=50).exp()
        return (again * 2).sum(1), (again >= second).sum()

    assert_exact(step, torch.randn(512, 64).float(), micro_batch=128, compile=True)


@needs("torch", "2.13", "Inductor rounds only what it stores on a CPU")
def test_half_precision_is_rounded_after_each_operator(counts):
    x = torch.rand(12, 64).bfloat16()
    assert_exact(lambda x: (wb.split(x) + 100 - 100) * 3, x, micro_batch=4, compile=True)
    assert counts["calls"]


def test_compiled_memory_is_inside_the_budget(counts):
    def step(w, x):
        y = wb.split(x) * w
        (y.softmax(1) * y.tanh() + y.cos()).sum().backward()

    w, x = torch.randn(512, requires_grad=True), torch.randn(4096, 512)
    report = assert_exact(step, w, x, memory=4 * MIB, micro_batch=64, compile=True)
    assert counts["calls"]
    assert report.peak_bytes <= 4 * MIB


def test_a_region_that_cannot_be_compiled_runs_as_it_is(counts, monkeypatch):
    monkeypatch.setattr(_inductor, "_lower", lambda *_: 1 / 0)
    monkeypatch.setattr(_inductor, "_warned", set())
    with pytest.warns(UserWarning, match="could not be compiled.*ZeroDivisionError"):
        assert_exact(
            lambda x: wb.split(x).sin().tanh(), torch.randn(12, 3), micro_batch=5, compile=True
        )


WITHOUT_COMPILER = """
import torch, warnings, wholebatch as wb
warnings.simplefilter("always")
x = torch.ones(4096, 1024)
for _ in range(2):
    with wb.budget("8MiB", compile=True):
        total = (wb.split(x) * 2 + 1).sum()
    print(total.item() / x.numel())
"""


@pytest.mark.cpu
def test_with_no_compiler_it_warns_once_and_runs_as_before(tmp_path):
    settings = {"CXX": str(tmp_path / "missing"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    result = subprocess.run(
        [sys.executable, "-c", WITHOUT_COMPILER],
        env=os.environ | settings,
        capture_output=True,
        text=True,
        check=True,
    )
    assert result.stdout.split() == ["3.0", "3.0"]
    assert result.stderr.count("compile=True has no effect") == 1
