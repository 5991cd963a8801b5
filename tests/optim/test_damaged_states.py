"""A damaged state is refused with its cause, and the optimizer stays as it was."""

import copy
import re

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from support import assert_same, snapshot
from wholebatch.optim import NTASGD, Accumulator


def parameters():
    return [torch.ones(shape, requires_grad=True) for shape in (2, 3, (3, 2))]


def stepped(optimizer, steps):
    for _ in range(steps):
        for parameter in optimizer.param_groups[0]["params"]:
            parameter.grad = torch.randn_like(parameter)
        optimizer.step()
    return optimizer


def ntasgd(steps):
    optimizer = NTASGD(parameters(), 0.1, interval=2)
    while not optimizer.observe(steps):
        pass
    return stepped(optimizer, steps)


def accumulator(steps, kind=torch.optim.Adam):
    return stepped(Accumulator(kind(parameters(), 0.1 / steps), 3), steps)


def assert_refused(make, damage, cause):
    state = copy.deepcopy(make(5).state_dict())
    exec(damage, {"s": state, "torch": torch})
    optimizer = make(4)
    groups, before = optimizer.param_groups, snapshot(state=optimizer.state_dict())
    with pytest.raises(ValueError, match=re.escape(cause)):
        optimizer.load_state_dict(state)
    assert_same(snapshot(state=optimizer.state_dict()), before, tolerance=0)
    assert optimizer.param_groups is groups


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ("del s['state']", "state lacks 'state'"),
        ("s['param_groups'] = []", "['param_groups'] is empty"),
        ("s['param_groups'] *= 2", "has 2 groups, and not 1"),
        ("s['param_groups'][0]['params'].pop()", "has 2 parameters, and not 3"),
        ("s['param_groups'][0]['params'][1] = 0", "already names another parameter"),
        ("s['param_groups'][0]['lr'] = -1.0", "['lr'] must be finite and not negative"),
        ("s['param_groups'][0]['weight_decay'] = '0'", "['weight_decay'] must be a number"),
        ("s['param_groups'][0]['interval'] = 2.5", "['interval'] must be an integer"),
        ("s['param_groups'][0]['recent'] = (1.0,)", "has 1 losses, for an interval of 2"),
        ("s['param_groups'][0]['recent'] = (1.0, torch.nan)", "['recent'][1] must be a number"),
        ("s['param_groups'][0]['best'] = torch.nan", "['best'] must be a number"),
        ("s['param_groups'][0]['averaging'] = 'False'", "must be True or False"),
        ("s['param_groups'][0]['averaging'] = False", "averaging has not started"),
        ("s['param_groups'][0]['format'] = 2", "newer version"),
        ("s['state']['0'] = s['state'].pop(0)", "the key '0', which is in no parameter group"),
        ("s['state'][1] = None", "['state'][1] must be a dict"),
        ("s['state'][1]['count'] = 0", "['count'] must be an integer, 1 or more, but is 0"),
        ("s['state'][1]['average'] = [1.0] * 3", "must be a tensor"),
        ("s['state'][1]['average'] = torch.ones(3).long()", "is torch.int64"),
        ("s['state'][1]['average'] = torch.ones(3, device='meta')", "has no data"),
        *[(f"del s['state'][2][{key!r}]", f"lacks {key!r}") for key in ("average", "count")],
        *[
            (f"del s['param_groups'][0][{key!r}]", f"lacks {key!r}")
            for key in NTASGD(parameters()).state_dict()["param_groups"][0]
        ],
    ],
)
def test_ntasgd_refuses(damage, cause):
    assert_refused(ntasgd, damage, cause)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        *[(f"s['steps'] = {x}", "['steps'] must be an integer") for x in (-3, 0, 2.5, True, None)],
        ("s['weights'] = []", "no weight above 0"),
        ("s['weights'] = [0.0, 0.0]", "no weight above 0"),
        ("s['weights'] = [1.0] * 4", "has 4 mini-batches, for a window of 3"),
        ("s['weights'][1] = torch.inf", "['weights'][1] must be finite"),
        ("s['weights'] = '11'", "must be a list"),
        ("s['sums'] = {}", "['sums'] is empty"),
        ("s['sums']['0'] = s['sums'].pop(0)", "the key '0'"),
        ("s['sums'][-1] = s['sums'].pop(2)", "the key -1"),
        ("s['sums'][0] = s['sums'][1]", "shape (2,), but its gradient has (3,)"),
        ("s['optimizer'] = None", "['optimizer'] must be a dict"),
        ("s['optimizer']['state']['0'] = s['optimizer']['state'].pop(0)", "the key '0'"),
        ("del s['optimizer']['state'][0]['exp_avg']", "[0] lacks 'exp_avg'"),
        ("del s['optimizer']['state'][2]['exp_avg']", "[2] lacks 'exp_avg'"),
        ("del s['optimizer']['state'][2]['step']", "'step'"),
        ("s['optimizer']['state'][0]['exp_avg'] = torch.ones(1)", "its exp_avg has (1,)"),
        ("del s['optimizer']['param_groups'][0]['betas']", "lacks 'betas'"),
        ("s['optimizer']['param_groups'][0]['betas'] = 0.9", "Adam cannot step"),
        ("s['optimizer']['param_groups'][0]['lr'] = torch.nan", "['lr'] must be a number"),
        *[(f"del s[{key!r}]", f"lacks {key!r}") for key in accumulator(1).state_dict()],
    ],
)
def test_an_accumulator_refuses(damage, cause):
    assert_refused(accumulator, damage, cause)


@pytest.mark.parametrize("make", [ntasgd, accumulator])
def test_what_is_no_dict_is_refused(make):
    with pytest.raises(ValueError, match="must be a dict, but is 'run.pt'"):  # noqa: RUF043
        make(1).load_state_dict("run.pt")


@pytest.mark.parametrize(
    "name",
    "Adadelta Adafactor Adagrad Adam Adamax AdamW ASGD NAdam RAdam RMSprop Rprop SGD".split(),  # noqa: SIM905
)
def test_the_state_of_any_of_pytorchs_optimizers_is_accepted(name):
    source, target = (accumulator(steps, getattr(torch.optim, name)) for steps in (5, 1))
    target.load_state_dict(copy.deepcopy(source.state_dict()))
    assert_same(snapshot(s=target.state_dict()), snapshot(s=source.state_dict()), tolerance=0)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
        (torch.optim.AdamW, {"amsgrad": True, "fused": True}),
        (torch.optim.RMSprop, {"centered": True, "momentum": 0.5, "foreach": True}),
        (torch.optim.Muon, {}),
        (torch.optim.SparseAdam, {}),
    ],
)
def test_options_are_taken_from_the_state_and_loading_calls_no_step_hook(kind, options):
    weight = torch.ones(3, 1, requires_grad=True)
    source, target = (Accumulator(kind([("w", weight)], **each), 1) for each in (options, {}))
    weight.grad = weight.detach().to_sparse() if kind is torch.optim.SparseAdam else weight.detach()
    source.step()
    with register_optimizer_step_pre_hook(lambda *_: pytest.fail("a hook ran")):
        target.load_state_dict(source.state_dict())
    assert_same(snapshot(s=target.state_dict()), snapshot(s=source.state_dict()), tolerance=0)


def test_a_window_without_gradients_and_one_that_is_overfull_are_accepted():
    empty, target = accumulator(3), accumulator(1)
    empty.step(weight=2)
    target.load_state_dict(empty.state_dict())
    assert target.pending == 1

    overfull = accumulator(2, torch.optim.SGD)
    overfull.steps = 1
    target = copy.deepcopy(overfull)
    target.load_state_dict(overfull.state_dict())
    for optimizer in (overfull, target):
        optimizer.flush()
    assert_same(*(snapshot(p=each.param_groups) for each in (target, overfull)), tolerance=0)
