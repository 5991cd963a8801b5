"""What a step costs on CUDA: memory by the allocator's own count, launches, waits and copies."""

import gc
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wholebatch as wb
from cuda_mock import counting

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
from gpu import WORKLOADS, Steps, peak_bytes

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore:wholebatch. under a budget")]
MIB = 1 << 20


@pytest.fixture(autouse=True)
def empty_device():
    yield
    gc.collect()
    torch.cuda.empty_cache()


def block(step, *args, **options):
    """Returns the report, and the peak by the allocator's count."""
    run = wb.budget(*args, **options)

    def body():
        with run:
            step()

    peak = peak_bytes(body)
    return run.report, peak


def convolution_step(side, rows=256):
    """PyTorch keeps cuDNN's algorithm for each shape, so each test has a side of its own."""
    model = nn.Sequential(nn.Conv2d(8, 32, 3), nn.ReLU(), nn.Conv2d(32, 8, 3))
    x = torch.randn(rows, 8, side, side)
    return lambda: model(wb.split(x)).square().mean().backward()


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_step_stays_in_its_budget_and_reports_its_peak(name):
    steps = Steps(WORKLOADS[name])
    peak = peak_bytes(steps.budgeted)
    assert peak <= steps.budget
    assert steps.report.peak_bytes == pytest.approx(peak, rel=0.02, abs=2 * MIB)
    assert steps.report.whole_ops == []


@pytest.mark.counts
@pytest.mark.parametrize("name", WORKLOADS)
def test_a_step_launches_and_waits_about_as_often_as_the_loop(name):
    steps = Steps(WORKLOADS[name])
    with counting() as ours:
        steps.budgeted()
    with counting() as loop:
        steps.loop()
    assert ours.launches <= 1.25 * loop.launches
    assert ours.waits <= loop.waits + 1


@pytest.mark.counts
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("draw", ["bernoulli_", "uniform_", "normal_", "exponential_"])
def test_a_draw_takes_two_launches_and_no_wait(draw, dtype):
    x = torch.ones(64, 4096, dtype=dtype)
    with counting() as counts, wb.budget(micro_batch=64) as run:
        wb.keep(getattr(torch.empty_like(wb.split(x)), draw)())
    assert run.report.counter_draws == 1
    assert counts.launches <= 2 and counts.waits == 0


@pytest.mark.counts
@pytest.mark.parametrize("major", ["8", "9"])
def test_the_kernel_that_draws_compiles(major):
    program = (
        "import torch, wholebatch, cuda_mock\n"
        "with cuda_mock.counting() as counts:\n"
        "    x = torch.empty(9, device='cuda')\n"
        "    torch.ops.wholebatch.draw_(x, 1, 2, 0, 1, [], False)\n"
        "print(torch.cuda.get_device_capability(), counts.modules, counts.launches)"
    )
    environment = os.environ | {"CUDA_MOCK_MAJOR": major}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert printed.strip() == f"({major}, 0) 1 1"


def test_attention_with_dropout_takes_memory_in_proportion_to_the_length():
    def peak(length):
        q = torch.randn(1, 8, length, 64, dtype=torch.bfloat16, requires_grad=True)

        def step():
            F.scaled_dot_product_attention(*[wb.split(q)] * 3, dropout_p=0.1).sum().backward()

        report, peak = block(step, "1GiB")
        assert report.counter_draws == 1
        return peak

    assert peak(16384) < 2 * peak(8192) < 8 * 8192**2


def test_an_expanded_mask_is_not_charged_for():
    q = torch.randn(64, 16, 2048, 16, dtype=torch.bfloat16, requires_grad=True)
    mask = torch.zeros(2048, 2048, dtype=torch.bfloat16)

    def step():
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.EFFICIENT_ATTENTION):
            F.scaled_dot_product_attention(*[wb.split(q)] * 3, mask).sum().backward()

    report, peak = block(step, "4GiB")
    assert peak < 1024 * MIB and all(s.micro_batch == s.rows for s in report.sweeps)


@pytest.mark.counts
def test_a_pinned_batch_is_copied_once_on_a_side_stream():
    steps = Steps(WORKLOADS["MLP from the host"])
    with counting() as counts:
        steps.budgeted()
    assert counts.bytes_on_side_streams == counts.bytes_to_device
    assert counts.bytes_to_device == pytest.approx(steps.batch[0].nbytes, rel=0.01)
    assert counts.waits == 1


@pytest.mark.counts
def test_spills_to_the_host_go_on_a_side_stream_with_no_wait():
    layers = [(nn.Linear(16384, 16384), nn.BatchNorm1d(16384)) for _ in range(6)]
    model = nn.Sequential(*sum(layers, ())).requires_grad_(False)
    model[1].requires_grad_()
    x = torch.empty(65536, 16384)
    for _ in range(2):
        with counting() as counts, wb.budget("2GiB", spill="host") as run:
            model(wb.split(x)).square().mean().backward()
    assert counts.bytes_to_host == run.report.spilled_bytes > 0
    moved = counts.bytes_to_host + counts.bytes_to_device
    assert counts.bytes_on_side_streams == pytest.approx(moved, rel=0.001)
    assert counts.waits <= 1


def test_a_resnet_recomputes_a_little_and_does_not_spill():
    steps = Steps(WORKLOADS["ResNet-18"])
    with wb.budget(steps.budget, spill="host") as run:
        steps._step(wb.split(steps.batch))
    assert run.report.spilled_bytes == 0


@pytest.mark.counts
def test_workspace_is_seen_below_the_peak_of_the_process(monkeypatch):
    step = convolution_step(126)
    monkeypatch.setenv("CUDA_MOCK_WORKSPACE", str(200 * MIB))
    torch.empty(8 << 30, dtype=torch.uint8)
    with wb.budget("400MiB") as run:
        step()
    assert run.report.peak_bytes > 200 * MIB
    assert block(step, "400MiB")[1] <= 400 * MIB


def test_the_workspace_of_cublas_is_planned_for():
    program = (
        "import torch, wholebatch as wb\n"
        "model, x = torch.nn.Linear(1024, 1024).cuda(), torch.empty(1 << 16, 1024, device='cuda')\n"
        "held = torch.cuda.memory_allocated()\n"
        "with wb.budget('128MiB') as run:\n"
        "    model(wb.split(x)).square().sum().backward()\n"
        "print(torch.cuda.max_memory_allocated() - held, run.report.peak_bytes)"
    )
    environment = os.environ | {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    peak, reported = map(int, printed.split())
    assert 96 * MIB < peak <= 128 * MIB
    assert reported == pytest.approx(peak, abs=MIB)


def test_an_operator_that_runs_at_once_is_checked():
    x = torch.randn(1 << 24)
    with pytest.raises(wb.BudgetError, match="at once"), wb.budget("16MiB"):
        torch.poisson(x)


@pytest.mark.counts
def test_trying_algorithms_does_not_condemn_a_plan(monkeypatch):
    step = convolution_step(127)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.setenv("CUDA_MOCK_WORKSPACE", str(2048 * MIB))
    first, _ = block(step, "400MiB")
    assert first.peak_bytes > 2048 * MIB


@pytest.mark.counts
def test_a_device_that_ran_out_is_not_asked_again(monkeypatch):
    step = convolution_step(128, rows=1024)
    step()
    torch.cuda.empty_cache()
    monkeypatch.setenv("CUDA_MOCK_MIB", str(torch.cuda.memory_reserved() // MIB + 600))
    refused = []
    for _ in range(2):
        with counting() as counts, wb.budget("4GiB"):
            step()
        refused.append(counts.refused_allocations)
    assert refused[0] > 0 and refused[1] == 0


@pytest.mark.counts
def test_checksums_wait_once_for_all_parameters(one_process):
    def waits(layers):
        model, x = nn.Sequential(*(nn.Linear(64, 64) for _ in range(layers))), torch.randn(9, 64)
        with counting() as counts, wb.budget(micro_batch=4, batch_across=one_process):
            model(wb.split(x)).sum().backward()
        return counts.waits

    assert waits(32) <= waits(2) + 1
