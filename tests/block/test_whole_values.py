"""The report names each large value that stays whole, with its shape, its line and the reason."""

import inspect
import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wholebatch as wb

ROWS, WIDTH = 2048, 64


def named(use, **options):
    layer, x = nn.Linear(8, WIDTH), torch.randn(ROWS, 8)
    with wb.budget(**options) as run:
        use(layer(wb.split(x)).tanh()).square().sum().backward()
    return run.report


def mixed(h):
    return h.cos()[torch.arange(ROWS).flip(0)] * h


def scanned(h):
    return h.cos().cumsum(0)


def unmarked(h):
    return h.sum() * F.linear(torch.ones(3 * ROWS, 1), h[:1].detach().T).sin()


def drawn(h):
    return h.sum() * torch.randn(3 * ROWS, WIDTH)


@pytest.mark.parametrize(
    ("use", "rows", "operator", "reason"),
    [
        (mixed, ROWS, "aten::cos", "moves rows by an index"),
        (scanned, ROWS, "aten::cos", "runs whole"),
        (scanned, ROWS, "aten::cumsum", "has no rule along the batch"),
        (unmarked, 3 * ROWS, "aten::sin", "no axis that is cut"),
        (drawn, 3 * ROWS, "aten::randn", "has to run at once"),
    ],
)
def test_a_large_value_that_stays_whole_is_named(use, rows, operator, reason):
    report = named(use, micro_batch=64)
    cause = f"{operator} at {__file__}:{inspect.getsourcelines(use)[1] + 1}"
    (value,) = (value for value in report.whole_values if value.cause == cause)
    assert value.shape == [rows, WIDTH]
    assert value.bytes == rows * WIDTH * 4
    assert reason in value.reason
    assert f"because {value.reason}" in str(report)
    assert vars(value) in json.loads(report.to_json())["whole_values"]


@pytest.mark.parametrize("options", [{}, {"micro_batch": 64}])
def test_nothing_is_named_where_the_batch_passes_through_everything(options):
    report = named(torch.sin, **options)
    assert report.whole_values == []
    assert "stayed whole" not in str(report)


def test_what_is_not_on_the_batch_is_named_even_if_it_fits():
    reasons = {value.reason for value in named(unmarked).whole_values}
    assert reasons == {"no axis that was split passes through it"}


def test_gradients_are_not_named():
    layer = nn.Linear(512, 512)
    with wb.budget(micro_batch=2) as run:
        layer(wb.split(torch.randn(8, 512))).sum().backward()
        nn.utils.clip_grad_norm_(layer.parameters(), 1.0)
    assert run.report.whole_values == []
