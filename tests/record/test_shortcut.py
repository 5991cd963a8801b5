"""Calls on plain tensors are recorded without going through Python. See Note [Shortcut]."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import wholebatch as wb
from support import assert_exact
from wholebatch import _modes

pytestmark = pytest.mark.usefixtures("float64")


class Listener(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.heard = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.heard.append(func)
        return func(*args, **(kwargs or {}))


def step(model, x):
    model(wb.split(x)).tanh().sum().backward()


def test_a_plain_step_does_not_reach_the_python_mode(monkeypatch):
    heard, dispatch = set(), _modes.DispatchMode.__torch_dispatch__

    def listen(mode, func, *args, **kwargs):
        heard.add(func)
        return dispatch(mode, func, *args, **kwargs)

    monkeypatch.setattr(_modes.DispatchMode, "__torch_dispatch__", listen)
    assert_exact(step, nn.Linear(4, 3), torch.randn(8, 4), micro_batch=3)
    assert heard == {torch.ops.aten.detach.default}  # Autograd hands it to Python by itself.


def test_a_mode_in_the_block_hears_what_it_hears_outside():
    listeners = []

    def heard_step(model, x):
        x = wb.split(x)
        with Listener() as listener:
            loss = model(x).tanh().sum()
        listeners.append(listener)
        loss.backward()

    assert_exact(heard_step, nn.Linear(4, 3), torch.randn(8, 4), micro_batch=3)
    assert torch.ops.aten.tanh.default in listeners[0].heard
    assert listeners[1].heard == listeners[0].heard
