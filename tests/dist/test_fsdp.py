"""A `fully_shard` model in a block gives what it gives outside, and stays sharded."""

import contextlib
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import Shard
from torch.utils.checkpoint import checkpoint

import parallel
import wholebatch as wb
from parallel import (
    assert_as_without_blocks,
    batch_of,
    joined_batch,
    loss_of,
    network,
    sharded,
    state_of,
)
from support import assert_same, random_plans

SIZES = pytest.mark.parametrize("size", [2, 3])


def training(group, block, steps_inside, options):
    model = sharded(network(nn.BatchNorm1d(15)), group, **options)
    return parallel.train(group, block, model, steps_inside)


def by_columns(parameter):
    return Shard(1 if parameter.dim() == 2 and parameter.size(1) == 6 else 0)


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("steps_inside", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"reshard_after_forward": False}, {"shard_placement_fn": by_columns}]
)
def test_training(processes, size, steps_inside, options):
    for reports in processes.run(assert_as_without_blocks, size, training, steps_inside, options):
        assert not any(report.whole_ops for report in reports)


def many_steps_in_one_block(group, block):
    model = sharded(network(width=200), group)
    with block():
        return parallel.train(group, contextlib.nullcontext, model, True)


def accumulating(group, block):
    model = sharded(network(), group)
    for index in range(4):
        model.set_requires_gradient_sync(index % 2 == 1)
        with block():
            loss_of(model, batch_of(group.rank(), index)).backward()
    return model


def with_two_views(group, block):
    model = sharded(network(), group)
    model.set_gradient_divide_factor(5.0)
    model.set_force_sum_reduction_for_comms(True)
    with block():
        first, second = (model(x) for x in wb.split(batch_of(group.rank())[:1] * 2))
        (first @ second.T).logsumexp(1).mean().backward()
    return model


class Checkpointed(nn.Sequential):
    def forward(self, x):
        x = self[0](x)
        for layer in list(self)[1:]:
            x = checkpoint(layer, x, use_reentrant=self.is_reentrant)
        return x


def with_checkpoints(group, block, is_reentrant):
    model = Checkpointed(*network())
    model.is_reentrant = is_reentrant
    return parallel.train(group, block, sharded(model, group), False)


def with_frozen_and_tied(group, block):
    torch.manual_seed(0)
    model = network(nn.Linear(15, 15), nn.Linear(15, 15))
    model[2].weight = model[1].weight
    model[3].requires_grad_(False)
    return parallel.train(group, block, sharded(model, group), False)


def evaluating(group, block):
    model, (x, _) = sharded(network(), group), batch_of(group.rank())
    with torch.no_grad():
        before = model(x)  # It leaves the root gathered.
    results = []
    for context in (torch.no_grad, torch.inference_mode, torch.enable_grad):
        with block(), context():
            results.append(wb.keep(model(wb.split(x)).detach()))
    model.reshard()
    return before, results, model


def reading(group, block):
    model = sharded(network(), group)
    with block():
        loss = loss_of(model, batch_of(group.rank()))
        seen = loss.item() if group.rank() == 1 else None
        total = loss.detach().clone()
        dist.all_reduce(total, group=group)
        loss.backward()
    return model, seen, total


def with_an_optimizer_in_hooks(group, block):
    model = sharded(network(), group)
    for parameter in model.parameters():
        optimizer = torch.optim.SGD([parameter], 0.1)
        parameter.register_post_accumulate_grad_hook(
            lambda _, o=optimizer: (o.step(), o.zero_grad())[0]
        )
    for index in range(2):
        with block(atomic=False):
            loss_of(model, batch_of(group.rank(), index)).backward()
    return model


def generating_first(group, block):
    model = sharded(network(), group)
    loss_of(model, batch_of(group.rank())).backward()  # FSDP itself cannot start in that mode.
    with block():
        with torch.inference_mode():
            model(batch_of(0)[0])
        loss_of(model, batch_of(group.rank())).backward()
    return model


def unsharding_by_hand(group, block):
    model = sharded(network(), group)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    model.unshard(async_op=True)
    with block():
        for index in range(2):
            loss_of(model, batch_of(group.rank(), index)).backward()
            optimizer.step()
            model.unshard()
    model.reshard()
    loss_of(model, batch_of(group.rank())).backward()
    return model


def on_two_dimensions(group, block, shape):
    mesh = DeviceMesh("cpu", torch.arange(3).view(shape), mesh_dim_names=("replicas", "shards"))
    return parallel.train(group, block, sharded(network(), group, mesh), False)


PROGRAMS = [
    (many_steps_in_one_block,),
    (accumulating,),
    (with_two_views,),
    (with_checkpoints, False),
    (with_checkpoints, True),
    (with_frozen_and_tied,),
    (evaluating,),
    (reading,),
    (generating_first,),
    (unsharding_by_hand,),
    (with_an_optimizer_in_hooks,),
    (on_two_dimensions, (3, 1)),
    (on_two_dimensions, (1, 3)),
]


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program[0].__name__)
def test_other_programs(processes, program):
    options = ({"micro_batch": 4}, {"memory": "16MiB"}, {"micro_batch": 5})
    processes.run(check_program, 3, program, options)


def check_program(group, program, options):
    assert_as_without_blocks(group, *program, options=options)


def in_mixed_precision(group, block, narrow, wide):
    model = sharded(network(), group, mp_policy=MixedPrecisionPolicy(narrow, wide))
    with block():
        output = model(wb.split(batch_of(group.rank())[0]))
        output.to(wide).square().mean().backward()
    return model, output.dtype


def check_mixed_precision(group, narrow, wide, tolerance):
    torch.set_default_dtype(wide)
    assert_as_without_blocks(group, in_mixed_precision, narrow, wide, tolerance=tolerance)


@SIZES
@pytest.mark.parametrize(
    "dtypes", [(torch.float32, torch.float64, 2e-5), (torch.bfloat16, torch.float32, 2**-6)]
)
def test_mixed_precision(processes, size, dtypes):
    processes.run(check_mixed_precision, size, *dtypes)


def check_global_batch(group, seed):
    def make():
        return network(nn.BatchNorm1d(200), width=200, depth=4)

    model, expected = sharded(make(), group), make()
    optimizers = [torch.optim.SGD(net.parameters(), 0.1, 0.9) for net in (model, expected)]
    options = ({"memory": "7MiB"}, {"micro_batch": 2}, {"micro_batch": 5})[group.rank()]
    for index in range(2):
        with (
            random_plans(seed + group.rank()) if seed else contextlib.nullcontext(),
            wb.budget(batch_across=group, **options),
        ):
            loss = loss_of(model, batch_of(group.rank(), index))
            assert loss > 0
            loss.backward()
            optimizers[0].step()
        loss_of(expected, joined_batch(group, index)).backward()
        optimizers[1].step()
    assert_same(state_of(model=model), state_of(model=expected))


@SIZES
@pytest.mark.parametrize("seed", [0, 10])
def test_batch_across_gives_the_global_batch(processes, size, seed):
    processes.run(check_global_batch, size, seed)


def check_random_plans(group):
    for seed in range(8):
        with random_plans(3 * seed + group.rank()):
            assert_as_without_blocks(group, deep, options=[{}] * 3)


def deep(group, block):
    model = sharded(network(nn.BatchNorm1d(40), width=40, depth=5), group)
    with block():
        loss_of(model, batch_of(group.rank())).backward()
    return model


def test_processes_may_have_any_plans(processes):
    processes.run(check_random_plans, 3)


def check_sixteen_layers(group, joins, rows, share, width=384, **options):
    model, expected = (network(width=width, depth=16) for _ in range(2))
    weights = sum(p.nbytes for p in model.parameters())
    batches = [batch_of(rank, rows=rows + 7 * rank) for rank in range(2)]
    sharded(model, group)
    memory = int(share * weights) + group.rank() * weights // 18
    with wb.budget(memory, micro_batch=8, batch_across=group if joins else None, **options) as run:
        loss_of(model, batches[group.rank()]).backward()
    for batch in [[torch.cat(parts) for parts in zip(*batches, strict=True)]] if joins else batches:
        (loss_of(expected, batch) / (1 if joins else 2)).backward()
    assert_same(state_of(model=model), state_of(model=expected))
    return (
        run.report.peak_bytes / weights,
        run.report.collective_bytes / weights,
        run.report.recompute_ratio,
    )


@pytest.mark.parametrize("joins", [False, True])
def test_sixteen_layers_need_less_than_their_weights(processes, joins):
    for peak, received, work in processes.run(check_sixteen_layers, 2, joins, 48, 0.85):
        # Half of the weights for each pass, and half of the gradients, or all with batch_across.
        assert peak < 0.92 and received < (2.1 if joins else 1.6) and work < 1.5


def check_tight(group, joins, folder):
    outcomes = set()
    for rows, share, spill in itertools.product((100, 500), (0.85, 1.4), (None, folder)):
        try:
            check_sixteen_layers(group, joins, rows, share, width=128, spill=spill)
            outcomes.add((rows, share, spill))
        except wb.BudgetError:
            pass
    assert outcomes >= {(100, 1.4, None), (500, 1.4, folder)}


@pytest.mark.parametrize("joins", [False, True])
def test_activations_between_layers_may_not_fit(processes, joins, tmp_path):
    processes.run(check_tight, 2, joins, str(tmp_path))


def test_with_room_each_weight_is_gathered_once(processes):
    for _, received, _ in processes.run(check_sixteen_layers, 2, False, 48, 4):
        assert received < 1.05


@pytest.mark.parametrize("place", parallel.PLACES)
@pytest.mark.parametrize(("size", "joins"), [(2, False), (3, False), (2, True)])
def test_a_failure_ends_the_step_on_all(processes, size, place, joins):
    processes.run(parallel.check_failure, size, sharded, place, joins)


def check_refusals(group):
    model = sharded(network(), group)
    batch = batch_of(group.rank())
    order = model[1] if group.rank() else model[2]
    with torch.no_grad():
        model(batch[0])
    with pytest.raises(RuntimeError, match="other sharded layers"), wb.budget():
        order(wb.split(torch.ones(3, 15))).sum().backward()
    with pytest.raises(RuntimeError, match="only some of the processes"), wb.budget():
        loss = loss_of(model, batch).detach()
        (dist.send if group.rank() else dist.recv)(loss, 1 - group.rank(), group)
    with pytest.raises(ZeroDivisionError), wb.budget():
        model(batch[0])
        model.to("cpu")  # The journal sees the root's whole weights.
        raise ZeroDivisionError
    assert all(hasattr(p, "full_tensor") for p in model.parameters())
    report = wb.plan(lambda *rows: loss_of(model, rows).backward(), *batch, micro_batch=2)
    assert report.sweeps[-1].micro_batch == 2 and all(p.grad is None for p in model.parameters())
    model.set_requires_gradient_sync(False)
    loss_of(model, batch).backward()
    with pytest.raises(RuntimeError, match="left unsynchronised"), wb.budget():
        loss_of(model, batch).backward()


def test_what_cannot_work_is_refused(processes):
    processes.run(check_refusals, 2)
