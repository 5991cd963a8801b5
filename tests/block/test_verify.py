"""`verify` passes exact steps, names what differs in others, and leaves no trace."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wholebatch as wb
from support import assert_same, snapshot

pytestmark = pytest.mark.filterwarnings("error:wholebatch.verify")


@pytest.fixture
def model(device):
    layers = nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.3), nn.Linear(16, 3)
    return nn.Sequential(*layers).to(device)


@pytest.fixture
def batch(device):
    return torch.randn(20, 6, device=device), torch.randint(3, (20,), device=device)


def in_block():
    return torch._C._len_torch_dispatch_stack() > 0


def training(model, in_a_block=lambda: None):
    """A step, with a planted fault that happens only in a block."""

    def step(x, y):
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        if in_block():
            with torch.no_grad():
                in_a_block()
        return {"loss": loss}

    return step


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_an_exact_step_passes_and_gives_the_report(dtype, model, batch):
    x, y = batch
    report = wb.verify(training(model.to(dtype)), x.to(dtype), y, model=model, micro_batch=3)
    assert {sweep.micro_batch for sweep in report.sweeps} == {3}


def test_without_a_limit_the_batch_is_still_cut(model, batch):
    report = wb.verify(training(model), *batch, model=model)
    assert {sweep.micro_batch for sweep in report.sweeps} == {7}


def test_the_options_are_those_of_wrap(model, batch):
    def step(scale, x):
        return (model(x.t()) * scale).sum().item()

    report = wb.verify(
        step, batch[0][0, :3], batch[0].t(), model=model, in_dims=(None, 1), memory="1MB"
    )
    assert report.budget_bytes == 10**6
    assert {sweep.rows for sweep in report.sweeps} == {20}


def test_autocast_sets_the_tolerance_although_the_gradients_are_float32(model, batch, device):
    def step(x, y):
        with torch.autocast(device.type, torch.bfloat16):
            loss = F.cross_entropy(model(x), y)
        loss.backward()

    wb.verify(step, *batch, model=model, micro_batch=3)


def test_a_difference_that_rounding_may_explain_gets_a_warning_and_float64_settles_it(device):
    def stage():
        return nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()

    def step(x):
        model(x).square().mean().backward()
        if in_block():
            model[0].weight.grad.mul_(1.0001)

    model = nn.Sequential(*(layer for _ in range(20) for layer in stage())).to(device)
    x = torch.randn(16, 8, 12, 12, device=device)
    with pytest.warns(UserWarning, match=r"model\.0\.weight\.grad differs.* could hide one"):
        wb.verify(step, x, model=model)
    with pytest.raises(AssertionError, match=r"model\.0\.weight\.grad differs: it is 1\.0e-04"):
        wb.verify(step, x.double(), model=model.double())


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda m: m[4].weight.grad.mul_(1.001), r"model\.4\.weight\.grad differs: .* 1\.0e-03"),
        (lambda m: m[1].running_var.mul_(1.001), r"model\.1\.running_var differs"),
        (lambda m: m[1].num_batches_tracked.add_(1), r"model\.1\.num_batches_tracked differs"),
        (lambda m: m[0].weight.add_(0.001), r"model\.0\.weight differs"),
        (lambda m: m[0].bias.grad.add_(0.001), r"model\.0\.bias\.grad differs"),
        (lambda m: m[4].bias.grad[0].fill_(torch.nan), r"model\.4\.bias\.grad differs: its NaNs"),
        (lambda m: m[4].zero_grad(), r"weight\.grad differs: it is None in a block.* 1 more"),
    ],
)
def test_the_first_tensor_that_differs_is_named(fault, message, model, batch):
    before = snapshot(model=model)
    with pytest.raises(AssertionError, match=message):
        wb.verify(training(model, lambda: fault(model)), *batch, model=model)
    assert_same(snapshot(model=model), before, tolerance=0)


def test_a_gradient_is_compared_although_the_step_clears_it(model, batch):
    optimizer = torch.optim.Adam(model.parameters(), 1e-6)

    def step(x, y):
        training(model, lambda: model[4].weight.grad.mul_(2))(x, y)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)

    with pytest.raises(AssertionError, match=r"model\.4\.weight\.grad differs"):
        wb.verify(step, *batch, model=model)


def test_a_result_is_named_by_its_path(model, batch):
    def step(x):
        return {"logits": model(x), "scores": [0.5, 1.001 if in_block() else 1.0]}

    with pytest.raises(AssertionError, match=r"result\['scores'\]\[1\] differs"):
        wb.verify(step, batch[0], model=model)


def test_the_gradient_of_an_argument_is_compared(model, batch):
    x = batch[0].requires_grad_()
    with pytest.raises(AssertionError, match=r"args\[0\]\.grad differs"):
        wb.verify(training(model, lambda: x.grad.neg_()), *batch, model=model)
    assert x.grad is None


def test_float64_shows_faults_that_float32_would_hide(model, batch):
    step = training(model.double(), lambda: model[4].weight.grad.mul_(1 + 1e-8))
    with pytest.raises(AssertionError, match=r"1\.0e-08"):
        wb.verify(step, batch[0].double(), batch[1], model=model)


@pytest.mark.parametrize("seed", range(10))
def test_a_gradient_that_is_zero_in_theory_is_no_difference(seed, device):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(8, 2), nn.BatchNorm1d(2), nn.Softplus()).to(device)
    optimizer = torch.optim.Adam(model.parameters())
    x = torch.randn(100, 8, device=device)
    wb.verify(lambda x: (model(x).mean().backward(), optimizer.step()), x, model=model)


def test_equal_nans_are_no_difference(model, batch):
    wb.verify(training(model), batch[0], torch.full_like(batch[1], -100), model=model)


def test_a_step_that_does_not_repeat_itself_is_not_passed_as_rounding(model, batch):
    calls = itertools.count(1)
    with pytest.raises(AssertionError, match="does not repeat itself"):
        wb.verify(
            lambda x: (model(x).square().sum() * next(calls)).backward(), batch[0], model=model
        )


@pytest.mark.parametrize("warm", [False, True], ids=["new-optimizer", "used-optimizer"])
def test_all_state_is_as_it_was(warm, model, batch):
    numpy = pytest.importorskip("numpy")
    optimizer = torch.optim.Adam(model.parameters())
    model.register_buffer("average", torch.zeros_like(batch[0][0]))

    def step(x, y):
        model.average = model.average + x.mul_(1 + random.random() + numpy.random.rand()).mean(0)
        model[4].weight.data = model[4].weight.data * 0.9
        training(model)(x, y)
        optimizer.step()

    def state():
        draws = torch.get_rng_state(), hash(random.getstate()), numpy.random.get_state()[2]
        tensors = [*model.buffers(), *model.parameters(), *(p.grad for p in model.parameters())]
        places = [(id(t), t is not None and t.data_ptr()) for t in tensors]
        return snapshot(m=model, b=batch, o=optimizer.state_dict(), draws=draws, places=places)

    if warm:
        step(*batch)
    before = state()
    wb.verify(step, *batch, model=model)
    assert_same(state(), before, tolerance=0)


def test_state_is_restored_when_the_block_raises(model, batch):
    before = snapshot(model=model)
    with pytest.raises(wb.BudgetError):
        wb.verify(training(model), *batch, model=model, memory=1000)
    assert_same(snapshot(model=model), before, tolerance=0)


def test_the_model_may_be_a_tree_of_modules_and_tensors(model, batch, device):
    table = nn.Embedding(3, 3, sparse=True).to(device)
    scale = torch.ones((), requires_grad=True, device=device)

    def step(x, y):
        (model(x) * table(y) * scale).square().mean().backward()

    wb.verify(step, *batch, model={"net": model, "rest": (table, scale)})
    assert table.weight.grad is None
    assert scale.grad is None


def test_an_optimizer_may_not_update_what_could_not_be_restored(model, batch):
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    before = model[0].weight.clone()
    with pytest.raises(ValueError, match="not in `model`"):
        wb.verify(lambda x, y: (training(model)(x, y), optimizer.step()), *batch, model=model[4])
    assert torch.equal(model[0].weight, before)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"model": None}, TypeError, "must be a module"),
        ({"model": nn.LazyLinear(3)}, ValueError, "Call it once first"),
        ({"random": "counter"}, ValueError, "Leave out"),
        ({"enabled": False}, ValueError, "Leave out"),
        ({"memory": "lots"}, ValueError, "lots"),
    ],
)
def test_bad_arguments_are_refused_before_the_step_runs(options, error, message, model, batch):
    with pytest.raises(error, match=message):
        wb.verify(lambda *_: pytest.fail("the step ran"), *batch, **{"model": model} | options)
