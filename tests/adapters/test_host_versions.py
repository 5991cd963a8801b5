"""A host library that is too old is refused, and the extras ask for one that is not."""

import importlib.metadata
import os
import re
import subprocess
import sys
import tomllib
import types
from pathlib import Path

import pytest

from wholebatch import _hosts
from wholebatch._host_versions import FLOORS, KERAS_ON_JAX, release, require


@pytest.fixture
def installed(monkeypatch):
    """The versions of the only hosts that are installed. None of them is loaded."""
    versions = {}

    def version(name):
        if name not in versions:
            raise importlib.metadata.PackageNotFoundError(name)
        return versions[name]

    monkeypatch.setattr(importlib.metadata, "version", version)
    for name in FLOORS:
        monkeypatch.delitem(sys.modules, name, raising=False)
    return versions


def test_the_extras_have_the_same_floors():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"].values()
    floors = dict(re.findall(r"([\w-]+)>=([\d.]+)", " ".join(r for each in extras for r in each)))
    assert floors | {"pytorch_lightning": floors["lightning"], "torch": "2.11"} == FLOORS
    assert "torch" in project["dependencies"]  # With no bound, pip leaves the user's own.


def test_the_oldest_releases_that_are_tested_are_the_floors():
    pins = (Path(__file__).parents[2] / "requirements" / "oldest.txt").read_text()
    pinned = dict(re.findall(r"^(\w+)==([\d.]+)", pins, re.MULTILINE))
    for name in FLOORS.keys() - {"pytorch_lightning"}:
        assert release(pinned[name]) == (*release(FLOORS[name]), 0, 0)[:3]


def test_a_host_that_lacks_a_method_of_the_adapter_is_refused():
    host = types.SimpleNamespace()
    with pytest.raises(RuntimeError, match="`_make_function`, which this release's"):
        _hosts.override(host, "_make_function", print)
    assert vars(host) == {}


@pytest.mark.parametrize("version", ["2.15.0", "3.6.0", "3.6.0.dev2024101603", "3"])
def test_the_error_names_both_versions_and_the_way_out(installed, version):
    installed["keras"] = version
    with pytest.raises(ImportError, match=rf'keras {version} .* 3\.7 or later.* "keras>=3\.7"'):
        require("keras")


@pytest.mark.parametrize("version", ["3.7", "3.7.0rc1", "3.10.0", "3.16.0+local", "4.0.0.dev0"])
def test_a_release_from_the_floor_on_passes_and_is_not_loaded(installed, version):
    installed["keras"] = version
    require("keras")
    assert "keras" not in sys.modules


def test_a_use_may_need_a_later_release(installed):
    installed["keras"] = "3.9.2"
    with pytest.raises(ImportError, match=r'keras 3\.9\.2 .* "keras>=3\.10"'):
        require("keras", floor=KERAS_ON_JAX)


def test_a_library_that_is_not_installed_passes(installed):
    require("keras")


def test_the_version_that_is_loaded_counts(installed, monkeypatch):
    installed["keras"] = "3.7.0"
    monkeypatch.setitem(sys.modules, "keras", types.SimpleNamespace(__version__="3.6.0"))
    with pytest.raises(ImportError, match=r"keras 3\.6\.0"):
        require("keras")


def test_either_package_of_lightning_will_do(installed):
    installed["pytorch_lightning"] = "1.9.5"
    with pytest.raises(ImportError, match=r"pytorch_lightning 1\.9\.5"):
        require("lightning", "pytorch_lightning")
    installed["lightning"] = "2.2.0"
    require("lightning", "pytorch_lightning")


@pytest.mark.parametrize("host", ["jax", "keras", "lightning", "transformers"])
def test_an_adapter_does_not_import_with_an_old_host(host, tmp_path):
    for name in FLOORS:
        (folder := tmp_path / f"{name}-0.4.1.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: 0.4.1\n")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-c", f"import wholebatch.{host}"]
    run = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
    )
    assert f"ImportError: wholebatch: {host} 0.4.1 is installed" in run.stderr
