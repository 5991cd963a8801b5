"""With `atomic=False`, writes are made as soon as they can be, with the plain run's result."""

import copy

import pytest
import torch
from torch import nn

import wholebatch as wb
from support import assert_exact, assert_same, random_plans, run_step

pytestmark = [pytest.mark.values, pytest.mark.usefixtures("float64")]

LAYERS, WIDTH = 24, 96
WEIGHTS = LAYERS * WIDTH * WIDTH * 8

OPTIMIZERS = {
    "sgd": lambda p: torch.optim.SGD(p, 0.1),
    "sgd_with_momentum": lambda p: torch.optim.SGD(p, 0.1, 0.9, weight_decay=0.1, foreach=True),
    "adamw": lambda p: torch.optim.AdamW(p, 0.01, foreach=False),
    "adamw_foreach": lambda p: torch.optim.AdamW(p, 0.01, foreach=True),
    "adamw_fused": lambda p: torch.optim.AdamW(p, 0.01, fused=True),
}


class Residual(nn.Linear):
    def forward(self, x):
        return x + super().forward(x).tanh() / 2


def network():
    return nn.Sequential(*[Residual(WIDTH, WIDTH) for _ in range(LAYERS)])


def warmed(make):
    """A model whose optimizer has its state already."""
    model = network()
    optimizer = make(model.parameters())
    train(model, optimizer, torch.randn(4, WIDTH))
    return model, optimizer


def train(model, optimizer, x, clips=False):
    loss = model(wb.split(x)).square().mean()
    loss.backward()
    if clips:
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def stepper(**options):
    def step(pair, x):
        return train(*pair, x, **options), list(pair[1].state.values())

    return step


def compare(step, *args, **options):
    """As `assert_exact`, which cannot compare optimizers."""
    results = []
    for block in (wb.budget(enabled=False), wb.budget(atomic=False, **options)):
        own = copy.deepcopy(args)
        with block as run:
            result = wb.keep(step(*own))
        results.append(run_step(lambda *kept: kept, result, own[0][0], enabled=False)[0])
    assert_same(*results)
    return run.report


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_in_the_block_needs_less_than_the_gradients(name):
    pair, x = warmed(OPTIMIZERS[name]), torch.randn(32, WIDTH)
    report = compare(stepper(), pair, x, memory=WEIGHTS + (1 << 20))
    assert report.peak_bytes - report.graph_bytes < WEIGHTS
    for micro_batch in (5, 32):
        report = compare(
            stepper(), pair, x, memory=report.graph_bytes + WEIGHTS // 2, micro_batch=micro_batch
        )
        assert report.peak_bytes - report.graph_bytes <= WEIGHTS // 2


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_no_weight_is_overwritten_while_any_plan_still_reads_it(name):
    model = network()[:5]
    pair, x = (model, OPTIMIZERS[name](model.parameters())), torch.randn(12, WIDTH)
    for seed in range(12):
        with random_plans(seed):
            compare(stepper(), pair, x)
        train(*pair, x)


@pytest.mark.cpu
@pytest.mark.parametrize("name", ["sgd", "adamw_foreach"])
def test_clipping_by_the_global_norm_is_exact(name, tmp_path):
    pair, x = warmed(OPTIMIZERS[name]), torch.randn(32, WIDTH)
    graph = compare(stepper(clips=True), pair, x, micro_batch=5).graph_bytes
    report = compare(stepper(clips=True), pair, x, memory=graph + WEIGHTS // 2, spill=tmp_path)
    assert report.spilled_bytes > 0


def test_optimizers_in_gradient_hooks():
    def step(model, x):
        def update(parameter):
            optimizers[parameter].step()
            optimizers[parameter].zero_grad()

        optimizers = {p: torch.optim.SGD([p], 0.1) for p in model.parameters()}
        for parameter in optimizers:
            parameter.register_post_accumulate_grad_hook(update)
        model(wb.split(x)).square().mean().backward()

    args = network(), torch.randn(32, WIDTH)
    assert_exact(step, *args, memory=2 * WEIGHTS // 3, micro_batch=8, atomic=False)


def test_gradients_are_added_in_place():
    def step(model, x):
        model(wb.split(x)).square().mean().backward()

    model, x = network(), torch.randn(32, WIDTH)
    step(model, x)
    expected = [2 * parameter.grad for parameter in model.parameters()]
    with pytest.raises(wb.BudgetError), wb.budget(2 * WEIGHTS // 3):
        step(model, x)
    with wb.budget(2 * WEIGHTS // 3, atomic=False):
        step(model, x)
    torch.testing.assert_close([parameter.grad for parameter in model.parameters()], expected)


def test_writes_that_read_each_others_old_values():
    def step(a, b, flat, x):
        total = (wb.split(x) @ a).sum(0) * b
        old = a.clone()
        a.copy_(b * 2)
        b.copy_(old + 1)
        flat[:2000].copy_(flat[1000:3000] * total[0, 0])
        flat[2000:].add_(flat[:2000].sum())
        return total

    args = torch.randn(64, 64), torch.randn(64, 64), torch.randn(4000), torch.randn(10, 64)
    assert_exact(step, *args, micro_batch=3, atomic=False)


@pytest.mark.cpu
def test_memory_that_numpy_has_is_written_in_order():
    def step(w):
        buffer = torch.ones(8, WIDTH)
        array = buffer.numpy()
        shared = torch.from_numpy(array)
        shared.zero_()
        array[:, :3] = 1
        return (wb.split(shared) @ w).sum()

    assert_exact(step, torch.randn(WIDTH, 4), micro_batch=3, atomic=False)


@pytest.mark.cpu
def test_a_write_that_is_not_elementwise_fails_where_it_stands():
    table = torch.zeros(4096)
    with wb.budget(atomic=False):
        wb.split(torch.ones(2))
        with pytest.raises(IndexError):
            table.index_fill_(0, torch.tensor([5000]), 1.0)


def test_a_failure_in_the_body_changes_nothing():
    model, optimizer = warmed(OPTIMIZERS["adamw"])
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(KeyError) as failure, wb.budget(atomic=False):
        train(model, optimizer, torch.randn(8, WIDTH))
        raise KeyError("in the body")
    assert not hasattr(failure.value, "__notes__")
    assert_same(dict(model.state_dict()), dict(before), tolerance=0)


@pytest.mark.cpu
def test_a_failure_after_the_first_write_says_that_the_step_was_partly_applied():
    early, late, x = torch.zeros(4096), torch.zeros(4096), torch.randn(8, 4096)
    with pytest.raises(IndexError, match=r"(?s)out of bounds.*partly applied"):  # noqa: SIM117
        with wb.budget(micro_batch=2, atomic=False):
            early += wb.split(x).sum(0)
            late += (x * early)[:, torch.tensor([5000])].sum()
    assert early.any()
    assert not late.any()
