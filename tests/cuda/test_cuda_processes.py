"""Wrapped models on CUDA, in two processes that share the device through Gloo."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

import cuda_mock
import parallel
import wholebatch as wb
from support import assert_same

pytestmark = pytest.mark.cuda
MIB = 1 << 20


def convolutions(group):
    torch.manual_seed(0)
    layers = [(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.Tanh()) for _ in range(3)]
    model = nn.Sequential(*(nn.Sequential(*layer) for layer in layers)).cuda()
    return nn.SyncBatchNorm.convert_sync_batchnorm(model, group)


def growth(step):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


def check(group, kind):
    def wrapped():
        if kind == "sharded":
            return parallel.sharded(
                convolutions(group), group, DeviceMesh.from_group(group, "cuda")
            )
        return parallel.replicated(convolutions(group), group, device_ids=[0])

    model, x = wrapped(), torch.randn(64 + 8 * group.rank(), 8, 32, 32, device="cuda")
    step = wb.wrap(lambda x: model(x).square().mean().backward(), 6 * MIB, strict=True)
    assert growth(lambda: step(x)) <= 6 * MIB < step.report.unsplit_bytes / 4
    assert all(p.grad.is_cuda and p.grad.shape == p.shape for p in model.parameters())
    if not cuda_mock.is_active:  # PyTorch's own SyncBatchNorm reads the counts of rows.
        expected = wrapped()
        expected(x).square().mean().backward()
        assert_same(parallel.state_of(model=model), parallel.state_of(model=expected))


@pytest.mark.parametrize("kind", ["replicated", "sharded"])
def test_sync_batch_norm_stays_inside_the_budget(processes, kind):
    processes.run(check, 2, kind)
