"""Bounded, never silently otherwise, all or nothing, and repeatable."""

import copy
import signal
import subprocess
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wholebatch as wb
from support import assert_exact, assert_same, run_step, snapshot


class Centre(nn.Module):
    """Rebinds its buffer, where BatchNorm writes to its own."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(()))

    def forward(self, x):
        self.centre = 0.9 * self.centre + 0.1 * x.detach().mean()
        return x - self.centre


@pytest.fixture
def model(device):
    layers = nn.Linear(8, 256), nn.BatchNorm1d(256), Centre(), nn.Tanh(), nn.Linear(256, 4)
    return nn.Sequential(*layers).to(device)


@pytest.fixture
def batch(device):
    return torch.randn(2000, 8, device=device), torch.randint(4, (2000,), device=device)


def classify(model, x, y):
    loss = F.cross_entropy(model(wb.split(x)), y)
    loss.backward()
    return loss


def train(model, optimizer, x, y):
    optimizer.zero_grad()
    classify(model, x, y)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()


def state(model, optimizer):
    return snapshot(model=model, optimizer=list(optimizer.state.values()))


# Bounded

CHILD = """
import sys, torch, wholebatch as wb

def kib(field):
    return next(int(line.split()[1]) for line in open("/proc/self/status") if field in line)

model = torch.nn.Sequential(torch.nn.Linear(8, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 1))
x = torch.randn(40_000, 8)
with wb.budget(micro_batch=16):  # Loads the code that the step needs.
    model(wb.split(x[:64])).square().mean().backward()
wb.empty_cache()
entry = kib("VmRSS")
for _ in range(2):
    with wb.budget(int(sys.argv[1])) as run:
        model(wb.split(x)).square().mean().backward()
print(1024 * (kib("VmHWM") - entry), run.report.peak_bytes, run.report.unsplit_bytes)
"""


@pytest.mark.cpu
@pytest.mark.skipif(sys.platform != "linux", reason="reads the resident set from /proc")
def test_the_resident_set_grows_by_no_more_than_the_budget():
    memory = 48 << 20
    output = subprocess.check_output([sys.executable, "-c", CHILD, str(memory)], timeout=300)
    growth, peak, unsplit = map(int, output.split())
    assert peak <= memory < unsplit / 5
    assert growth <= memory


@pytest.mark.filterwarnings("ignore:wholebatch. under a budget")
@pytest.mark.parametrize("keeps_outputs", [False, True])
def test_the_budget_that_the_error_asks_for_is_enough(batch, keeps_outputs, device):
    layers = nn.Linear(8, 256), nn.GELU(), nn.Linear(256, 256), nn.Linear(256, 4)
    model = nn.Sequential(*layers).to(device)

    def step(model, x, y):
        classify(model, x, y)
        return model[0](x) if keeps_outputs else None

    with pytest.raises(wb.BudgetError) as caught:
        run_step(step, model, *batch, memory=200_000)
    _, report = run_step(step, model, *batch, memory=caught.value.needed_bytes)
    assert report.peak_bytes <= caught.value.needed_bytes < report.unsplit_bytes / 2


def test_forgotten_outputs_cost_nothing_and_small_ones_are_there(model, batch):
    x, _ = batch
    with wb.budget("1MiB") as run, torch.no_grad():
        hidden = model[0](wb.split(x))
        best = hidden.amax(1)
    assert run.report.peak_bytes <= 1 << 20 < hidden.nbytes
    torch.testing.assert_close(best, model[0](x).amax(1))


def test_state_is_never_dropped_for_its_size(device):
    x = torch.randn(4000, 16, device=device)
    bank, target = nn.Module(), torch.zeros(1, device=device)
    bank.register_buffer("rows", None)
    weight = torch.ones(16, device=device, requires_grad=True)
    with wb.budget("1.5MiB"):
        bank.rows = wb.split(x) * 2
        target.data = x * 3
        retained = (x * weight).view(-1)
        retained.retain_grad()
        retained.square().sum().backward()
    torch.testing.assert_close((bank.rows, target, retained.grad), (x * 2, x * 3, 2 * x.view(-1)))


# Never silently otherwise


def test_an_operator_that_runs_whole_is_exact_and_reported(device, float64):
    def step(weight, x):
        (wb.split(x) @ weight).sort(0).values[:3].sum().backward()

    weight = torch.randn(4, 4, device=device, requires_grad=True)
    report = assert_exact(step, weight, torch.randn(9, 4, device=device), micro_batch=2)
    where = f"{__file__}:{step.__code__.co_firstlineno + 1}"
    assert ("aten::sort", where) in [(op.name, op.where) for op in report.whole_ops]


# All or nothing


@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize("reads", [False, True])
@pytest.mark.parametrize("foreach", [False, True])
def test_an_exception_leaves_everything_as_it_was(model, batch, steps_before, reads, foreach):
    optimizer = torch.optim.AdamW(model.parameters(), foreach=foreach)
    for _ in range(steps_before):
        train(model, optimizer, *batch)
    before, untouched = state(model, optimizer), copy.deepcopy((model, optimizer))
    tensors = [*model.buffers(), *(p.grad for p in model.parameters())]

    with pytest.raises(KeyError), wb.budget(micro_batch=500):
        train(model, optimizer, *batch)
        if reads:
            copy.deepcopy(model.state_dict())
        train(model, optimizer, *batch)
        raise KeyError

    assert_same(state(model, optimizer), before, tolerance=0)
    now = [*model.buffers(), *(p.grad for p in model.parameters())]
    assert all(a is b for a, b in zip(now, tensors, strict=True))
    for pair in ((model, optimizer), untouched):
        with wb.budget(micro_batch=500):
            train(*pair, *batch)
    assert_same(state(model, optimizer), state(*untouched), tolerance=0)


def test_assignments_to_data_and_grad_are_undone(model, batch):
    counts = torch.arange(3)
    before = snapshot(model=model, counts=counts)
    with pytest.raises(KeyError), wb.budget():
        loss = classify(model, *batch)
        model[0].weight.data = model[0].weight - model[0].weight.grad
        model[0].bias.grad = model[0].bias * loss.detach()
        model[4].bias = nn.Parameter(model[4].bias * loss)
        counts.data = torch.ones(2)
        counts.requires_grad_()
        model[0].half()
        raise KeyError
    assert_same(snapshot(model=model, counts=counts), before, tolerance=0)


def test_tensors_in_an_optimizers_groups_are_restored(model, batch):
    class Tracking(torch.optim.Optimizer):
        def step(self):
            (group,) = self.param_groups
            group["last"] = group["params"][0].grad.norm()
            group["total"] = group["total"] + group["last"]

    optimizer = Tracking(model.parameters(), {"total": 0})
    wb.plan(lambda x, y: train(model, optimizer, x, y), *batch)
    assert optimizer.param_groups[0]["total"] == 0 and "last" not in optimizer.param_groups[0]


class Cached(nn.Module):
    """Makes its state on the first call."""

    table = None

    def forward(self, x):
        if self.table is None:
            self.table = torch.ones(400, 400, device=x.device).tril()
        if not hasattr(self, "scale"):
            self.register_buffer("scale", x.detach().std())
        return x * self.table[3, :4] / self.scale


def test_a_model_that_built_itself_in_a_failed_block_works_in_the_next(batch, device):
    model = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), Cached()).to(device)
    with pytest.raises(KeyError), wb.budget():
        classify(model, *batch)
        raise KeyError
    assert model[0].weight.shape == (4, 8) and model[0].weight.grad is None
    assert model[1].running_mean.tolist() == [0] * 4
    assert_exact(classify, model.double(), batch[0].double(), batch[1], micro_batch=500)


def test_ctrl_c_during_the_run_leaves_everything_as_it_was(model, batch):
    optimizer = torch.optim.Adam(model.parameters())
    train(model, optimizer, *batch)
    before = state(model, optimizer)
    endless = batch[0][:1].expand(2_000_000_000, 8)
    timer = threading.Timer(0.2, signal.raise_signal, [signal.SIGINT])
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), wb.budget("16MiB"):
            model[0](wb.split(endless)).tanh().mean().backward()
            optimizer.step()
            timer.start()
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, handler)
    assert_same(state(model, optimizer), before, tolerance=0)
    with wb.budget("16MiB"):
        train(model, optimizer, *batch)


def test_ctrl_c_during_backward_leaves_everything_as_it_was(model, batch):
    def interrupt(_grad):
        raise KeyboardInterrupt

    before = snapshot(model=model)
    model[0].weight.register_hook(interrupt)
    with pytest.raises(KeyboardInterrupt), wb.budget():
        classify(model, *batch)
    assert_same(snapshot(model=model), before, tolerance=0)


# Repeatable


@pytest.mark.filterwarnings("ignore:wholebatch. under a budget")
@pytest.mark.parametrize("spills", [False, True])
def test_the_same_step_gives_the_same_bits(model, batch, spills, tmp_path):
    model.insert(4, nn.Dropout())
    options = {"memory": "1MiB", "spill": tmp_path if spills else None}
    first, first_report = run_step(classify, model, *batch, **options)
    run_step(classify, model, *batch, memory="3MiB", seed=1)
    wb.empty_cache()
    second, second_report = run_step(classify, model, *batch, **options)
    assert_same(second, first, tolerance=0)
    assert second_report.sweeps == first_report.sweeps
    assert first_report.sweeps[-1].micro_batch < 2000
