"""Options and fixtures for all tests."""

import os
import random
import signal
from pathlib import Path

import pytest
import torch

import cuda_mock
from wholebatch._outcomes import full_precision


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="the device to compute on, such as cuda")
    parser.addoption("--programs", type=int, default=150, help="how many random programs to run")
    parser.addoption("--first-program", type=int, default=0, help="the seed of the first of them")


def pytest_configure():
    """Graphs are checked between passes, and programs that tests start can import from here."""
    os.environ.setdefault("WHOLEBATCH_VERIFY", "1")
    # By default, cuBLAS alone would take more than most tests have as their budget.
    os.environ |= {"CUBLAS_WORKSPACE_CONFIG": ":16:8", "CUBLASLT_WORKSPACE_SIZE": "16"}
    paths = str(Path(__file__).parent), os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    # A shell's background job ignores Ctrl-C, which some tests send to themselves.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if cuda_mock.is_active:
        # To print a tensor, PyTorch counts its finite elements, and here gets any number at all.
        torch._tensor_str._tensor_str = lambda tensor, _: f"{tensor.flatten()[:1].tolist()}, ..."


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    kind = torch.device(item.config.getoption("--device")).type
    for marker, applies, reason in (
        ("cuda", kind != "cuda", "it needs --device cuda"),
        ("cpu", kind != "cpu", "it is about the CPU"),
        ("counts", not cuda_mock.is_active, "only the CUDA mock counts launches and waits"),
        ("values", cuda_mock.is_active, "the CUDA mock computes no values"),
    ):
        if applies and item.get_closest_marker(marker):
            pytest.skip(reason)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A test that reads values under the CUDA mock gets any numbers, and may fail for that."""
    if not cuda_mock.is_active or item.get_closest_marker("cuda"):
        return (yield)
    try:
        with cuda_mock.counting() as counts:
            return (yield)
    except (Exception, pytest.fail.Exception):
        if counts.bytes_to_host:
            pytest.skip("it reads values, and the CUDA mock computes none")
        raise


@pytest.fixture(autouse=True)
def device(request):
    """The device that `--device` names. Each test has it as the default device, without TF32."""
    device = torch.device(request.config.getoption("--device"))
    if device.type == "cpu":
        yield device
        return
    torch.set_default_device(device)
    with full_precision():
        yield device
    torch.set_default_device(None)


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
