"""Whatever goes wrong on one process, all raise, name it, and change nothing. None hangs."""

import os
import re
import signal
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wholebatch as wb
from processes import Processes, failure_of, splitter
from support import assert_same, snapshot


def make_model():
    """It has gradients already, buffers, and weights that travel in buckets."""
    model = nn.Sequential(nn.Linear(4, 300), nn.BatchNorm1d(300), nn.Linear(300, 300))
    model(torch.randn(5, 4)).square().mean().backward()
    return model


def train(model, x):
    loss = model(x).square().mean()
    loss.backward()
    return loss


def another_length(model, split, is_odd):
    train(model, split(torch.ones(9, 6 if is_odd else 5, 4)).mean(1))


def another_tree(model, split, is_odd):
    train(model, split([torch.randn(9, 4)] * (3 if is_odd else 2))[0])


def another_branch(model, split, is_odd):
    x = split(torch.randn(9, 4))
    train(model, x.relu() if is_odd else x.tanh())


def another_number(model, split, is_odd):
    train(model, split(torch.randn(9, 4)) * (0.25 if is_odd else 0.5))


def one_more_step(model, split, is_odd):
    x = split(torch.randn(9, 4))
    for _ in range(2 if is_odd else 1):
        train(model, x)


def a_read_on_one(model, split, is_odd):
    loss = train(model, split(torch.randn(9, 4)))
    if is_odd:
        loss.item()


def another_read(model, split, is_odd):
    x = split(torch.randn(9, 4))
    [train(model, x), x.sum()][is_odd].item()


def no_split_on_one(model, split, is_odd):
    if not is_odd:
        train(model, split(torch.randn(9, 4)))


def another_unsplit_tensor(model, split, is_odd):
    train(model, split(torch.randn(9, 4)) + torch.tensor([1.0, 2, 3, 4]).roll(int(is_odd)))


def the_result_of_split_ignored(model, split, is_odd):
    x = torch.arange(36.0).view(9, 4).sin() * (1 + is_odd)
    split(x)
    train(model, x)


DISAGREEMENTS = {
    another_length: r"rank 1 splits batch with the shape \[rows, 6, 4\].*\[rows, 5, 4\].*pad",
    another_tree: r"rank 1 splits 3 tensors, and rank 0 splits 2",
    another_branch: r"different steps. rank 1 has aten::relu.*rank 0 has aten::tanh",
    another_number: r"different steps. rank 1 has aten::mul.*0\.25.*rank 0 has aten::mul.*0\.5",
    one_more_step: r"different steps. rank 1 has .*rank 0 has nothing more",
    a_read_on_one: r"rank 1 reads a value .*test_process_failures.py:\d+, while rank 0 ends",
    another_read: r"rank 1 reads another value than rank 0",
    no_split_on_one: r"rank 1 ends the block.*while rank 0 calls split",
    another_unsplit_tensor: r"unequal: rank 1 and rank 0 .*Double\[4\] that aten::add takes",
    the_result_of_split_ignored: r"differs between rank 1 .* and rank 0 .*what split returns",
}


def disagree(group, step):
    split = splitter(group, (3, 3, 3))
    error = failure_of(group, lambda model: step(model, split, group.rank() == 1), make_model())
    return type(error), str(error)


@pytest.mark.parametrize("step", DISAGREEMENTS)
def test_processes_that_disagree_all_say_how(processes, step):
    for kind, message in processes.run(disagree, 3, step):
        assert kind is RuntimeError
        assert re.search(DISAGREEMENTS[step], message), message


def hold_unequal_parameters(group, odd):
    model = make_model()
    if group.rank() == odd:
        weight = model[2].weight.data
        weight[7, 7] = weight[7, 7].nextafter(torch.tensor(9.0))
    return str(failure_of(group, lambda net: train(net, splitter(group)(torch.ones(9, 4))), model))


@pytest.mark.parametrize("odd", [0, 2])
def test_one_unequal_bit_of_a_parameter_is_found(processes, odd):
    for message in processes.run(hold_unequal_parameters, 3, odd):
        assert re.search(
            rf"parameters .* unequal: rank {odd} and .*\[300, 300\].*broadcast", message
        )


def raise_in_the_body(group, odd, moment, kind):
    def step(model):
        def pass_by(here):
            if here == moment and group.rank() == odd:
                raise kind("the disk is on fire")

        pass_by("first")
        x = splitter(group)(torch.randn(9, 4))
        pass_by("after split")
        train(model, x).item()
        pass_by("last")

    error = failure_of(group, step, make_model())
    return type(error), "\n".join([str(error), *getattr(error, "__notes__", [])])


@pytest.mark.parametrize(
    ("odd", "moment", "kind"),
    [(0, "first", OSError), (1, "after split", KeyboardInterrupt), (2, "last", ValueError)],
)
def test_an_exception_on_one_process_reaches_all(processes, odd, moment, kind):
    for rank, (found, message) in enumerate(processes.run(raise_in_the_body, 3, odd, moment, kind)):
        assert found is (kind if rank == odd else RuntimeError)
        assert f"rank {odd}" in message and "the disk is on fire" in message
        assert rank == odd or kind.__name__ in message


def fail_in_mid_run(group):
    """Rank 1 fails in each of its kernel's calls in turn: in every sweep, and after the last."""
    countdown = [0]

    @torch.library.custom_op("failures_test::fuse", mutates_args=())
    def fuse(x: torch.Tensor) -> torch.Tensor:
        countdown[0] -= 1
        if countdown[0] == 0 and group.rank() == 1:
            raise ValueError("the fuse has blown")
        return x.clone()

    fuse.register_fake(torch.empty_like)
    fuse.register_autograd(lambda _, grad: fuse(grad))
    wb.register_rule(fuse, "x:bc -> bc")

    def step(model):
        x = fuse(splitter(group)(torch.ones(9, 4).cumsum(0)))
        fuse(model[2](fuse(model[1](fuse(model[0](x)))))).square().mean().backward()
        model[2].weight.grad = fuse(model[2].weight.grad)

    model = make_model()
    with wb.budget(batch_across=group, micro_batch=1):
        step(model)
    calls = torch.tensor(-countdown[0])
    torch.distributed.broadcast(calls, 1, group)
    messages = []
    for call in range(1, calls + 1):
        countdown[0] = call
        messages.append(str(failure_of(group, step, make_model(), micro_batch=1)))
    return messages


def test_a_failure_anywhere_in_a_run_reaches_all(processes):
    for rank, messages in enumerate(processes.run(fail_in_mid_run, 3)):
        assert len(messages) > 10
        assert all("the fuse has blown" in message for message in messages)
        assert rank == 1 or all("rank 1 has failed" in message for message in messages)


def pass_a_bad_label(group):
    def step(model):
        x, y = splitter(group)((torch.ones(9, 4), torch.tensor([0] * 8 + [300])))
        F.cross_entropy(model(x), y).backward()

    return str(failure_of(group, step, make_model()))


def test_bad_data_on_one_process_reaches_all(processes):
    messages = processes.run(pass_a_bad_label, 3)
    assert all("out of bounds" in message for message in messages)
    assert "rank 1" in messages[0] and "rank 1" in messages[2]


def miss_the_budget(group, memory, reads):
    def step(model):
        x = splitter(group)(torch.randn(9, 4))
        torch.randn(10_000)
        loss = train(model, x)
        return reads and loss.item()

    error = failure_of(group, step, make_model(), memory=memory if group.rank() == 1 else "64MiB")
    assert isinstance(error, wb.BudgetError)
    assert error.needed_bytes > error.budget_bytes == memory
    assert "rank 1" in str(error)


@pytest.mark.parametrize(("memory", "reads"), [(50_000, False), (500_000, False), (500_000, True)])
def test_one_budget_that_is_too_small_fails_all(processes, memory, reads):
    processes.run(miss_the_budget, 3, memory, reads)


def lack_the_spill_folder(group, folder):
    def step(model):
        train(model, splitter(group)(torch.randn(9, 4)))

    spill = folder / "missing" if group.rank() == 2 else folder
    return str(failure_of(group, step, make_model(), spill=spill))


def test_a_bad_option_on_one_process_reaches_all(processes, tmp_path):
    messages = processes.run(lack_the_spill_folder, 3, tmp_path)
    assert all("is not a folder" in message for message in messages)
    assert "rank 2" in messages[0]


def go_on_after_an_error(group):
    def step(model):
        loss = train(model, splitter(group)(torch.randn(9, 4)))
        if group.rank() == 1:
            with pytest.raises(RuntimeError, match="rank 0 ends the block"):
                loss.item()

    return str(failure_of(group, step, make_model()))


def test_a_block_that_has_failed_cannot_go_on(processes):
    assert "already failed" in processes.run(go_on_after_an_error, 3)[1]


def split_activations(group):
    return str(failure_of(group, lambda net: wb.split(net[0](torch.ones(3, 4))), make_model()))


def test_rows_with_a_history_cannot_be_joined(processes):
    assert all("split the inputs first" in text for text in processes.run(split_activations, 2))


TIMEOUT = 4


def outlive(group, how):
    @torch.library.custom_op("failures_test::mortal", mutates_args=())
    def mortal(x: torch.Tensor) -> torch.Tensor:
        if group.rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL) if how == "dies" else time.sleep(3600)
        return x.clone()

    mortal.register_fake(torch.empty_like)
    mortal.register_autograd(lambda _, grad: grad)
    wb.register_rule(mortal, "x:bc -> bc")
    model = make_model()
    before, start = snapshot(model=model), time.monotonic()
    with pytest.raises(RuntimeError, match="has died"), wb.budget(batch_across=group):
        mortal(model(splitter(group)(torch.randn(9, 4)))).square().mean().backward()
    assert_same(snapshot(model=model), before, tolerance=0)
    return time.monotonic() - start


@pytest.mark.parametrize("how", ["dies", "stalls"])
def test_the_others_outlive_a_process_by_no_more_than_the_timeout(how):
    pool = Processes(timeout=TIMEOUT)
    try:
        waits = pool.run(outlive, 3, how, dying=1)
    finally:
        pool.stop()
    assert max(waits[0], waits[2]) < 2 * TIMEOUT
