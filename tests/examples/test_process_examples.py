"""The examples for several processes print the same figures however many there are."""

import contextlib
import importlib.util
import io
import os
import re
import socket
import subprocess
import sys
import tempfile

import pytest
import torch

from processes import LOOPBACK
from test_examples import EXAMPLES, assert_same_figures, omniglot  # noqa: F401

ARGUMENTS = {
    "omniglot_parallel": ["--iterations=3", "--tasks=2", "--eval-tasks=4", "--filters=4"],
    "segmentation": ["--iterations=2", "--support=5", "--query=2", "--side=8", "--width=4"],
    "contrastive": ["--steps=3", "--batch=11", "--width=4"],
}
#: The last keeps PyTorch from asking a name server what the loopback address is called.
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1", "RES_OPTIONS": "attempts:0"}


def run_example(_group, name, arguments):
    torch.set_default_dtype(torch.float32)
    sys.path.insert(0, str(EXAMPLES))
    with contextlib.redirect_stdout(io.StringIO()) as output:
        importlib.import_module(name).main([*arguments, "--cpu"])
    return output.getvalue()


@pytest.fixture
def alone(monkeypatch):
    """Runs an example in this process, which is then a group of one."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return lambda name, arguments: run_example(None, name, arguments)


@pytest.fixture
def arguments(name, request):
    data = [str(request.getfixturevalue("omniglot"))] if name == "omniglot_parallel" else []
    return [*data, *ARGUMENTS[name]]


def losses_of(command, **environment):
    environment = os.environ | ENVIRONMENT | environment
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    # Ray shows each line twice, as output and in its log.
    return "\n".join(dict.fromkeys(re.findall(r"\d+: loss [\d.]+", done.stdout + done.stderr)))


@pytest.mark.parametrize("name", ARGUMENTS)
def test_three_processes_print_what_one_does(processes, alone, name, arguments):
    outputs = processes.run(run_example, 3, name, [*arguments, "--micro-batch=2"])
    assert_same_figures(": loss", outputs[0], alone(name, arguments))
    assert outputs[1:] == ["", ""]


SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name == "segmentation" else SLOW) for name in ARGUMENTS],
)
def test_torchrun_starts_an_example(alone, name, arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    output = losses_of([*torchrun, str(EXAMPLES / f"{name}.py"), *arguments, "--cpu"])
    assert_same_figures(": loss", output, alone(name, arguments))


LOCAL_RAY = """
import sys, time, ray, contrastive_ray
ray.init("local", num_cpus=2, resources={"TPU": 0}, include_dashboard=False,
         object_store_memory=100_000_000, _temp_dir=sys.argv[1])
contrastive_ray.main(sys.argv[2:])
time.sleep(1)  # For the workers' last lines to arrive.
ray.shutdown()
"""


@SLOW
def test_ray_train_runs_the_contrastive_example(alone, tmp_path):
    if importlib.util.find_spec("ray") is None:
        pytest.skip("needs ray[train]")
    # Without this file in its home, Ray asks the clouds' metadata services where it is running,
    # even with usage statistics off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    arguments = ARGUMENTS["contrastive"]
    with tempfile.TemporaryDirectory() as folder:  # Short, since it holds sockets.
        output = losses_of(
            [sys.executable, "-c", LOCAL_RAY, folder, *arguments, "--cpu", f"--storage={tmp_path}"],
            HOME=str(tmp_path),
            PYTHONPATH=os.pathsep.join([str(EXAMPLES), *filter(None, sys.path)]),
            RAY_USAGE_STATS_ENABLED="0",
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # On any system, this keeps it on loopback.
        )
    assert_same_figures(": loss", output, alone("contrastive", arguments))
