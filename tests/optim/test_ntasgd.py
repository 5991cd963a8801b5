"""NT-ASGD is SGD, plus a trigger and the mean of the iterates that follow it."""

import copy
import doctest
import io
import pickle
import random

import pytest
import torch
from torch import nn

import wholebatch as wb
from support import assert_exact, assert_same, snapshot
from wholebatch.optim import NTASGD, _ntasgd


def trainer(dtype=None, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).to(dtype)
    return model, NTASGD(model.parameters(), lr=0.1, **options)


def train(model, optimizer, steps):
    for step in steps:
        x = torch.randn(16, 4, generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        (model(x.to(model[0].weight.dtype)) - 1).square().mean().backward()
        optimizer.step()


def start_averaging(optimizer):
    while not optimizer.observe(1.0):
        pass


def weights(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


@pytest.mark.parametrize("interval", [0, 1, 5])
def test_averaging_starts_at_the_first_loss_no_better_than_the_best_before_the_interval(interval):
    for _ in range(30):
        _, optimizer = trainer(interval=interval)
        losses, started = [], False
        for epoch in range(30):
            loss = random.random() - epoch / 12
            earlier = losses[: max(len(losses) - interval, 0)]
            started |= bool(earlier) and loss >= min(earlier)
            losses.append(loss)
            assert optimizer.observe(torch.tensor(loss, dtype=torch.float64)) == started
            assert optimizer.averaging == started


def test_it_steps_as_sgd_does_and_averages_the_iterates_after_the_switch(float64):
    model, optimizer = trainer(weight_decay=0.01)
    peer = copy.deepcopy(model)
    sgd = torch.optim.SGD(peer.parameters(), lr=0.1, weight_decay=0.01)
    iterates = []
    for step in range(20):
        if step == 8:
            with optimizer.averaged():
                assert torch.equal(weights(model), weights(peer))
            assert not optimizer.state
            start_averaging(optimizer)
        train(model, optimizer, [step])
        train(peer, sgd, [step])
        iterates.append(weights(peer))
        with optimizer.averaged(), optimizer.averaged():
            averaged = weights(model)
        assert torch.equal(weights(model), weights(peer))
    torch.testing.assert_close(averaged, torch.stack(iterates[8:]).mean(0), rtol=0, atol=1e-14)


def test_a_step_without_a_gradient_counts_and_a_frozen_parameter_has_no_average():
    used, frozen = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.ones(1), requires_grad=False)
    optimizer = NTASGD([{"params": [frozen]}, {"params": [used], "lr": 3}])
    start_averaging(optimizer)
    for grad in (None, torch.ones(1), None):
        used.grad = grad
        optimizer.step()
    with optimizer.averaged():
        assert (used.item(), frozen.item()) == (-2, 1)
    assert len(optimizer.state) == 1


def test_its_state_never_grows():
    model, optimizer = trainer()
    start_averaging(optimizer)
    sizes = set()
    for step in range(100):
        train(model, optimizer, [step])
        with optimizer.averaged():
            optimizer.observe(step / 7)
        tensors = [x for state in optimizer.state.values() for x in state.values()]
        assert [x.shape for x in tensors if torch.is_tensor(x)] == [
            param.shape for param in model.parameters()
        ]
        sizes.add(len(pickle.dumps(optimizer.state_dict()["param_groups"])))
    assert len(sizes) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("stop", [3, 7, 12])
def test_a_resumed_run_continues_bit_for_bit(dtype, stop):
    def run(model, optimizer, epochs):
        for epoch in epochs:
            train(model, optimizer, [epoch])
            optimizer.observe(abs(epoch - 4))
        with optimizer.averaged():
            averaged = weights(model)
        return snapshot(raw=weights(model), averaged=averaged, state=optimizer.state_dict())

    model, optimizer = trainer(dtype)
    run(model, optimizer, range(stop))
    torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
    resumed = trainer(dtype, interval=2)
    for part, state in zip(resumed, torch.load(io.BytesIO(file.getvalue())), strict=True):
        part.load_state_dict(state)
    copied = copy.deepcopy((model, optimizer))
    expected = run(model, optimizer, range(stop, 20))
    assert not torch.equal(expected["raw"], expected["averaged"])
    assert_same(run(*resumed, range(stop, 20)), expected, tolerance=0)
    assert_same(run(*copied, range(stop, 20)), expected, tolerance=0)


def test_a_loaded_state_shares_nothing_with_its_source():
    (model, optimizer), (other, second) = trainer(), trainer()
    start_averaging(optimizer)
    train(model, optimizer, range(2))
    before = snapshot(state=optimizer.state_dict())
    second.load_state_dict(optimizer.state_dict())
    train(other, second, range(2))
    assert_same(snapshot(state=optimizer.state_dict()), before, tolerance=0)


def test_a_long_average_of_half_precision_weights_keeps_moving():
    param = nn.Parameter(torch.ones(1, dtype=torch.bfloat16))
    optimizer = NTASGD([param])
    start_averaging(optimizer)
    for step in range(1000):
        param.data.fill_(1 if step < 500 else 2)
        optimizer.step()
    with optimizer.averaged():
        assert param.item() == 1.5


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_the_swap_is_undone_after_an_exception_and_moves_no_memory(error):
    model, optimizer = trainer()
    start_averaging(optimizer)
    train(model, optimizer, range(3))
    raw, address = weights(model), model[0].weight.data_ptr()
    with pytest.raises(error), torch.inference_mode(), optimizer.averaged():
        assert not torch.equal(weights(model), raw)
        assert model[0].weight.data_ptr() == address
        raise error
    assert torch.equal(weights(model), raw)
    train(model, optimizer, [3])


def test_autocast_sees_the_swap():
    model, optimizer = trainer()
    start_averaging(optimizer)
    train(model, optimizer, range(5))
    with torch.autocast("cpu"):
        raw = model(torch.ones(4))
        with optimizer.averaged():
            assert model(torch.ones(4)) != raw
        assert model(torch.ones(4)) == raw


def test_it_takes_closures_sparse_gradients_and_schedulers():
    table = nn.Embedding(3, 1, sparse=True, _weight=torch.zeros(3, 1))
    optimizer = NTASGD(table.parameters(), lr=1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    start_averaging(optimizer)

    def closure():
        optimizer.zero_grad()
        (loss := table(torch.tensor([1]))).backward()
        return loss

    for expected in (0, -1):
        assert optimizer.step(closure) == expected
        scheduler.step()
    with optimizer.averaged():
        assert table.weight.flatten().tolist() == [0, -1.25, 0]


def test_it_steps_and_swaps_inside_a_block(float64):
    def step(model, x):
        start_averaging(optimizer := NTASGD(model.parameters(), lr=0.1))
        for _ in range(3):
            optimizer.zero_grad()
            model(wb.split(x)).square().mean().backward()
            optimizer.step()
        with optimizer.averaged(), torch.no_grad():
            return model(x).mean(), optimizer.state_dict()["state"]

    assert_exact(step, trainer()[0], torch.randn(9, 4), micro_batch=4)


def test_misuse_is_refused_and_changes_nothing():
    model, optimizer = trainer()
    start_averaging(optimizer)
    train(model, optimizer, range(2))
    saved = optimizer.state_dict()
    before = snapshot(model=model, state=saved)
    with optimizer.averaged():
        for call in (optimizer.step, lambda: optimizer.load_state_dict(saved)):
            with pytest.raises(RuntimeError, match="averaged weights"):
                call()
    with pytest.raises(ValueError, match="NaN"):
        optimizer.observe(float("nan"))
    with pytest.raises(ValueError, match="another optimizer"):
        optimizer.load_state_dict(torch.optim.SGD(model.parameters()).state_dict())
    with pytest.raises(ValueError, match=r"shape \(2, 4\), but its average has \(8, 4\)"):
        NTASGD(nn.Sequential(nn.Linear(4, 2), nn.Linear(2, 1)).parameters()).load_state_dict(saved)
    assert_same(snapshot(model=model, state=optimizer.state_dict()), before, tolerance=0)
    for options in ({"lr": -1}, {"weight_decay": float("nan")}, {"interval": 1.5}):
        with pytest.raises(ValueError, match=next(iter(options))):
            NTASGD(model.parameters(), **options)


def test_the_example_in_the_docstring_holds():
    failed, attempted = doctest.testmod(_ntasgd)
    assert attempted > 0 and failed == 0
