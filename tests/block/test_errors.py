"""Bad input gets an error that names the cause and the way out, and changes nothing."""

import concurrent.futures
import contextlib
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import wholebatch as wb
from support import assert_same, snapshot


@pytest.fixture
def model(device):
    """With gradients already, and buffers."""
    model = nn.Sequential(nn.Linear(4, 64), nn.BatchNorm1d(64), nn.Linear(64, 1)).to(device)
    model(torch.randn(8, 4, device=device)).square().mean().backward()
    return model


@pytest.fixture
def x(device):
    return torch.randn(10, 4, device=device)


def step(model, x):
    model(wb.split(x)).square().mean().backward()


@contextlib.contextmanager
def refused(model, kind, match):
    """The body raises, the model is as it was, and the next block works."""
    before = snapshot(model=model)
    with pytest.raises(kind, match=match) as caught:
        yield caught
    assert_same(snapshot(model=model), before, tolerance=0)
    with wb.budget(micro_batch=2):
        step(model, torch.randn(5, 4, device=model[0].weight.device))


@pytest.mark.parametrize(
    ("memory", "expected"),
    [
        (3 << 20, 3 << 20),
        (3e6, 3_000_000),
        (np.int64(3 << 20), 3 << 20),
        ("3MiB", 3 << 20),
        (" 3 mb ", 3_000_000),
        ("1.5M", 3 << 19),
        ("3e6", 3_000_000),
        ("0.25GiB", 1 << 28),
    ],
)
def test_a_budget_is_bytes_or_text(memory, expected, model, x):
    with wb.budget(memory) as run:
        step(model, x)
    assert run.report.budget_bytes == expected


@pytest.mark.parametrize(
    "memory",
    ["", "lots", "2 GiBs", "1,5GB", "2GiB 3", "-1MB", "0", "0%", "120%", "nan", "2\0", "\udc80"],
    ids=ascii,
)
def test_an_unreadable_budget_says_how_to_write_one(memory):
    with pytest.raises(ValueError, match=r"memory budget.*80%"):
        wb.budget(memory)


@pytest.mark.parametrize("memory", [0, -5, 0.5, float("inf"), float("nan"), True, [1], b"1GiB"])
def test_a_budget_that_is_no_count_of_bytes_says_how_to_write_one(memory):
    with pytest.raises((ValueError, TypeError), match=r"memory budget.*80%"):
        wb.budget(memory)


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"micro_batch": 0}, "micro_batch must be at least 1"),
        ({"micro_batch": 2.5}, "micro_batch must be an integer"),
        ({"random": "numpy"}, '"counter" or "torch"'),
        ({"spill": True}, "spill must be a folder"),
        ({"spill": __file__}, "not a folder that can be written"),
    ],
)
def test_a_bad_option_is_named(options, match):
    with pytest.raises((ValueError, TypeError), match=match):
        wb.budget(**options)


@pytest.mark.parametrize("memory", [1, 5_000])
def test_an_impossible_budget_says_what_is_needed(memory, model, x):
    with refused(model, wb.BudgetError, "at least .* Raise the budget") as caught:
        wb.wrap(step, memory)(model, x)
    error = pickle.loads(pickle.dumps(caught.value))
    assert error.needed_bytes > error.budget_bytes == memory


def test_a_tensor_too_large_to_make_names_its_line(model, x):
    with refused(model, wb.BudgetError, r"randn.* at .*test_errors.py:\d+"), wb.budget("1MiB"):
        step(model, x)
        torch.randn(1 << 20, device=x.device).tolist()


def test_a_budget_above_the_free_memory_warns(model, x):
    with pytest.warns(UserWarning, match="more than the .* free"), wb.budget("1000TiB"):
        step(model, x)


def test_a_block_that_splits_nothing_warns_at_the_users_line(model, x):
    with pytest.warns(UserWarning, match="split nothing") as caught, wb.budget():
        model(x)
    assert caught[0].filename == __file__


def test_different_batch_lengths_name_the_key(model, x):
    match = r"batch\['inner'\]\[1\] has 9 rows .* batch\['x'\] has 10.*own dim"
    with refused(model, ValueError, match), wb.budget():
        step(model, x)
        wb.split({"x": x, "inner": [x, x[:9]]})


@pytest.mark.parametrize(
    ("dim", "match"),
    [
        (2, r"dim=2 is out of range for batch\['x'\], whose shape is \(10, 4\)"),
        (-3, "dim=-3 is out of range"),
        ("0", "must be an integer or None"),
        ({"x": (0, 1)}, "must be an integer or None"),
        ({"y": 0}, r"has the members \['x'\], but its dim has \['y'\]"),
    ],
)
def test_a_wrong_dim_is_named(dim, match, model, x):
    with refused(model, (ValueError, TypeError), match), wb.budget():
        step(model, x)
        wb.split({"x": x}, dim)


def test_an_unsupported_device_is_named(model, x):
    with refused(model, ValueError, "device meta is not supported.*CPU or CUDA"), wb.budget():
        step(model, x)
        wb.split(torch.ones(3, device="meta"))


@pytest.mark.parametrize("inner", [wb.wrap(step), lambda *args: wb.plan(step, *args)])
def test_blocks_cannot_be_nested(inner, model, x):
    with refused(model, RuntimeError, "cannot be nested.*Remove the inner"), wb.budget():
        step(model, x)
        inner(model, x)


def test_a_refused_inner_block_leaves_the_outer_one_working(x):
    with wb.budget(micro_batch=2) as outer:
        doubled = wb.split(x) * 2
        for inner in (outer, wb.budget()):
            with pytest.raises(RuntimeError, match="nested"), inner:
                pass
        total = doubled.sum()
    torch.testing.assert_close(total, 2 * x.sum())


OVERWRITTEN = r"overwritten before it was used.*clone\(\)"


def test_a_refilled_numpy_buffer_is_noticed(model):
    buffer = np.zeros((10, 4), np.float32)
    with refused(model, RuntimeError, OVERWRITTEN), wb.budget():
        for fill in (1, 2):
            buffer[3, 2] = fill
            step(model, wb.split(torch.from_numpy(buffer)).to(model[0].weight.device))


def test_a_refilled_numpy_buffer_may_be_cloned():
    buffer, total = np.zeros((50_000, 4), np.float32), 0
    with wb.budget(micro_batch=10_000):
        for fill in (1, 2):
            buffer[:] = fill
            total += wb.split(torch.from_numpy(buffer).clone()).sum()
    assert total == 3 * buffer.size


@pytest.mark.cpu
def test_a_write_through_numpy_to_a_used_tensor_is_noticed(model):
    x = torch.randn(10, 4)
    with refused(model, RuntimeError, OVERWRITTEN), wb.budget():
        step(model, wb.split(x).to(model[0].weight.device))
        x.numpy()[0] = 0


def test_a_change_that_is_taken_back_is_noticed():
    flags, x = np.ones(4, np.float32), torch.ones(10, 4)
    with pytest.raises(RuntimeError, match=OVERWRITTEN), wb.budget():
        mask = torch.from_numpy(flags)
        total = (wb.split(x) * mask).sum()
        flags[0] = 0
        total += (x * mask).sum()
        flags[0] = 1


def in_another_thread(function):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_a_write_by_another_thread_is_noticed(model, x):
    with refused(model, RuntimeError, OVERWRITTEN), wb.budget():
        step(model, x)
        in_another_thread(x.zero_)


def test_a_pending_tensor_cannot_be_used_by_another_thread(model, x):
    with refused(model, RuntimeError, "outside the block's thread.*keep"), wb.budget():
        in_another_thread(model(wb.split(x)).sum)


def test_backward_after_the_block_is_refused(model, x):
    with wb.budget(micro_batch=2):
        loss = model(wb.split(x)).square().mean()
    with refused(model, RuntimeError, r"after the budget block.*backward\(\) inside the block"):
        loss.backward()


def test_backward_in_a_later_block_is_refused(model, x):
    with wb.budget(micro_batch=2):
        out = wb.keep(model(wb.split(x)))
    with refused(model, RuntimeError, "after the budget block"), wb.budget():
        wb.split(out).mean().backward()


def in_a_block(tensor):
    with wb.budget():
        return wb.split(tensor) + 1


USES = {
    "sum": torch.sum,
    "view": lambda tensor: tensor[1:].t() * 2,
    "product": lambda tensor: tensor @ tensor[0],
    "print": str,
    "item": lambda tensor: tensor[0, 0].item(),
    "tolist": torch.Tensor.tolist,
    "numpy": lambda tensor: tensor.cpu().numpy(),
    "clone": torch.clone,
    "pickle": pickle.dumps,
    "write": torch.Tensor.zero_,
    "block": in_a_block,
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_dropped_value_names_keep(use, device):
    x = torch.ones(4000, 1, device=device)
    with wb.budget("1MiB"):
        wide = wb.split(x).expand(-1, 100) * 2
    assert wide.shape == (4000, 100)
    with pytest.raises((RuntimeError, ValueError), match=r"dropped.*wholebatch\.keep"):
        use(wide)


def test_a_value_of_a_failed_block_says_so(x):
    with pytest.raises(KeyError), wb.budget():
        total = wb.split(x).sum()
        raise KeyError
    with pytest.raises((RuntimeError, ValueError), match="block that made it raised"):
        total.item()


def test_strict_names_the_operator_and_the_line(model, x):
    match = r"aten::sort at .*test_errors.py:\d+.*strict=False"
    with refused(model, RuntimeError, match), wb.budget(strict=True):
        model(wb.split(x)).sort(0).values.square().sum().backward()


@pytest.mark.cpu
def test_an_error_of_a_kernel_comes_when_it_runs():
    model = nn.Sequential(nn.Linear(4, 3))
    x, labels = torch.randn(10, 4), torch.tensor([0] * 9 + [7])
    with refused(model, IndexError, "out of bounds"), wb.budget(micro_batch=2):
        nn.functional.cross_entropy(model(wb.split(x)), labels).backward()


def test_asking_whether_a_dropped_tensor_is_shared_raises_and_does_not_abort():
    with wb.budget("1MiB"):
        dropped = wb.split(torch.ones(100_000, 4)).sin()
    with pytest.raises(RuntimeError, match="keep"):
        dropped.is_shared()
    assert torch.ones(2).share_memory_().is_shared()
