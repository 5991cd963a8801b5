"""Reports name the user's line, or the model's."""

import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import wholebatch as wb


def here():
    return f"{__file__}:{sys._getframe(1).f_lineno}"


def lines_of_whole_ops(step):
    """`cumsum` along the batch runs whole, forward and backward, so the report has its lines."""
    weight = torch.ones(3, requires_grad=True)
    with wb.budget(micro_batch=2) as run:
        step(wb.split(torch.randn(6, 3)) * weight)
    return {op.where: op.count for op in run.report.whole_ops if op.name == "aten::cumsum"}


def test_an_operator_of_the_backward_pass_has_its_forward_line():
    lines = []

    def step(x):
        x, first = x.cumsum(0), here()
        _, second = x[:, :2].cumsum_(0), here()
        x.square().sum().backward()
        lines.extend([first, second])

    assert lines_of_whole_ops(step).keys() == set(lines)


def test_code_that_runs_inside_a_backward_pass_has_its_own_lines():
    lines = set()

    def part(x):
        x, line = x.cumsum(0), here()
        lines.add(line)
        return x.sin()

    found = lines_of_whole_ops(lambda x: checkpoint(part, x, use_reentrant=False).sum().backward())
    assert found == {lines.pop(): 2}  # Repeated, and backward. Nothing needs the first forward.


@pytest.mark.parametrize(
    ("file", "is_named"),
    [
        ("lightning/pytorch/trainer/call.py", False),
        ("transformers/loss/loss_utils.py", False),
        ("transformers/models/llama/modeling_llama.py", True),
        ("timm/models/resnet.py", True),
    ],
)
def test_a_frameworks_line_is_passed_over_and_a_models_is_not(file, is_named):
    path, kept = f"/env/site-packages/{file}", []
    scan = eval(compile("lambda x: x.cumsum(0).sum()", path, "eval"))
    found, line = lines_of_whole_ops(lambda x: kept.append(scan(x))), here()
    assert list(found) == [f"{path}:1" if is_named else line]
