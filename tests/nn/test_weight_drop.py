"""Weight drop equals the plain layer with masked weights, and leaves that layer as it was."""

import copy
import doctest
import pickle
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import wholebatch as wb
from support import assert_exact, assert_same, snapshot
from wholebatch.nn import WeightDrop


def flattened(rnn):
    """Lays the weights out as cuDNN does: all matrices, then all biases or the room for them."""
    params = sorted(rnn.parameters(), key=lambda param: -param.dim())
    buffer, start = torch.zeros(sum(param.numel() for param in params) + 24), 0
    for param in params:
        param.data = buffer[start : start + param.numel()].view_as(param).copy_(param.data)
        start += param.numel()
    return rnn


LAYERS = {
    "lstm": lambda: (nn.LSTM(4, 3), ["weight_hh_l0"]),
    "deep": lambda: (
        nn.LSTM(4, 3, 2, bidirectional=True),
        ["weight_hh_l1_reverse", "weight_ih_l0"],
    ),
    "flat": lambda: (flattened(nn.LSTM(4, 3, 2)), ["weight_hh_l0", "weight_hh_l1"]),
    "flat, no bias": lambda: (flattened(nn.GRU(4, 3, bias=False)), ["weight_hh_l0"]),
    "linear": lambda: (nn.Linear(4, 3), ["weight"]),
    "nested": lambda: (nn.Sequential(nn.Linear(4, 4), nn.RNN(4, 3)), ["1.weight_hh_l0", "0.bias"]),
}
each_layer = pytest.mark.parametrize("layer", LAYERS)


def loss_of(module, x):
    output = module(x)
    return (output[0] if isinstance(output, tuple) else output).square().mean()


@each_layer
def test_output_and_gradient_are_those_of_one_mask_for_the_whole_batch(float64, layer):
    module, names = LAYERS[layer]()
    plain, x = copy.deepcopy(module), torch.randn(5, 6, 4)
    dropped = WeightDrop(module, names, 0.25)
    torch.manual_seed(1)
    (loss := loss_of(dropped, x)).backward()

    torch.manual_seed(1)
    masks = {name: F.dropout(torch.ones_like(plain.get_parameter(name)), 0.25) for name in names}
    for name, mask in masks.items():
        plain.get_parameter(name).data *= mask
    (expected := loss_of(plain, x)).backward()
    torch.testing.assert_close(loss, expected)
    for name, param in module.named_parameters():
        torch.testing.assert_close(param.grad, plain.get_parameter(name).grad * masks.get(name, 1))
    assert loss_of(dropped, x) != loss


@each_layer
def test_the_module_keeps_its_parameters_and_nothing_else(layer):
    module, names = LAYERS[layer]()
    params, before, x = list(module.parameters()), snapshot(module=module), torch.randn(5, 6, 4)
    expected = loss_of(module, x)
    dropped = WeightDrop(module, names, 0.5)
    loss_of(dropped, x)
    with pytest.raises(RuntimeError):
        dropped(torch.randn(5, 6, 7))
    assert list(map(id, dropped.parameters())) == list(map(id, params))
    assert list(dropped.state_dict()) == [f"module.{name}" for name in module.state_dict()]
    assert_same(snapshot(module=module), before, tolerance=0)
    assert loss_of(module, x) == loss_of(dropped.eval(), x) == expected


def test_the_masked_weight_dies_with_the_output():
    dropped, seen = WeightDrop(nn.LSTM(4, 3), "weight_hh_l0", 0.5), []
    dropped.module.register_forward_pre_hook(lambda m, _: seen.append(weakref.ref(m.weight_hh_l0)))
    dropped(torch.randn(5, 6, 4))
    assert seen[0]() is None


@each_layer
def test_copies_made_in_mid_training_are_equal_and_independent(layer):
    dropped, x = WeightDrop(*LAYERS[layer](), 0.5), torch.randn(5, 6, 4)
    loss_of(dropped, x)
    loaded = WeightDrop(*LAYERS[layer](), 0.5)
    loaded.load_state_dict(dropped.state_dict())
    outcomes = []
    for twin in (loaded, copy.deepcopy(dropped), pickle.loads(pickle.dumps(dropped)), dropped):
        assert all(param.grad is None for param in twin.parameters())
        torch.manual_seed(1)
        loss_of(twin, x).backward()
        outcomes.append(snapshot(twin=twin))
        assert_same(outcomes[-1], outcomes[0], tolerance=0)


@pytest.mark.parametrize("layer", ["lstm", "flat, no bias"])
def test_second_derivatives_match_finite_differences(float64, layer):
    dropped, x = WeightDrop(*LAYERS[layer](), 0.5), torch.randn(3, 2, 4)

    def loss(*_params):  # The checker moves the parameters in place.
        torch.manual_seed(1)
        return loss_of(dropped, x)

    assert torch.autograd.gradgradcheck(loss, tuple(dropped.parameters()), fast_mode=True)


@pytest.mark.parametrize("layer", ["flat", "flat, no bias"])
def test_flat_weights_reach_the_kernel_at_the_same_offsets_of_one_buffer(layer):
    module, names = LAYERS[layer]()
    raw, seen = list(module.parameters()), []
    module.register_forward_hook(lambda module, *_: seen.extend(module._flat_weights))
    WeightDrop(module, names, 0.5)(torch.randn(5, 6, 4))
    assert [w.storage_offset() for w in seen] == [w.storage_offset() for w in raw]
    assert len({w.untyped_storage().data_ptr() for w in seen}) == 1
    buffer = torch.empty(0).set_(seen[0].untyped_storage())
    assert buffer.nbytes == raw[0].untyped_storage().nbytes()
    assert not buffer[-24:].any()


def test_it_takes_packed_sequences_and_keywords_and_draws_no_warning(device):
    dropped = copy.deepcopy(WeightDrop(nn.LSTM(4, 3, device=device), ["weight_hh_l0"], 0.5))
    x, state = torch.randn(5, 2, 4, device=device), (torch.ones(1, 2, 3, device=device),) * 2
    with warnings.catch_warnings(action="error"):
        torch.manual_seed(1)
        packed, _ = dropped(pack_padded_sequence(x, [5, 5]), hx=state)
        torch.manual_seed(1)
        torch.testing.assert_close(packed.data, dropped(x, state)[0].flatten(0, 1))
        dropped.eval()(x)


@each_layer
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_a_block_draws_the_same_mask_for_every_micro_batch(layer, dtype):
    torch.set_default_dtype(dtype)
    outcomes = []
    for options in ({"enabled": False}, {"micro_batch": 3, "strict": True}):
        torch.manual_seed(0)  # A deep copy would lose the flat layout.
        dropped, x = WeightDrop(*LAYERS[layer](), 0.5), torch.randn(5, 7, 4)
        with wb.budget(**options) as run:
            loss_of(dropped, wb.split(x, dim=1)).backward()
        outcomes.append(snapshot(dropped=dropped))
    assert_same(*outcomes)
    assert run.report.sweeps[-1].micro_batch == 3


def test_second_order_maml_is_exact_in_a_block(float64):
    def step(maml, x):
        learner, x = maml.clone(), wb.split(x, dim=1)
        learner.adapt(loss_of(learner, x))
        loss_of(learner, x).backward()

    maml = wb.meta.MAML(WeightDrop(*LAYERS["lstm"](), 0.5), lr=0.5)
    assert_exact(step, maml, torch.randn(3, 7, 4), micro_batch=3, random="torch")


def test_a_layer_that_is_listed_twice_has_one_mask_and_keeps_its_parameter():
    layer, x = nn.Linear(4, 4), torch.randn(5, 4)
    weight = layer.weight
    dropped = WeightDrop(nn.Sequential(layer, layer), ["1.weight", "0.weight"])
    torch.manual_seed(1)
    output = dropped(x)
    torch.manual_seed(1)
    masked = F.dropout(weight)
    assert layer.weight is weight
    assert torch.equal(output, F.linear(F.linear(x, masked, layer.bias), masked, layer.bias))


def test_flat_weights_work_under_torch_func():
    dropped, x = WeightDrop(flattened(nn.GRU(4, 4)), "weight_hh_l0"), torch.randn(5, 6, 4)

    def loss(weights):
        torch.manual_seed(1)
        return torch.func.functional_call(dropped, weights, x)[0].sum()

    weights = dict(dropped.named_parameters())
    loss(weights).backward()
    expected = {name: weight.grad for name, weight in weights.items()}
    torch.testing.assert_close(torch.func.grad(loss)(weights), expected)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match=r"among \['weight_ih_l0', .* got \['weight_hh'\]"):
        WeightDrop(nn.LSTM(4, 3), ["weight_hh"], 0.5)
    with pytest.raises(ValueError, match="probability"):
        WeightDrop(nn.LSTM(4, 3), ["weight_hh_l0"], 1.5)
    with pytest.raises(TypeError, match="expected a module"):
        WeightDrop(nn.LSTM, ["weight_hh_l0"], 0.5)


def test_the_example_in_the_docstring_holds():
    failed, attempted = doctest.testmod(wb.nn)
    assert attempted > 0 and failed == 0
