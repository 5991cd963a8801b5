"""Ordinary training steps, and the edges of the batch."""

import io
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import wholebatch as wb
from support import assert_exact, assert_same, run_step, snapshot

pytestmark = pytest.mark.usefixtures("float64")


@pytest.fixture
def model(device, float64):
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3)).to(device)


@pytest.fixture
def batch(device, float64):
    return torch.randn(13, 6, device=device), torch.randint(3, (13,), device=device)


def classify(model, x, y, **options):
    x, y = wb.split((x, y))
    loss = F.cross_entropy(model(x), y, **options)
    loss.backward()
    return loss


@pytest.mark.parametrize("micro_batch", [1, 4, 12, 13, 100])
def test_a_short_last_micro_batch_has_its_true_weight(model, batch, micro_batch):
    report = assert_exact(classify, model, *batch, micro_batch=micro_batch, strict=True)
    assert max(sweep.micro_batch for sweep in report.sweeps) <= micro_batch


@pytest.mark.parametrize("ignored", [slice(0, 4), slice(4, 8), slice(12, 13), slice(None)])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_a_micro_batch_may_have_all_its_labels_ignored(model, batch, ignored, smoothing):
    x, y = batch
    y[ignored] = -100
    weight = torch.rand(3, device=x.device)

    def step(model):
        return classify(model, x, y, weight=weight, label_smoothing=smoothing)

    assert_exact(step, model, micro_batch=4)


@pytest.mark.parametrize("rows", [0, 1])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_batch_may_be_too_short_to_split(model, batch, rows, reduction):
    def step(model, x, y):
        return classify(model, x[:rows], y[:rows], reduction=reduction)

    assert_exact(step, model, *batch, micro_batch=1)


def test_labels_need_no_mark(model, batch):
    def step(model, x, y):
        F.cross_entropy(model(wb.split(x)), y).backward()

    assert_exact(step, model, *batch, micro_batch=4, strict=True)


def test_the_body_runs_once_and_sees_full_shapes(model, batch):
    shapes = []
    model[0].register_forward_hook(lambda _module, _args, out: shapes.append(tuple(out.shape)))
    with wb.budget(micro_batch=2):
        classify(model, *batch)
    assert shapes == [(13, 16)]


def test_a_parameter_that_is_not_used_has_no_gradient(model, batch):
    model.spare = nn.Parameter(torch.ones(3))
    model[0].bias.requires_grad_(False)
    assert_exact(classify, model, *batch, micro_batch=4)


def test_gradients_add_to_those_that_exist(model, batch):
    classify(model, *batch)
    expected = {path: 2 * p.grad for path, p in model.named_parameters()}
    held = {path: p.grad for path, p in model.named_parameters()}
    with wb.budget(micro_batch=4):
        classify(model, *batch)
    assert all(p.grad is held[path] for path, p in model.named_parameters())
    assert_same(held, expected)


def test_the_loss_and_the_logits_can_be_read_before_backward(model, batch):
    def step(model, x, y):
        logits = model(wb.split(x))
        loss = F.cross_entropy(logits, y)
        seen = loss.item(), f"{loss:.6f}", str(loss), str(logits), bool(loss > 0)
        loss.backward()
        return seen

    assert_exact(step, model, *batch, micro_batch=4)


@pytest.mark.parametrize("shape", [(2000,), (40, 50), (8, 7, 30), (3, 400)])
def test_a_long_tensor_prints_as_in_plain_pytorch(shape, device):
    def step(x):
        doubled = wb.split(x) * 2
        return str(doubled), str(doubled.transpose(0, -1)), str(nn.Parameter(doubled))

    assert_exact(step, torch.randn(shape, device=device), micro_batch=2)


def test_reading_the_loss_after_backward_costs_no_second_pass(model, batch):
    with wb.budget(micro_batch=4) as run:
        classify(model, *batch).item()
    assert run.report.recompute_ratio < 1.05


def test_the_input_gets_its_gradient(model, batch):
    x, y = batch
    assert_exact(classify, model, x.requires_grad_(), y, micro_batch=4, strict=True)


def test_a_gradient_penalty_differentiates_the_inputs_gradient(model, batch):
    def step(model, x):
        (slope,) = torch.autograd.grad(model(wb.split(x)).sum(), x, create_graph=True)
        (slope.norm(dim=1) - 1).square().mean().backward()

    assert_exact(step, model, batch[0].requires_grad_(), micro_batch=4, strict=True)


OPTIMIZERS = {
    "sgd": lambda params: torch.optim.SGD(params, 0.1, momentum=0.9, weight_decay=0.1),
    "adam": lambda params: torch.optim.Adam(params, 0.1, foreach=False),
    "foreach": lambda params: torch.optim.AdamW(params, 0.1, foreach=True),
    "fused": lambda params: torch.optim.AdamW(params, 0.1, fused=True),
}


@pytest.mark.parametrize("make_optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_clipping_and_the_optimizer_work_inside_the_block(model, batch, make_optimizer):
    def step(model, x, y):
        optimizer, norms = make_optimizer(model.parameters()), []
        for _ in range(3):
            optimizer.zero_grad()
            classify(model, x, y)
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
            optimizer.step()
        return norms, list(optimizer.state.values())

    assert_exact(step, model, *batch, micro_batch=4)


def test_an_optimizer_may_call_the_step_as_a_closure(model, batch):
    def step(model, x, y):
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)
        optimizer.step(lambda: optimizer.zero_grad() or classify(model, x, y))

    assert_exact(step, model, *batch, micro_batch=4)


def test_saving_a_buffer_stores_its_pending_write(batch):
    def step(norm, x):
        norm(wb.split(x))
        torch.save(norm.state_dict(), file := io.BytesIO())
        norm(x * 2)
        return torch.load(io.BytesIO(file.getvalue()))

    assert_exact(step, nn.BatchNorm1d(6, device=batch[0].device), batch[0], micro_batch=4)


def test_hooks_may_call_tolist(model, batch):
    def step(model, x, y):
        seen = []

        def watch(_module, _args, output):
            seen.append(output.sum(1).tolist())
            output.register_hook(lambda grad: seen.append(grad.tolist()))

        model[1].register_forward_hook(watch)
        model[0].weight.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.tolist()))
        classify(model, x, y)
        assert len(seen) == 3
        return seen

    assert_exact(step, model, *batch, micro_batch=4)


def test_a_backward_hook_may_keep_a_gradient(device):
    x, kept = torch.randn(4000, 1, device=device), []
    weight = torch.randn(1, 50, device=device, requires_grad=True)
    with wb.budget("3MiB"):
        hidden = wb.split(x) @ weight
        hidden.register_hook(lambda grad: kept.append(wb.keep(grad)))
        hidden.square().sum().backward()
    torch.testing.assert_close(kept[0], 2 * x @ weight)


@pytest.mark.cpu
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_a_loader_may_start_its_workers_inside_the_block(model, batch, device):
    def step(model, x, y):
        scale = torch.full((100_000,), 2.0)  # Large enough to wait, and the workers need it.

        def collate(rows):
            x, y = torch.utils.data.default_collate(rows)
            return x * scale[:6], y

        loader = DataLoader(
            TensorDataset(x, y),
            5,
            shuffle=True,
            num_workers=2,
            collate_fn=collate,
            multiprocessing_context="fork",
        )
        return [classify(model, x.to(device), y.to(device)) for x, y in loader]

    assert_exact(step, model, *(tensor.cpu() for tensor in batch), micro_batch=2)


def test_two_threads_may_have_a_block_each(model, batch):
    both_inside, results = threading.Barrier(2, timeout=60), {}

    def step(model, x, y, wait):
        logits = model(wb.split(x))
        wait()
        F.cross_entropy(logits, y).backward()
        wait()

    def work(micro_batch):
        results[micro_batch], _ = run_step(
            lambda model: step(model, *batch, both_inside.wait), model, micro_batch=micro_batch
        )

    threads = [threading.Thread(target=work, args=(rows,)) for rows in (2, 5)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    expected, _ = run_step(lambda model: step(model, *batch, lambda: None), model, enabled=False)
    assert_same(results[2], expected)
    assert_same(results[5], expected)


def test_one_budget_object_serves_step_after_step(model, batch):
    expected, _ = run_step(lambda m: [classify(m, *batch) for _ in range(3)], model, enabled=False)
    block, losses = wb.budget(micro_batch=4), []
    for _ in range(3):
        with block:
            losses.append(classify(model, *batch))
    assert_same(snapshot(result=losses, args=[model]), expected)


def test_first_order_fast_weights_can_be_differentiated_after_the_block(batch):
    def gradients(enabled):
        x = batch[0]
        weight = torch.ones(6, device=x.device, requires_grad=True)
        rate = torch.full((6,), 0.1, device=x.device, requires_grad=True)
        with wb.budget(micro_batch=4, enabled=enabled):
            (slope,) = torch.autograd.grad((wb.split(x) @ weight).tanh().mean(), weight)
            fast = weight - rate * slope
        (x @ fast).square().mean().backward()
        return snapshot(weight=weight, rate=rate)

    assert_same(gradients(enabled=True), gradients(enabled=False))


def test_a_disabled_block_is_plain_pytorch(model, batch):
    with wb.budget(1, enabled=False) as run:
        assert classify(model, *batch).data_ptr() != 0
    assert run.report is None
