"""learn2learn and higher, as published, give the same gradients inside a block as outside."""

import copy
import importlib
import sys
import types
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wholebatch as wb
from wholebatch.meta import MAML

LEARN2LEARN = Path(sys.prefix, "share", "learn2learn-0.2.0", "learn2learn")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def l2l():
    if not LEARN2LEARN.is_dir():
        pytest.skip("run tools/fetch_learn2learn.py first")
    # Empty packages take the place of two `__init__` files, which import the Cython extensions.
    for name, folder in [("learn2learn", "."), ("learn2learn.algorithms", "algorithms")]:
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(LEARN2LEARN / folder)]
    yield types.SimpleNamespace(
        MAML=importlib.import_module("learn2learn.algorithms.maml").MAML,
        MetaSGD=importlib.import_module("learn2learn.algorithms.meta_sgd").MetaSGD,
    )
    for name in [name for name in sys.modules if name.partition(".")[0] == "learn2learn"]:
        del sys.modules[name]


@pytest.fixture(scope="module")
def higher():
    return pytest.importorskip("higher")


def mlp():
    return nn.Sequential(nn.Flatten(), nn.Linear(16, 6), nn.Tanh(), nn.Linear(6, 3)).double()


def convnet():
    layers = nn.Conv2d(1, 2, 3, bias=False), nn.BatchNorm2d(2), nn.Tanh()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(8, 3)).double()


def task():
    return [(torch.randn(n, 1, 4, 4, dtype=torch.float64), torch.randint(3, (n,))) for n in (8, 7)]


def cross_entropy(net, data):
    x, y = wb.split(data)
    return F.cross_entropy(net(x), y)


def clone_and_adapt(maml, support, query):
    learner = maml.clone()
    for _ in range(2):
        learner.adapt(cross_entropy(learner, support))
    loss = cross_entropy(learner, query)
    loss.backward()
    return loss


def block():
    return wb.budget(micro_batch=3, strict=True, random="torch")


def outcome(model, loss):
    grads = {name: p.grad for name, p in model.named_parameters()}
    assert any(grad is not None for grad in grads.values())
    return {"loss": loss, "grads": grads, "state": model.state_dict()}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-10)


def assert_same_in_a_block(model, wrap, step):
    data, plain, blocked = task(), wrap(copy.deepcopy(model)), wrap(model)
    expected = outcome(plain, step(plain, *data))
    with block():
        loss = step(blocked, *data)
    assert_close(outcome(blocked, loss), expected)


@pytest.mark.parametrize("first_order", [False, True])
@pytest.mark.parametrize("make", [mlp, convnet])
def test_learn2learn_maml_works_in_a_block(l2l, make, first_order):
    assert_same_in_a_block(make(), lambda m: l2l.MAML(m, 0.1, first_order), clone_and_adapt)


def test_learn2learn_skips_frozen_parameters_in_a_block(l2l):
    model = mlp()
    model[1].weight.requires_grad_(False)
    assert_same_in_a_block(model, lambda m: l2l.MAML(m, 0.1, allow_nograd=True), clone_and_adapt)


def test_learn2learn_meta_sgd_works_in_a_block(l2l):
    assert_same_in_a_block(mlp(), lambda m: l2l.MetaSGD(m, 0.1), clone_and_adapt)


@pytest.mark.parametrize("first_order", [False, True])
def test_our_maml_agrees_with_learn2learn_buffers_included(l2l, first_order):
    model, data = convnet(), task()
    theirs = l2l.MAML(copy.deepcopy(model), 0.1, first_order)
    ours = MAML(model, 0.1, first_order)
    expected = outcome(theirs, clone_and_adapt(theirs, *data))
    assert_close(outcome(ours, clone_and_adapt(ours, *data)), expected)


@pytest.mark.parametrize(
    "optimizer",
    [
        pytest.param(lambda params: torch.optim.SGD(params, 0.1), id="sgd"),
        pytest.param(lambda params: torch.optim.SGD(params, 0.1, momentum=0.9), id="momentum"),
        pytest.param(lambda params: torch.optim.Adam(params, 0.01, eps=1e-3), id="adam"),
    ],
)
@pytest.mark.parametrize("make", [mlp, convnet])
def test_higher_innerloop_ctx_works_in_a_block(higher, make, optimizer):
    def step(model, support, query):
        inner = optimizer(model.parameters())
        with higher.innerloop_ctx(model, inner, copy_initial_weights=False) as (net, diffopt):
            for _ in range(2):
                diffopt.step(cross_entropy(net, support))
            loss = cross_entropy(net, query)
            loss.backward()
        return loss

    assert_same_in_a_block(make(), lambda model: model, step)
