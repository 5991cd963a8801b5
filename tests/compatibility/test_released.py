"""Code that was written for the last release still runs, and files that it wrote still load.

`release.py` wrote the files in `released/`. `make test-cpp` builds and runs the `train.cpp` there.
"""

import importlib
import inspect
import json
import shutil
from inspect import Parameter
from pathlib import Path

import pytest
import torch

import release
from release import RELEASED
from support import assert_same, snapshot
from wholebatch import demo

INTERFACE = json.loads((RELEASED / "interface.json").read_text())
FRAMEWORKS = {"jax", "keras", "lightning", "transformers"}
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD, Parameter.VAR_POSITIONAL)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def takes_every_call_of(new, old):
    """Whether each call that fits the parameters `old` means the same under `new`."""
    new, old = (inspect.signature(eval(f"lambda {x[1:-1]}: 0")).parameters for x in (new, old))
    positional = [[p for p in each.values() if p.kind in POSITIONAL] for each in (new, old)]
    if [p.name for p in positional[0][: len(positional[1])]] != [p.name for p in positional[1]]:
        return False
    for name, was in old.items():
        now = new.get(name)
        if now is None or now.kind not in (was.kind, Parameter.POSITIONAL_OR_KEYWORD):
            return False
        if was.default is not Parameter.empty and now.default != was.default:
            return False
    added = [p for name, p in new.items() if name not in old]
    return all(p.default is not Parameter.empty or p.kind in VARIADIC for p in added)


@pytest.mark.parametrize(
    ("new", "is_compatible"),
    [
        ("(a, b=1, d=3, *, c=2, e=4)", True),
        ("(a, d=3, b=1, *, c=2)", False),
        ("(a, *, b=1, c=2)", False),
        ("(a, b=1, *, c=3)", False),
        ("(a, b=1, *, c=2, d)", False),
        ("(a, b=1)", False),
    ],
)
def test_only_new_options_count_as_compatible(new, is_compatible):
    assert takes_every_call_of(new, "(a, b=1, *, c=2)") == is_compatible


@pytest.mark.parametrize("module", INTERFACE)
def test_public_names_remain_and_take_the_same_calls(module):
    if (name := module.rpartition(".")[2]) in FRAMEWORKS and not importlib.util.find_spec(name):
        pytest.skip(f"needs {name}")
    today = release.interface_of(release.module_named(module))
    assert INTERFACE[module].keys() <= today.keys()
    for name, old in INTERFACE[module].items():
        assert old is None or takes_every_call_of(today[name], old), f"{name}{old}"


def test_the_demo_keeps_its_flags():
    released = json.loads((RELEASED / "demo_flags.json").read_text())
    assert set(released) <= set(release.flags_of(demo.main))


@pytest.mark.parametrize("scenario", release.SCENARIOS)
def test_a_released_state_loads_and_training_goes_on_as_it_did(scenario):
    saved, later = torch.load(RELEASED / "states.pt")[scenario.__name__]
    objects, step = scenario()
    for each, state in zip(objects, saved, strict=True):
        each.load_state_dict(state)
    for number in release.STEPS_AFTER:
        step(number)
    # Another PyTorch has other options in its optimizers' groups.
    actual, expected = (
        {path: value for path, value in snapshot(s=states).items() if "optimizer.param" not in path}
        for states in (release.states_of(objects), later)
    )
    assert_same(actual, expected)


def test_awd_lstm_goes_on_from_a_released_checkpoint(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    shutil.copy(RELEASED / "awd_lstm.pt", tmp_path)
    perplexities = release.run_awd_lstm(importlib.import_module("awd_lstm"), tmp_path, epochs=3)
    expected = json.loads((RELEASED / "awd_lstm.json").read_text())
    assert len(expected) == 3 and perplexities == pytest.approx(expected, abs=2e-3)


def assert_has_the_fields_of(new, old, path="report"):
    if isinstance(old, dict):
        for key, value in old.items():
            assert key in new, f"{path} lacks {key}"
            assert_has_the_fields_of(new[key], value, f"{path}.{key}")
    elif isinstance(old, list):
        assert old and new, path
        for item in new:
            assert_has_the_fields_of(item, old[0], f"{path}[]")
    else:
        # JSON has one type of number.
        assert type(new) is type(old) or {type(new), type(old)} == {int, float}, path


def test_what_reads_a_released_report_reads_todays():
    old, report = json.loads((RELEASED / "report.json").read_text()), release.report()
    new = json.loads(report.to_json())
    assert_has_the_fields_of(new, old)
    for key in ("version", "device", "is_estimate", "budget_bytes", "counter_draws"):
        assert new[key] == old[key], key
    assert old["whole_ops"][0].items() <= new["whole_ops"][0].items()
    for key in ("whole_ops", "sweeps"):
        assert all(hasattr(getattr(report, key)[0], field) for field in old[key][0])
