"""The ways to install the package, each in a new environment outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from commands import assert_demo_runs, run
from wholebatch._host_versions import FLOORS

ROOT = Path(__file__).parents[2]

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        "WHOLEBATCH_TEST_INSTALL" not in os.environ, reason="see `make test-install`"
    ),
]


@pytest.fixture
def python(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH")
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    run(sys.executable, "-m", "venv", tmp_path / "clean")
    yield tmp_path / "clean" / "bin" / "python"
    shutil.rmtree(tmp_path)  # Gigabytes, which pytest would keep.


def install(python, *wanted):
    run(python, "-m", "pip", "install", "--no-compile", *wanted)


def install_wheel(python):
    [wheel] = ROOT.glob(
        f"dist/*-cp{sys.version_info.major}{sys.version_info.minor}-*manylinux*.whl"
    )
    install(python, wheel)


@pytest.mark.parametrize("release", [f"{FLOORS['torch']}.0", torch.__version__.partition("+")[0]])
def test_the_wheel_needs_no_compiler_and_leaves_pytorch_alone(python, monkeypatch, release):
    install(python, f"torch=={release}")
    monkeypatch.setenv("PATH", str(python.parent))
    install_wheel(python)
    assert f"torch=={release}" in run(python, "-m", "pip", "freeze").split()
    assert_demo_runs(python)


def test_the_wheel_compiles_an_engine_that_it_lacks(python, tmp_path):
    install(python, "cmake", "ninja")
    install_wheel(python)
    *_, newest = sorted(tmp_path.glob("clean/lib/*/site-packages/wholebatch/_engines/*"))
    shutil.rmtree(newest)
    refusal = subprocess.run([python, "-c", "import torch, wholebatch"], capture_output=True)
    assert b"python -m wholebatch.build" in refusal.stderr
    assert "Building CXX object" in run(python, "-m", "wholebatch.build")
    assert_demo_runs(python)


def test_the_last_commit_installs_from_git(python):
    install(python, f"git+{ROOT.as_uri()}")
    assert_demo_runs(python)
