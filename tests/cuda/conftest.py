"""Fixtures for the tests of CUDA."""

import pytest
import torch.distributed as dist

import cuda_mock


@pytest.fixture
def one_process(monkeypatch):
    """A group of this process alone: NCCL's, or Gloo's under the mock, which has no NCCL."""
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    backend = "gloo" if cuda_mock.is_active else "nccl"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()
