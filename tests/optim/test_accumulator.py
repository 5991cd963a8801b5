"""`Accumulator` over a stream takes the steps of its optimizer on the joined batches."""

import copy
import doctest
import io
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wholebatch as wb
from support import assert_same, snapshot
from wholebatch.optim import Accumulator

pytestmark = pytest.mark.usefixtures("float64")


def setting(steps=3):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
    model.unused = nn.Parameter(torch.ones(2))
    optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9, weight_decay=0.1)
    return model, Accumulator(optimizer, steps)


def stream():
    """Unequal mini-batches with ignored labels. All those of the second are ignored."""
    generator = torch.Generator().manual_seed(1)
    x, y = torch.randn(30, 4, generator=generator), torch.randint(-1, 3, (30,), generator=generator)
    y[5:7] = -1
    sizes = [5, 2, 7, 3, 4, 1, 5, 3]
    return list(zip(x.split(sizes), y.split(sizes), strict=True))


def feed(model, accumulator, batches):
    for x, y in batches:
        F.cross_entropy(model(x), y, ignore_index=-1).backward()
        accumulator.step(weight=(y >= 0).sum())


@pytest.mark.parametrize("steps", [1, 3, 8, 20])
def test_windows_equal_joined_batches_and_flush_ends_a_short_one(steps):
    model, accumulator = setting(steps)
    feed(model, accumulator, stream())
    assert accumulator.pending == 8 % steps
    assert accumulator.flush() == (8 % steps > 0)
    assert not accumulator.flush()

    expected, plain = setting()
    for start in range(0, 8, steps):
        x, y = map(torch.cat, zip(*stream()[start : start + steps], strict=True))
        if (y >= 0).any():
            F.cross_entropy(expected(x), y, ignore_index=-1).backward()
            plain.optimizer.step()
            plain.optimizer.zero_grad()
    assert_same(snapshot(model=model), snapshot(model=expected))


def test_nothing_moves_in_mid_window_and_zero_grad_spares_the_window():
    (model, accumulator), (twin, undisturbed) = setting(), setting()
    before = snapshot(model=model)
    for batch in stream()[:3]:
        assert_same(snapshot(model=model), before, 0)
        feed(model, accumulator, [batch])
        accumulator.zero_grad(set_to_none=False)
    feed(twin, undisturbed, stream()[:3])
    assert_same(snapshot(model=model), snapshot(model=twin), 0)


@pytest.mark.parametrize("stop", [0, 3, 4, 5])
def test_a_state_dict_resumes_in_mid_window(stop):
    model, accumulator = setting()
    feed(model, accumulator, stream()[:stop])
    torch.save((model.state_dict(), accumulator.state_dict()), file := io.BytesIO())
    twins = [copy.deepcopy((model, accumulator)), setting(steps=7)]
    for part, state in zip(twins[1], torch.load(io.BytesIO(file.getvalue())), strict=True):
        part.load_state_dict(state)
    for pair in [(model, accumulator), *twins]:
        feed(*pair, stream()[stop:])
        pair[1].flush()
        assert_same(snapshot(model=pair[0]), snapshot(model=model), 0)


def test_a_scheduler_a_scaler_and_a_clipping_hook_work():
    weight = torch.zeros((), dtype=torch.float32, requires_grad=True)
    accumulator = Accumulator(torch.optim.SGD([weight], 1), 2)
    accumulator.load_state_dict(accumulator.state_dict())  # This replaces the groups.
    accumulator.optimizer.register_step_pre_hook(lambda *_: nn.utils.clip_grad_value_([weight], 4))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(accumulator, 0.5)
    scaler = torch.amp.GradScaler("cpu")
    for slope, rows in [(6, 1), (torch.inf, 5), (2, 3), (8, 1), (8, 1)]:
        accumulator.zero_grad()
        scaler.scale(weight * slope).backward()
        scaler.step(accumulator, weight=rows)
        scaler.update()
        if accumulator.pending == 0:
            scheduler.step()
    assert weight.item() == -3 - 4 * 0.5


def test_half_precision_is_summed_in_float32():
    weight = torch.zeros((), dtype=torch.bfloat16, requires_grad=True)
    accumulator = Accumulator(torch.optim.SGD([weight], 1), 600)
    for _ in range(600):
        accumulator.step(weight.backward)
    assert weight.item() == -1


def test_sparse_gradients_stay_sparse():
    table = nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)
    accumulator = Accumulator(torch.optim.SparseAdam(table.parameters(), 1), 2)
    for row in (0, 2):
        table(torch.tensor([row])).sum().backward()
        accumulator.step()
    assert table.weight.flatten().tolist() == pytest.approx([-1, 0, -1], abs=1e-5)


def test_a_block_that_fails_leaves_the_window_as_it_was():
    (model, accumulator), (twin, plain) = setting(), setting()
    for batch in stream():
        with pytest.raises(KeyError), wb.budget(micro_batch=2):
            feed(model, accumulator, [wb.split(batch)])
            raise KeyError
        with wb.budget(micro_batch=2):
            feed(model, accumulator, [wb.split(batch)])
    with pytest.raises(KeyError), wb.budget():
        accumulator.flush()
        raise KeyError
    feed(twin, plain, stream())
    assert accumulator.flush() and plain.flush()
    assert_same(snapshot(model=model), snapshot(model=twin))


def test_bad_arguments_are_refused_and_lose_nothing():
    model, accumulator = setting()
    feed(model, accumulator, stream()[:1])
    model(stream()[0][0]).sum().backward()
    before, state = snapshot(model=model, state=accumulator.state_dict()), accumulator.state_dict()
    for error, match, call in [
        (TypeError, "expected an optimizer", lambda: Accumulator(model, 2)),
        (TypeError, "LBFGS", lambda: Accumulator(torch.optim.LBFGS(model.parameters()), 2)),
        (TypeError, "an integer", lambda: Accumulator(accumulator.optimizer, 2.5)),
        (ValueError, "1 or more", lambda: Accumulator(accumulator.optimizer, 0)),
        (TypeError, "Name the weight", lambda: accumulator.step(32)),
        (TypeError, "a number", lambda: accumulator.step(weight="32")),
        (ValueError, "not negative", lambda: accumulator.step(weight=-1)),
        (ValueError, "finite", lambda: accumulator.step(weight=torch.nan)),
        (ValueError, "plain optimizer", lambda: accumulator.load_state_dict(state["optimizer"])),
        (ValueError, "version 2", lambda: accumulator.load_state_dict(state | {"version": 2})),
        (
            ValueError,
            "shape",
            lambda: accumulator.load_state_dict(state | {"sums": {0: model[0].bias}}),
        ),
    ]:
        with pytest.raises(error, match=match):
            call()
    assert_same(snapshot(model=model, state=accumulator.state_dict()), before, 0)


def test_the_docstring_example_runs():
    assert doctest.testmod(sys.modules[Accumulator.__module__]) == (0, 5)
