"""`wholebatch.distributed` keeps replicas equal while each process runs its own tasks."""

import copy
import doctest
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wholebatch as wb
from processes import LOOPBACK, assert_replicas_equal, from_all, own_rows
from support import assert_same, snapshot
from wholebatch.distributed import average_buffers, average_gradients, broadcast
from wholebatch.meta import MAML


def train_on_tasks(maml, tasks):
    """Task `i` uses head `i // 4`. No task uses the last head."""
    for index, x, y in tasks:
        x, y = wb.split((x, y))
        learner = maml.clone()
        body, head = learner.module["body"], learner.module["heads"][index // 4]
        learner.adapt(F.mse_loss(head(body(x[:5])), y[:5]))
        body, head = learner.module["body"], learner.module["heads"][index // 4]
        (F.mse_loss(head(body(x)), y) / len(tasks)).backward()


def check_meta_batch(group):
    heads = nn.ModuleList(nn.Linear(6, 1) for _ in range(4))
    body = nn.Sequential(nn.Linear(3, 6), nn.Tanh())
    maml = MAML(nn.ModuleDict({"body": body, "heads": heads}), 0.1, allow_unused=True)
    tasks = [(index, torch.randn(8, 3), torch.randn(8, 1)) for index in range(9)]
    expected = copy.deepcopy(maml)
    train_on_tasks(expected, tasks)

    own = [tasks[index] for index in own_rows(torch.arange(9), group)]
    with wb.budget(micro_batch=3, enabled=bool(own)):
        train_on_tasks(maml, own)
    average_gradients(maml.parameters(), weight=len(own), group=group)
    assert heads[3].weight.grad is None
    assert_same(snapshot(model=maml), snapshot(model=expected))
    assert_replicas_equal(snapshot(model=maml), group)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_unequal_shares_of_a_meta_batch_give_its_gradient(processes, size):
    processes.run(check_meta_batch, size)


def check_kinds_of_gradient(group):
    rank = group.rank()
    parameters = [
        torch.zeros(2_200_000),  # More than a bucket.
        torch.zeros(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        torch.zeros(3, dtype=torch.complex128),
        torch.zeros(7, dtype=torch.float32),
        torch.zeros(()),
        torch.zeros(0, 2),
    ]
    values = [torch.randn_like(p) for p in parameters]
    for parameter, value in zip(parameters, values, strict=True):
        parameter.grad = (value * (rank + 1)).contiguous() if rank else value.clone()
    half, expanded = torch.zeros(3, dtype=torch.float16), torch.zeros(4)
    half.grad, expanded.grad = torch.full_like(half, 60_000), torch.tensor(1.0 * rank).expand(4)
    first = parameters[3].grad
    average_gradients([*parameters, half, expanded])  # All processes.
    assert parameters[3].grad is first
    assert half.grad.eq(60_000).all()
    torch.testing.assert_close(expanded.grad, torch.ones(4))
    for parameter, value in zip(parameters, values, strict=True):
        torch.testing.assert_close(parameter.grad, 2 * value)

    alone = torch.zeros(2)
    alone.grad = torch.full((2,), 3.0 if rank else torch.nan)
    average_gradients(alone, weight=torch.tensor(rank), group=group)
    torch.testing.assert_close(alone.grad, torch.full((2,), 3.0))


def test_gradients_of_any_size_dtype_and_layout_are_averaged(processes):
    processes.run(check_kinds_of_gradient, 3)


def check_sparse_gradients(group):
    sparse, mixed = nn.Embedding(5, 2, sparse=True), nn.Embedding(5, 2, sparse=group.rank() == 0)
    if group.rank() < 2:
        tokens = torch.tensor([group.rank(), 4, 4])
        (sparse(tokens) + mixed(tokens)).sum().backward()
    average_gradients([sparse.weight, mixed.weight], group=group)
    expected = torch.tensor([1, 1, 0, 0, 4.0])[:, None].expand(5, 2) / 3
    assert sparse.weight.grad.is_sparse
    torch.testing.assert_close(sparse.weight.grad.to_dense(), expected)
    torch.testing.assert_close(mixed.weight.grad, expected)


def test_sparse_gradients_stay_sparse(processes):
    processes.run(check_sparse_gradients, 3)


def check_in_a_block(group):
    def step(model, x):
        model(wb.split(x)).square().mean().backward()
        average_gradients(model.parameters(), group=group)
        torch.optim.SGD(model.parameters(), 0.1).step()

    model, x = nn.Linear(3, 2), torch.randn(8, 3) + group.rank()
    expected = copy.deepcopy(model)
    for _ in range(2):
        step(expected, x)
        with wb.budget(micro_batch=3):
            step(model, x)
    before = snapshot(model=model)
    assert_same(before, snapshot(model=expected))
    assert_replicas_equal(before, group)
    with pytest.raises(KeyError), wb.budget(micro_batch=3):
        step(model, x)
        raise KeyError
    assert_same(snapshot(model=model), before, tolerance=0)

    with pytest.raises(RuntimeError, match="after the block"), wb.budget():
        average_buffers(model, group)
    with pytest.raises(RuntimeError, match="equal by itself"), wb.budget(batch_across=group):
        step(model, x)


def test_gradients_can_be_averaged_before_a_step_in_a_block(processes):
    processes.run(check_in_a_block, 2)


def with_constants(model):
    model.register_buffer("table", torch.tensor([0.1, 0.7, -torch.inf]))
    model.register_buffer("positions", torch.arange(4).expand(2, 4))
    return model


def check_buffers(group):
    model = with_constants(nn.BatchNorm1d(3))
    for _ in range(group.rank() + 1):
        model(torch.randn(8, 3) + group.rank())
    means, table = from_all(model.running_mean, group), model.table.clone()
    average_buffers(model, group)
    torch.testing.assert_close(model.running_mean, sum(means) / 3)
    assert model.num_batches_tracked == 3
    assert torch.equal(model.table, table)
    assert_replicas_equal(snapshot(model=model), group)
    average_buffers(nn.Identity())


def test_running_statistics_are_averaged_and_constants_keep_their_bits(processes):
    processes.run(check_buffers, 3)


def check_broadcast(group):
    torch.manual_seed(group.rank())
    model = with_constants(nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3).half()))
    model.register_buffer("mask", torch.rand(5) > 0.5)
    model.to(memory_format=torch.channels_last if group.rank() else torch.contiguous_format)
    last_two = torch.distributed.new_group([1, 2])
    first = from_all(snapshot(model=model), group)
    if group.rank() > 0:
        broadcast(model, last_two)
        assert_same(snapshot(model=model), first[1], tolerance=0)
    broadcast(model)
    assert_same(snapshot(model=model), first[0], tolerance=0)


def test_broadcast_copies_the_first_process_of_the_group(processes):
    processes.run(check_broadcast, 3)


MISTAKES = {
    "negative weight": (lambda m: average_gradients(m.parameters(), -1), "not negative"),
    "text as weight": (lambda m: average_gradients(m.parameters(), "2"), "must be a number"),
    "a module": (average_gradients, r"model\.parameters\(\)"),
    "no parameters": (lambda m: average_gradients([]), "used up"),
    "fewer": (lambda m: average_gradients([m.weight]), r"rank 1 has nothing more"),
    "another shape": (
        lambda m: average_gradients([m.weight, m.weight]),
        r"rank 1 has a tensor of shape \[2, 3\].* as item 1, where rank 0 has .*\[2\]",
    ),
    "another call": (broadcast, "rank 1 calls broadcast, while rank 0 calls average_gradients"),
}


def make_mistake(group, name):
    model = nn.Linear(3, 2)
    model(torch.ones(3) * group.rank()).sum().backward()
    before = snapshot(model=model)
    with pytest.raises((RuntimeError, TypeError, ValueError)) as caught:
        MISTAKES[name][0](model) if group.rank() == 1 else average_gradients(model.parameters())
    with pytest.raises(ValueError, match="0 on every rank"):
        average_gradients(model.parameters(), 0)
    assert_same(snapshot(model=model), before, tolerance=0)
    return str(caught.value)


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_on_one_process_reaches_all_and_changes_nothing(processes, name):
    for rank, message in enumerate(processes.run(make_mistake, 3, name)):
        assert re.search(MISTAKES[name][1], message), message
        assert rank == 1 or "rank 1" in message


def test_a_call_without_processes_says_what_to_do():
    with pytest.raises(RuntimeError, match="init_process_group"):
        broadcast(nn.Linear(1, 1))


def test_the_docstring_example_runs(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    failed, attempted = doctest.testmod(wb.distributed)
    assert attempted > 0 and failed == 0
