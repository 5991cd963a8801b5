"""DistributedDataParallel in a block gives what it gives outside."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.utils.checkpoint import checkpoint

import parallel
import wholebatch as wb
from parallel import assert_as_without_blocks, batch_of, joined_batch, loss_of, network, replicated
from processes import assert_replicas_equal, own_rows
from support import assert_same, snapshot

SIZES = pytest.mark.parametrize("size", [2, 3])


def training(group, block, steps_inside, options):
    model = replicated(network(nn.BatchNorm1d(15)), group, **options)
    return parallel.train(group, block, model, steps_inside)


@SIZES
@pytest.mark.parametrize("steps_inside", [False, True])
@pytest.mark.parametrize(
    "option", [None, "gradient_as_bucket_view", "find_unused_parameters", "static_graph"]
)
def test_training_with_buffers(processes, size, steps_inside, option):
    options = {option: True} if option else {}
    for reports in processes.run(assert_as_without_blocks, size, training, steps_inside, options):
        assert all(report.collectives > 0 and not report.whole_ops for report in reports)


def accumulating(group, block, in_one_block):
    model, states = replicated(network(nn.BatchNorm1d(15)), group), []
    with block() if in_one_block else contextlib.nullcontext():
        for index in range(4):
            syncing = contextlib.nullcontext() if index % 2 else model.no_sync()
            with syncing, contextlib.nullcontext() if in_one_block else block():
                loss_of(model, batch_of(group.rank(), index)).backward()
            states.append(wb.keep([p.grad.clone() for p in model.parameters()]))
    return model, states


@SIZES
@pytest.mark.parametrize("in_one_block", [False, True])
def test_no_sync(processes, size, in_one_block):
    processes.run(assert_as_without_blocks, size, accumulating, in_one_block)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(network() for _ in range(4))

    def forward(self, x):
        return self.branches[self.choice](x)


def with_unused(group, block):
    model, states = replicated(Branches(), group, find_unused_parameters=True), []
    for index, context in enumerate([block, contextlib.nullcontext, block]):
        model.zero_grad()
        model.module.choice = (group.rank() + index) % 4
        with context():
            loss_of(model, batch_of(group.rank())).backward()
        states.append(snapshot(model=model))
    return states


@SIZES
def test_unused_parameters(processes, size):
    processes.run(assert_as_without_blocks, size, with_unused)


def in_and_out(group, block, options):
    model = replicated(network(), group, **options)
    for index, is_inside in enumerate([True, False, True, False, False, True, False]):
        if index == 5:
            model(batch_of(0)[0])  # The wrapper now expects a backward pass.
        with block() if is_inside else contextlib.nullcontext():
            loss_of(model, batch_of(group.rank(), index)).backward()
    return model


@pytest.mark.parametrize("options", [{}, {"static_graph": True}])
def test_steps_in_and_out_of_blocks_alternate(processes, options):
    processes.run(assert_as_without_blocks, 2, in_and_out, options)


class Checkpointed(nn.Sequential):
    def forward(self, x):
        x = self[0](x)
        for layer in list(self)[1:]:
            x = checkpoint(layer, x, use_reentrant=True)
        return x


def with_nested_backward(group, block):
    return parallel.train(group, block, replicated(Checkpointed(*network()), group), False)


def adversarial(group, block):
    maker, critic = replicated(network(), group), replicated(nn.Linear(2, 1), group)
    with block():
        fake = maker(wb.split(batch_of(group.rank())[0]))
        critic(fake.detach()).square().mean().backward()
        critic(fake).tanh().mean().backward()
        total = fake.detach().sum(0)
        everyone = [torch.empty_like(total) for _ in range(group.size())]
        dist.all_gather(everyone, total, group)
        dist.all_reduce(total, group=group)
    return maker, critic, everyone, total


def as_composed(group, block):
    from torch.distributed._composable import replicate

    return parallel.train(group, block, replicate(network(), process_group=group), False)


@pytest.mark.filterwarnings("ignore:.*replicate.*deprecated")
@pytest.mark.parametrize("program", [with_nested_backward, adversarial, as_composed])
def test_other_programs(processes, program):
    processes.run(assert_as_without_blocks, 3, program)


def check_global_batch(group):
    model, expected = replicated(network(nn.BatchNorm1d(15)), group), network(nn.BatchNorm1d(15))
    model.module[1].running_mean += group.rank()
    for index in range(2):
        with wb.budget(batch_across=group, **parallel.OPTIONS[group.rank()]):
            loss_of(model, batch_of(group.rank(), index)).backward()
        loss_of(expected, joined_batch(group, index)).backward()
    assert_same(snapshot(model=model.module), snapshot(model=expected))
    assert_replicas_equal(snapshot(model=model), group)


@SIZES
def test_batch_across_gives_the_global_batch(processes, size):
    processes.run(check_global_batch, size)


@pytest.mark.parametrize("place", parallel.PLACES)
@pytest.mark.parametrize(("size", "joins"), [(2, False), (3, False), (2, True)])
def test_a_failure_ends_the_step_on_all(processes, size, place, joins):
    processes.run(parallel.check_failure, size, replicated, place, joins)


def check_refusals(group):
    hooked, plain = replicated(network(), group), replicated(network(), group)
    hooked.register_comm_hook(group, default_hooks.fp16_compress_hook)
    with pytest.raises(RuntimeError, match="communication hook fp16_compress_hook"), wb.budget():
        hooked(batch_of(0)[0])
    with pytest.raises(RuntimeError, match=r"cannot use join\(\)"), plain.join(), wb.budget():
        plain(batch_of(0)[0])


def test_options_that_a_block_cannot_serve_are_refused(processes):
    processes.run(check_refusals, 2)


def check_one_sided_no_sync(group):
    model = replicated(network(), group)
    with wb.budget():
        if group.rank() == 0:
            assert loss_of(model, batch_of(0)) > 0
    with pytest.raises(RuntimeError, match="calls average_gradients"), wb.budget():
        loss = loss_of(model, batch_of(group.rank()))
        dist.barrier(group)
        if group.rank() == 0:
            loss.backward()
    assert all(p.grad is None for p in model.parameters())


def test_a_backward_pass_on_one_process_is_an_error(processes):
    processes.run(check_one_sided_no_sync, 2)


def check_memory(group):
    torch.set_default_dtype(torch.float32)
    model = replicated(network(width=512, depth=16), group)
    gradients = sum(p.nbytes for p in model.parameters())
    with wb.budget(int(1.25 * gradients)) as run:
        loss_of(model, batch_of(group.rank(), rows=1000)).backward()
    assert len(run.report.sweeps) == 2 and run.report.peak_bytes < 1.25 * gradients


def test_gradients_are_averaged_in_place(processes):
    processes.run(check_memory, 2)


class Synced(nn.BatchNorm2d):
    """SyncBatchNorm without its check for a GPU."""

    def forward(self, x):
        statistics = self.running_mean, self.running_var, self.eps, self.momentum
        self.num_batches_tracked += 1
        return nn.modules._functions.SyncBatchNorm.apply(
            x, self.weight, self.bias, *statistics, self.group, self.group.size()
        )


def check_sync_batch_norm(group, joins):
    def make(norm):
        torch.manual_seed(0)
        convs = [nn.Conv2d(3, 3, 3, padding=1, bias=False) for _ in range(2)]
        return nn.Sequential(convs[0], norm(3), nn.Tanh(), convs[1], norm(3), nn.Tanh())

    expected, model, x = make(nn.BatchNorm2d), make(Synced), torch.randn(9, 3, 4, 4)
    model[1].group = model[4].group = group
    scale = 1 if joins else group.size()
    wrapped = replicated(model, group)
    with wb.budget(micro_batch=2, batch_across=group if joins else None, strict=True):
        (scale * wrapped(wb.split(own_rows(x, group))).pow(3).sum()).backward()
    expected(x).pow(3).sum().backward()
    assert_same(snapshot(model=model), snapshot(model=expected))


@SIZES
@pytest.mark.parametrize("joins", [False, True])
def test_sync_batch_norm_has_the_statistics_of_all(processes, size, joins):
    processes.run(check_sync_batch_norm, size, joins)


def check_maml(group, order, is_inside, learn_lr):
    def adapt(maml, tasks):
        for task in tasks:
            learner = maml.clone()
            learner.adapt(loss_of(learner, batch_of(*task)))
            yield loss_of(learner, batch_of(task[0], 5))

    def tasks_of(rank):
        return [(rank, index) for index in range(rank + 1)]

    expected = wb.meta.MAML(network(), 0.1, learn_lr=learn_lr)
    if order == "inside":
        wrapper = replicated(network(), group)
        maml = wb.meta.MAML(wrapper, 0.1, learn_lr=learn_lr)
    else:
        wrapper = replicated(copy.deepcopy(expected), group)
        wrapper = copy.deepcopy(wrapper) if group is dist.group.WORLD else wrapper
        maml = wrapper.module
    for _ in range(2):
        *early, last = tasks_of(group.rank())
        with wb.budget(enabled=is_inside, **parallel.OPTIONS[group.rank()]):
            with wrapper.no_sync():
                for loss in adapt(maml, early):
                    loss.backward()
            for loss in adapt(maml, early):
                torch.autograd.grad(loss, list(maml.parameters()))  # This averages nothing.
            sum(adapt(maml, [last, last])).backward()
        tasks = [task for r in range(group.size()) for task in (*tasks_of(r), tasks_of(r)[-1])]
        (sum(adapt(expected, tasks)) / group.size()).backward()
    assert_same(*(snapshot(weights=list(net.parameters())) for net in (maml, expected)))


@SIZES
@pytest.mark.parametrize("order", ["inside", "outside"])
@pytest.mark.parametrize("is_inside", [False, True])
def test_maml_averages_the_outer_gradient(processes, size, order, is_inside):
    processes.run(check_maml, size, order, is_inside, size == 3)


def check_verify(group, wrapper):
    torch.manual_seed(1)
    model = network(nn.BatchNorm1d(15), nn.Dropout(0.3))
    model = model if wrapper is None else wrapper(model, group)
    torch.manual_seed(group.rank())
    x, y = batch_of(group.rank())

    def step(x, y):
        (model(x) - y).square().mean().sqrt().backward()

    def wrong_step(x, y):
        step(x, y * (2 if torch._C._len_torch_dispatch_stack() else 1))

    before = parallel.state_of(model=model)
    report = wb.verify(step, x.requires_grad_(), y, model=model, batch_across=group)
    assert report.sweeps[0].rows == sum(parallel.ROWS[: group.size()])
    with pytest.raises(AssertionError, match=r"grad differs"):
        wb.verify(wrong_step, x, y, model=model, batch_across=group)
    assert_same(parallel.state_of(model=model), before, 0)


@pytest.mark.parametrize("wrapper", [None, replicated, parallel.sharded])
def test_verify_takes_batch_across(processes, wrapper):
    processes.run(check_verify, 3, wrapper)


def test_a_profiler_label_is_not_taken_for_a_wrapper():
    before = dict(vars(nn.parallel.DistributedDataParallel))
    with wb.budget(), torch.profiler.record_function("DistributedDataParallel.forward"):
        total = wb.split(torch.ones(4)).sum()
    assert total == 4 and dict(vars(nn.parallel.DistributedDataParallel)) == before
