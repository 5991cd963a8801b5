"""Options and fixtures for all tests."""

import os
import random
from pathlib import Path

import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="the device to compute on, such as cuda")
    parser.addoption("--programs", type=int, default=150, help="how many random programs to run")
    parser.addoption("--first-program", type=int, default=0, help="the seed of the first of them")


def pytest_configure():
    """Graphs are checked between passes, and programs that tests start can import from here."""
    os.environ.setdefault("WHOLEBATCH_VERIFY", "1")
    paths = str(Path(__file__).parent), os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


@pytest.fixture
def device(request):
    """The device that `--device` names."""
    device = torch.device(request.config.getoption("--device"))
    if device.type == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
    return device


@pytest.fixture(autouse=True)
def seeded():
    """Each test starts from the same seed, and leaves the default dtype as it found it."""
    dtype = torch.get_default_dtype()
    random.seed(0)
    torch.manual_seed(0)
    yield
    torch.set_default_dtype(dtype)


@pytest.fixture
def float64(seeded):
    """Makes float64 the default, in which the order of sums hardly shows."""
    torch.set_default_dtype(torch.float64)


@pytest.fixture(scope="module")
def processes():
    """Three processes in Gloo groups, which start at their first use."""
    from processes import Processes

    pool = Processes()
    yield pool
    pool.stop()
