"""Functions that follow the data pointers of their operands work, and run once."""

import contextlib

import pytest
import torch
from torch import nn
from torch.overrides import handle_torch_function, has_torch_function

import wholebatch as wb
from support import assert_exact, needs, run_step

pytestmark = pytest.mark.usefixtures("float64")

CALLS = []


def scale_and_trim(h, lengths):
    CALLS.append(None)
    h.mul_(2)
    return h[:, : max(lengths.tolist())] * float(h.detach().abs().max().cpu().numpy())


def overridable(h, lengths):
    if has_torch_function((h, lengths)):
        return handle_torch_function(overridable, (h, lengths), h, lengths)
    return scale_and_trim(h, lengths)


LIBRARY = torch.library.Library("pointers", "DEF")
for name, key in (("composite", "CompositeImplicitAutograd"), ("on_autograd", "Autograd")):
    LIBRARY.define(f"{name}(Tensor(a!) h, Tensor lengths) -> Tensor")
    LIBRARY.impl(name, scale_and_trim, key)

FOREIGN = {
    "composite": torch.ops.pointers.composite,
    "overload": torch.ops.pointers.composite.default,
    "autograd kernel": torch.ops.pointers.on_autograd,
    "overridable": overridable,
}


@pytest.fixture
def model(device):
    return nn.Linear(4, 6).to(device)


@pytest.fixture
def x(device):
    return torch.randn(9, 4, device=device)


@needs("torch", "2.13", "a function mode cannot follow foreign code")
@pytest.mark.parametrize("function", FOREIGN.values(), ids=FOREIGN)
def test_foreign_code_that_reads_data_runs_once(function, model, x):
    def step(model, x):
        function(model(wb.split(x)), (x > 0).sum(1)).square().sum().backward()

    CALLS.clear()
    report = assert_exact(step, model, x, micro_batch=2)
    assert len(CALLS) == 2  # Without and with a block.
    assert not report.whole_ops


def test_a_composite_that_cannot_be_followed_runs_whole(model, x):
    """Under another function mode it is as opaque as one written in C++."""

    def step(model, x):
        hidden = model(wb.split(x))
        earlier = hidden + 1
        trimmed = torch.ops.pointers.composite(hidden, (x > 0).sum(1))
        (trimmed.square().sum() + earlier.square().sum()).backward()

    CALLS.clear()
    with torch.overrides.BaseTorchFunctionMode():
        report = assert_exact(step, model, x, micro_batch=2)
    assert len(CALLS) == 2
    assert report.whole_ops


def assigned(h, index, value):
    h = h.clone()
    h[index] = value
    return h


def count(h):
    return (h.detach() > 0).sum() % 3 + 1


def packed(h, layer):
    sizes = (torch.tensor([4, 3, 2], device="cpu") + 0 * count(h).cpu()).contiguous()
    torch.manual_seed(0)
    sequence = nn.utils.rnn.PackedSequence(h, sizes)
    return nn.utils.rnn.pad_packed_sequence(layer(6, 3).to(h.device)(sequence)[0])[0]


USES = {
    "mask and mean": lambda h: assigned(h, h < 0, h.mean()),
    "mask and one element": lambda h: assigned(h, h < 0, h.mean().view(1)),
    "mask of rows": lambda h: assigned(h, h[:, 0] < 0, h.mean()),
    "mask of columns": lambda h: assigned(h, (slice(None), h[0] < 0), h.mean()),
    "mask and row": lambda h: assigned(h, h[:, 0] < 0, h.mean(0)),
    "index_put": lambda h: h.index_put((h < 0,), h.mean()),
    "masked_fill": lambda h: h.masked_fill(h < 0, h.mean()),
    "assigned index": lambda h: assigned(h, count(h), h.mean()),
    "one element": lambda h: assigned(h, (0, 1), h.mean()),
    "a constant": lambda h: assigned(h, (0, 1), h.new_tensor(2.0)),
    "a row": lambda h: assigned(h, 0, h.mean()),
    "a slice": lambda h: assigned(h, slice(2, 5), h.mean()),
    "a real target": lambda h: assigned(torch.ones(3, 2, device=h.device), [0, 2], h.mean()),
    "listed index": lambda h: h[:, [count(h), 0]],
    "assigned listed index": lambda h: assigned(h, (slice(None), [count(h), 0]), h.mean()),
    "slice": lambda h: h[count(h) :, : count(h)],
    "tensor": lambda h: h * torch.tensor([h.detach().mean(), count(h)]).sum(),
    "as_tensor": lambda h: h * torch.as_tensor(data=[[count(h)], [count(h) + 1]]).sum(),
    "new_tensor": lambda h: h * h.new_tensor((count(h), 2)).sum(),
    "legacy constructor": lambda h: h * torch.LongTensor([count(h), 2]).sum(),
    "legacy float constructor": lambda h: h * torch.Tensor([h.detach().mean(), 2]).sum(),
    "tensor_split": lambda h: h.tensor_split(count(h).cpu().view(1), 1)[1],
    "tensor_split operator": lambda h: torch.ops.aten.tensor_split(h, count(h).cpu().view(1))[1],
    "tensordot": lambda h: torch.tensordot(h, h, (count(h) > 0).long().expand(2, 1)),
    "narrow": lambda h: h.narrow(1, count(h), 2),
    "view": lambda h: h.view(count(h), -1),
    "lstm": lambda h: packed(h, nn.LSTM),
    "gru": lambda h: packed(h, nn.GRU),
    "rnn": lambda h: packed(h, nn.RNN),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_pending_tensors_serve_as_masks_sizes_and_list_items(use, model, x):
    def step(model, x):
        use(model(wb.split(x))).square().sum().backward()

    assert_exact(step, model, x, micro_batch=2)


def test_an_error_that_mentions_pending_data_is_only_an_error(x):
    def fail(h):
        if has_torch_function((h,)):
            return handle_torch_function(fail, (h,), h)
        CALLS.append(None)
        raise RuntimeError("data is pending")

    CALLS.clear()
    with contextlib.suppress(RuntimeError):
        run_step(lambda x: fail(wb.split(x) + 1), x)
    assert len(CALLS) == 1
