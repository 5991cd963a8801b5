"""Runs a program with a wrapped model in each process, with and without blocks."""

import contextlib
import signal

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import wholebatch as wb
from support import assert_same, snapshot

#: By rank.
ROWS = (23, 9, 14)
OPTIONS = ({"micro_batch": 4}, {"memory": "3MiB"}, {"memory": "64MiB", "micro_batch": 5})


def network(*middle, width=15, depth=2):
    torch.manual_seed(1)
    layers = [nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(depth)]
    return nn.Sequential(nn.Linear(6, width, bias=False), *middle, *layers, nn.Linear(width, 2))


def batch_of(rank, index=0, rows=None):
    generator = torch.Generator().manual_seed(10 * rank + index)
    rows = ROWS[rank] if rows is None else rows
    return torch.randn(rows, 6, generator=generator), torch.randn(rows, 2, generator=generator)


def joined_batch(group, index=0):
    return [
        torch.cat(parts)
        for parts in zip(*(batch_of(r, index) for r in range(group.size())), strict=True)
    ]


def loss_of(model, batch):
    x, y = wb.split(batch)
    return (model(x) - y).square().mean().sqrt()


def replicated(model, group, **options):
    return nn.parallel.DistributedDataParallel(model, process_group=group, **options)


def sharded(model, group, mesh=None, **options):
    mesh = mesh or DeviceMesh.from_group(group, "cpu")
    for layer in model.children():
        if isinstance(layer, nn.Sequential):
            fully_shard(layer, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def state_of(**trees):
    """A snapshot with whole tensors. All processes must take it."""
    return {
        path: leaf.full_tensor() if hasattr(leaf, "full_tensor") else leaf
        for path, leaf in snapshot(**trees).items()
    }


def assert_as_without_blocks(group, program, *args, tolerance=None, options=OPTIONS):
    """`program(group, block, *args)` returns what is compared. Returns the blocks' reports."""
    runs = []

    def block(**more):
        runs.append(wb.budget(**options[group.rank()], **more))
        return runs[-1]

    expected = state_of(result=program(group, lambda **_: contextlib.nullcontext(), *args))
    assert_same(state_of(result=program(group, block, *args)), expected, tolerance)
    return [run.report for run in runs]


def train(group, block, model, steps_inside, make_optimizer=torch.optim.AdamW):
    """Two updates with clipping, and then a gradient."""
    optimizer, results = make_optimizer(model.parameters(), lr=0.1), []

    def update():
        results.append(nn.utils.clip_grad_norm_(model.parameters(), 0.2))
        optimizer.step()
        optimizer.zero_grad()

    for index in range(3):
        with block():
            loss = loss_of(model, batch_of(group.rank(), index))
            loss.backward()
            if steps_inside and index < 2:
                update()
        if not steps_inside and index < 2:
            update()
        results.append(loss)
    return model, results


def _interrupt(*_):
    signal.raise_signal(signal.SIGINT)


def _fail(*_):
    raise ValueError("a bad batch")


PLACES = (
    "before the model",
    "forward",
    "backward",
    "the run",
    "the update",
    "refusal",
    "interrupt",
)


def check_failure(group, wrapper, place, joins):
    """The last process fails at `place`. All raise and change nothing, and then go on."""
    model, expected = (wrapper(network(nn.BatchNorm1d(15)), group) for _ in range(2))
    optimizers = [torch.optim.SGD(net.parameters(), 0.1, 0.9) for net in (model, expected)]
    is_culprit = group.rank() == group.size() - 1
    inner = getattr(model, "module", model)

    def step(net, optimizer, place=None, **options):
        x, y = joined_batch(group) if joins and not options else batch_of(group.rank())
        memory = 1024 if place == "refusal" else None
        across = group if joins and options else None
        with (
            contextlib.ExitStack() as hooks,
            wb.budget(memory, batch_across=across, **options or {"enabled": False}),
        ):
            if place == "before the model":
                _fail()
            if place in ("forward", "interrupt"):
                hooks.enter_context(
                    inner[3].register_forward_hook(_fail if place == "forward" else _interrupt)
                )
            x, y = wb.split((x, y))
            labels = wb.split(
                torch.full(
                    (len(batch_of(group.rank())[0]) if across else len(x),),
                    9 if place == "the run" else 0,
                )
            )
            output = net(x)
            if place == "backward":
                output.register_hook(_fail)
            nn.functional.cross_entropy(output * y, labels).backward()
            optimizer.step()
            if place == "the update":
                _fail()

    for is_failing in (False, True, False):
        if is_failing:
            before = state_of(model=model, optimizer=list(optimizers[0].state.values()))
            with pytest.raises(BaseException) as caught:
                step(model, optimizers[0], place if is_culprit else None, micro_batch=4)
            assert is_culprit or f"rank {group.size() - 1} has failed" in str(caught.value)
            assert isinstance(caught.value, wb.BudgetError) == (place == "refusal")
            assert_same(
                state_of(model=model, optimizer=list(optimizers[0].state.values())), before, 0
            )
        else:
            for options in ({}, {"micro_batch": 4}):
                step(model, optimizers[0], **options)
                step(expected, optimizers[1])
    assert_same(state_of(model=model), state_of(model=expected))
