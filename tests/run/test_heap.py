"""Workspace that kernels take from malloc counts against the budget."""

import subprocess
import sys

import pytest
import torch

import wholebatch as wb

pytestmark = pytest.mark.cpu

MIB = 1 << 20

#: A call on rows, their length, and the least that it was seen to take from malloc, in MiB.
CALLS = {
    "topk": (lambda x: x.topk(2)[0], 1 << 19, 8),
    "mode": (lambda x: x.mode()[0], 1 << 19, 8),
    "median": (lambda x: x.median(1)[0], 1 << 20, 8),
    "fft": (lambda x: torch.fft.rfft(x).abs().amax(1), 131_101, 10),
    "unique": (lambda x: x[0].unique(dim=0), 1 << 15, 7),
}


@pytest.mark.parametrize("is_split", [True, False], ids=["recorded", "at once"])
@pytest.mark.parametrize("name", CALLS)
def test_a_kernel_is_refused_if_its_heap_does_not_fit(name, is_split):
    call, length, heap = CALLS[name]
    x = torch.randn(3, length)
    with pytest.raises(wb.BudgetError), wb.budget((heap - 1) * MIB):
        wb.keep(call(wb.split(x) if is_split else x))


def test_the_heap_is_predicted_and_reported():
    x = torch.randn(3, 1 << 19)
    with wb.budget(64 * MIB, micro_batch=1) as run:
        total = wb.split(x).topk(2)[0].sum()
    torch.testing.assert_close(total, x.topk(2)[0].sum())
    assert 8 * MIB <= run.report.peak_bytes <= run.report.predicted_bytes + MIB


PROGRAM = """
import ctypes, torch, wholebatch as wb

def status(key):
    return next(int(l.split()[1]) << 10 for l in open("/proc/self/status") if l.startswith(key))

torch.set_num_threads(2)
for call, length in (
    (lambda x: torch.fft.fft(x).abs(), 131_101),
    (lambda x: x.topk(5)[0], 1 << 20),
):
    x, scale = torch.randn(8, length), torch.ones((), requires_grad=True)
    with wb.budget("64MiB"):
        call(wb.split(x[:2, :1031].clone()) * scale).sum().backward()  # Loads the code.
    wb.empty_cache()
    ctypes.CDLL(None).malloc_trim(0)
    open("/proc/self/clear_refs", "w").write("5")
    before = status("VmRSS")
    with wb.budget("64MiB"):
        call(wb.split(x) * scale).sum().backward()
    print(status("VmHWM") - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_resident_set_stays_within_the_budget():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert max(map(int, done.stdout.split())) <= (64 + 6) * MIB
