import contextlib
import copy
import doctest
import gc
import pickle
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call
from torch.nn.attention import SDPBackend, sdpa_kernel

import wholebatch as wb
from wholebatch import meta
from wholebatch.meta import MAML

LR = 0.1


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=["outside", "inside"])
def block(request):
    if request.param == "outside":
        return contextlib.nullcontext
    return lambda: wb.budget(micro_batch=3, strict=True, random="torch")


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def mlp():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4)).double()


def normalised():
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 4)).double()


def tied_weights():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).double()
    model[2].weight = model[0].weight
    return model


def parametrised():
    model = mlp()
    nn.utils.parametrizations.weight_norm(model[0])
    return model


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(4, 12)

    def attend(self, x):
        return F.scaled_dot_product_attention(*self.qkv(x).unsqueeze(1).chunk(3, -1)).squeeze(1)

    def forward(self, x):
        return self.attend(x)


class First(nn.Module):
    """Keeps the first result of a layer that takes its input `copies` times."""

    def __init__(self, layer, copies=1, **options):
        super().__init__()
        self.layer, self.copies, self.options = layer, copies, options

    def forward(self, x):
        return self.layer(*[x] * self.copies, **self.options)[0]


SEQUENCE_MODELS = {
    "sdpa": Attention,
    "multihead": lambda: First(
        nn.MultiheadAttention(4, 2, batch_first=True), 3, need_weights=False
    ),
    "encoder": lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True),
    "lstm": lambda: First(nn.LSTM(4, 2, 2, batch_first=True, bidirectional=True)),
    "gru": lambda: First(nn.GRU(4, 4, batch_first=True)),
    "rnn": lambda: First(nn.RNN(4, 4, batch_first=True, bias=False)),
}


def task(*middle, dtype=torch.float64, device="cpu"):
    return [
        tuple(torch.randn(rows, *middle, 4, dtype=dtype, device=device) for _ in "xy")
        for rows in (8, 7)
    ]


def mse(net, data):
    x, y = data
    return F.mse_loss(net(x), y)


def reference(model, data, *, loss=mse, only=None, rates=None, first_order=(False, False)):
    """Takes the outer gradient by hand, on a copy of the model, and returns the copy."""
    model = copy.deepcopy(model)
    params = dict(model.named_parameters())
    names = [n for n, p in params.items() if p.requires_grad and (only is None or n in only)]

    def net(*args, **kwargs):
        return functional_call(model, params, args, kwargs)

    with sdpa_kernel(SDPBackend.MATH):
        for constant in first_order:
            inputs = [params[name] for name in names]
            grads = torch.autograd.grad(
                loss(net, data[0]), inputs, create_graph=not constant, allow_unused=True
            )
            for name, grad in zip(names, grads, strict=True):
                if grad is not None:
                    params[name] = params[name] - (rates[name] if rates else LR) * grad
        loss(net, data[1]).backward()
    return model


def meta_step(maml, data, block, *, loss=mse, clone=None, adapt=({}, {})):
    with block():
        support, query = map(wb.split, data)
        learner = maml.clone(**(clone or {}))
        for options in adapt:
            learner.adapt(loss(learner, support), **options)
        loss(learner, query).backward()


def assert_close(actual, expected, tolerance=1e-10):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def assert_same_gradients(model, expected, tolerance=1e-10):
    grads = [{name: p.grad for name, p in m.named_parameters()} for m in (model, expected)]
    assert any(grad is not None for grad in grads[1].values())
    assert_close(*grads, tolerance)


@pytest.mark.parametrize("make", [mlp, normalised, tied_weights, parametrised])
def test_second_order_gradients_match_the_reference(block, make):
    model, data = make(), task()
    expected = reference(model, data)
    meta_step(MAML(model, LR), data, block)
    assert_same_gradients(model, expected)


def test_adapting_leaves_the_model_alone(block):
    model = mlp()
    before, objects = copy.deepcopy(model.state_dict()), list(map(id, model.parameters()))
    meta_step(MAML(model, LR), task(), block)
    assert list(map(id, model.parameters())) == objects
    assert_close(model.state_dict(), before, 0)


@pytest.mark.parametrize(
    ("default", "clone", "adapt", "effect"),
    [
        (True, None, (None, None), (True, True)),
        (False, True, (None, None), (True, True)),
        (True, False, (None, None), (False, False)),
        (False, None, (True, None), (True, False)),
        (True, None, (None, False), (True, False)),
    ],
)
def test_first_order_is_set_by_the_innermost_call(block, default, clone, adapt, effect):
    model, data = Attention().double(), task(5)
    expected = reference(model, data, first_order=effect)
    steps = [{"first_order": value} for value in adapt]
    meta_step(MAML(model, LR, default), data, block, clone={"first_order": clone}, adapt=steps)
    assert_same_gradients(model, expected)


def test_a_learner_can_be_cloned_and_adapted_further(block):
    model, data = mlp(), task()
    expected = reference(model, data)
    with block():
        support, query = map(wb.split, data)
        learner = MAML(model, LR)
        for _ in range(2):
            learner = learner.clone()
            learner.adapt(mse(learner, support))
        mse(learner, query).backward()
    assert_same_gradients(model, expected)


def test_a_module_used_twice_is_adapted_once(block):
    tied, data = tied_weights(), task()
    tied[2].bias = tied[0].bias
    expected = reference(tied, data)
    model = nn.Sequential(tied[0], nn.Tanh(), tied[0])
    meta_step(MAML(model, LR), data, block)
    assert_same_gradients(model, expected)


def test_adapt_only_changes_the_head_and_trains_everything(block):
    model, data = mlp(), task()
    expected = reference(model, data, only={"2.weight", "2.bias"})
    meta_step(MAML(model, LR, adapt_only=model[2].parameters()), data, block)
    assert_same_gradients(model, expected)


@pytest.mark.parametrize("first_order", [False, True])
@pytest.mark.parametrize("head_only", [False, True])
def test_learned_rates_get_gradients(block, first_order, head_only):
    model, data = mlp(), task()
    chosen = {n: p for n, p in model.named_parameters() if n.startswith("2") or not head_only}
    rates = {name: torch.full_like(p, LR, requires_grad=True) for name, p in chosen.items()}
    expected = reference(model, data, only=chosen, rates=rates, first_order=[first_order] * 2)
    maml = MAML(model, LR, first_order, adapt_only=chosen.values(), learn_lr=True)
    meta_step(maml, data, block)
    assert_same_gradients(model, expected)
    assert_close([r.grad for r in maml.learned_lrs], [r.grad for r in rates.values()])
    assert len(list(maml.parameters())) == 4 + len(rates)


def test_a_parameter_as_lr_is_one_learned_rate(block):
    model, data = mlp(), task()
    rate = nn.Parameter(torch.tensor(LR, dtype=torch.float64))
    expected = reference(model, data, rates=dict.fromkeys(model.state_dict(), rate))
    maml = MAML(model, nn.Parameter(rate.detach().clone()))
    meta_step(maml, data, block)
    assert_same_gradients(model, expected)
    assert_close(dict(maml.named_parameters())["lr"].grad, rate.grad)


@pytest.mark.parametrize("where", ["constructor", "clone", "adapt"])
@pytest.mark.parametrize("option", ["allow_nograd", "allow_unused"])
def test_frozen_and_unused_parameters_are_skipped_when_allowed(block, option, where):
    model, data = mlp(), task()
    if option == "allow_nograd":
        model[0].weight.requires_grad_(False)
    else:
        model.spare = nn.Parameter(torch.ones(2))
    expected = reference(model, data)
    given = {"constructor": {}, "clone": {}, "adapt": {}, where: {option: True}}
    maml = MAML(model, LR, **given["constructor"])
    meta_step(maml, data, block, clone=given["clone"], adapt=[given["adapt"]] * 2)
    assert_same_gradients(model, expected)


def test_a_frozen_parameter_is_named(block):
    model = mlp()
    model[0].bias.requires_grad_(False)
    with pytest.raises(RuntimeError, match=r"frozen '0\.bias'.*allow_nograd=True"):
        meta_step(MAML(model, LR), task(), block)


def test_an_unused_parameter_is_named(block):
    model = mlp()
    model.spare = nn.Parameter(torch.ones(2))
    with pytest.raises(RuntimeError, match=r"'spare'.*allow_unused=True"):
        meta_step(MAML(model, LR), task(), block)


def test_allow_unused_follows_allow_nograd():
    assert MAML(mlp(), LR, allow_nograd=True).allow_unused
    assert not MAML(mlp(), LR, allow_unused=False, allow_nograd=True).allow_unused


def test_learners_move_the_running_statistics_of_the_model(block):
    model, data = normalised(), task()
    expected = reference(model, data)
    meta_step(MAML(model, LR), data, block)
    assert model[1].num_batches_tracked == 3
    assert_close(dict(model.named_buffers()), dict(expected.named_buffers()))


@pytest.mark.parametrize("name", SEQUENCE_MODELS)
def test_attention_and_rnns_differentiate_twice(block, name):
    model, data = SEQUENCE_MODELS[name]().double(), task(3)
    expected = reference(model, data)
    meta_step(MAML(model, LR), data, block)
    assert_same_gradients(model, expected)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", ["multihead", "lstm"])
def test_single_precision_kernels_differentiate_twice(block, name, device):
    # oneDNN's LSTM and a GPU's fused attention do not take float64.
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    model, data = SEQUENCE_MODELS[name]().double(), task(3)
    expected = reference(model, data).to(device, torch.float32)
    data = [tuple(t.to(device, torch.float32) for t in pair) for pair in data]
    meta_step(MAML(model.to(device, torch.float32), LR), data, block)
    assert_same_gradients(model, expected, 1e-5)


@pytest.mark.parametrize("route", ["attend", "forward", "module"])
def test_methods_and_submodules_differentiate_twice(block, route):
    model, data = Attention().double(), task(3)
    expected = reference(model, data)
    meta_step(MAML(model, LR), data, block, loss=lambda net, d: mse(getattr(net, route), d))
    assert_same_gradients(model, expected)


def test_a_transformers_model_differentiates_twice(block):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        vocab_size=11, n_positions=8, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model = transformers.GPT2LMHeadModel(config).double().eval()
    data = [torch.randint(11, (rows, 5)) for rows in (8, 7)]

    def loss(net, tokens):
        return F.cross_entropy(net(tokens[:, :-1]).logits.flatten(0, 1), tokens[:, 1:].flatten())

    expected = reference(model, data, loss=loss)
    meta_step(MAML(model, LR), data, block, loss=loss)
    assert_same_gradients(model, expected)


def test_rnns_run_without_cudnn_and_other_layers_with_it():
    model, seen = SEQUENCE_MODELS["gru"]().double(), []
    for module in model.modules():
        module.register_forward_hook(lambda *_: seen.append(torch.backends.cudnn.enabled))
    MAML(model, LR).clone()(task(3)[0][0])
    assert seen == [False, True]


def test_kernel_choices_are_restored_after_an_interrupt():
    def interrupt(*_):
        raise KeyboardInterrupt

    learner = MAML(SEQUENCE_MODELS["gru"]().double(), LR).clone()
    learner.layer.register_forward_pre_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        learner(task(3)[0][0])
    assert torch.backends.cudnn.enabled
    assert torch.backends.cuda.flash_sdp_enabled()


def test_a_kept_learner_works_after_the_block(block):
    model, (support, query) = mlp(), task()
    expected = copy.deepcopy(model)
    mse(expected, support).backward()
    torch.optim.SGD(expected.parameters(), LR).step()
    with block():
        learner = MAML(model, LR, first_order=True).clone()
        learner.adapt(mse(learner, wb.split(support)))
        wb.keep(learner)
    assert_close(learner(query[0]), expected(query[0]))


def test_a_method_stored_on_the_instance_uses_the_fast_weights(block):
    model, data = Attention().double(), task(3)
    expected = reference(model, data)
    model.forward = types.MethodType(Attention.attend, model)
    meta_step(MAML(model, LR).clone(), data, block)
    assert_same_gradients(model, expected)


@pytest.mark.parametrize("name", ["sdpa", "lstm"])
def test_a_learner_dies_with_its_last_reference(block, name, no_collector):
    model = SEQUENCE_MODELS[name]().double()
    model.forward = types.MethodType(type(model).forward, model)
    with block():
        support = wb.split(task(3)[0])
        learner = MAML(model, LR, learn_lr=True).clone()
        learner.adapt(mse(learner, support))
        mse(learner, support).backward()
        refs = list(map(weakref.ref, [*learner.modules(), *learner.module.parameters()]))
        del learner
        assert all(ref() is None for ref in refs)


def test_a_clone_copies_only_what_it_adapts():
    model = normalised()
    learner = MAML(model, LR, adapt_only=model[3].parameters()).clone()
    assert learner.module[0].weight is model[0].weight
    assert learner.module[1].running_mean is model[1].running_mean
    assert learner.module[3].weight is not model[3].weight


def test_a_clone_made_under_no_grad_can_adapt(block):
    model, data = mlp(), task()
    expected = reference(model, data)
    with torch.no_grad():
        learner = MAML(model, LR).clone()
    meta_step(learner, data, block)
    assert_same_gradients(model, expected)


def test_hooks_and_modes_of_a_learner_are_its_own():
    model, calls = mlp(), []
    learner = MAML(model, LR).clone().eval()
    learner.module.register_forward_hook(lambda *_: calls.append(1))
    model(task()[0][0])
    assert model.training
    assert not calls


def test_attributes_pass_through_to_the_model():
    model = SEQUENCE_MODELS["multihead"]()
    learner = MAML(model, LR).clone()
    assert learner.copies == 3
    assert learner.layer is learner.module.layer
    with pytest.raises(AttributeError, match="absent"):
        _ = learner.absent


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copied_wrapper_keeps_its_options(block, duplicate):
    model, data = mlp(), task()
    expected = reference(model, data, only={"2.bias"})
    maml = duplicate(MAML(model, LR, adapt_only=[model[2].bias], learn_lr=True))
    meta_step(maml, data, block)
    assert_same_gradients(maml.module, expected)


def test_a_pickled_learner_stands_alone():
    learner, x = MAML(nn.GRU(4, 4).double(), LR).clone(), task(3)[0][0]
    expected = learner(x)
    learner = pickle.loads(pickle.dumps(learner))
    assert_close(learner(x), expected)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"model": torch.tanh}, TypeError, "torch.nn.Module"),
        ({"lr": "0.1"}, TypeError, "a number"),
        ({"lr": -0.1}, ValueError, "at least 0"),
        ({"lr": float("nan")}, ValueError, "finite"),
        ({"lr": torch.ones(2)}, ValueError, "learn_lr=True"),
        ({"adapt_only": []}, ValueError, "own parameters"),
        ({"adapt_only": ["0.weight"]}, ValueError, "own parameters"),
        ({"adapt_only": nn.Linear(1, 1)}, ValueError, "own parameters"),
        ({"adapt_only": [torch.ones(1)]}, ValueError, "own parameters"),
    ],
)
def test_bad_arguments_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        MAML(**{"model": mlp(), "lr": LR, **options})


def test_a_compiled_model_is_refused():
    with pytest.raises(TypeError, match="compiled"):
        MAML(torch.compile(mlp(), backend="eager"), LR)


@pytest.mark.parametrize(
    ("loss", "error", "message"),
    [
        (1.0, TypeError, "expected a tensor"),
        (torch.ones(3, requires_grad=True), ValueError, r"scalar loss.*\(3,\)"),
        (torch.ones(()), RuntimeError, "no_grad"),
    ],
)
def test_bad_losses_are_refused(loss, error, message):
    with pytest.raises(error, match=message):
        MAML(mlp(), LR).clone().adapt(loss)


def test_adapting_without_cloning_is_refused():
    maml = MAML(mlp(), LR)
    with pytest.raises(RuntimeError, match=r"maml\.clone\(\)"):
        maml.adapt(mse(maml, task()[0]))


def test_the_docstring_example_runs():
    result = doctest.testmod(meta)
    assert result.attempted
    assert not result.failed
