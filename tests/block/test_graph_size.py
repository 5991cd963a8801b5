"""The recorded step stays small."""

import torch

import wholebatch as wb
from support import assert_exact


def test_a_weight_that_is_read_again_is_one_leaf():
    def graph_bytes(weights):
        with wb.budget() as run:
            x = wb.split(torch.ones(4, 3))
            for weight in weights:
                x = x * weight
        return run.report.graph_bytes

    weight = torch.ones(3)
    rows = torch.ones(200, 3)
    assert graph_bytes([weight] * 200) < 0.8 * graph_bytes(list(rows))


def test_a_weight_that_changes_between_reads_is_read_as_it_was_each_time():
    def step(weight, x):
        x = wb.split(x) @ weight + wb.split(x) @ weight.T
        weight.mul_(2)
        x = x @ weight
        weight.add_(x.mean(0))
        x = x @ weight
        return (x @ weight).sum()

    def first_reads(weight, x):
        total = (wb.split(x) @ weight).sum().item()  # The graph lets go of the weight here.
        return (x @ weight).sum() + total

    for function in (step, first_reads):
        arguments = torch.randn(3, 3).double(), torch.randn(8, 3).double()
        assert_exact(function, *arguments, micro_batch=3)
