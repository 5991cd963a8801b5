"""The engine is chosen at import, and `python -m wholebatch.build` adds one."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from wholebatch import _engines, _extension, build

INSTALLED = str(torch.__version__)
UNKNOWN = "2.999.0"


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def package(monkeypatch, tmp_path):
    """Stands in for the built part of the package. Its engines are empty files."""
    for version in ("2.9.0+cu130", "2.11.0+cu130", "2.12.0a0+git1234567"):
        (folder := tmp_path / "_engines" / version).mkdir(parents=True)
        (folder / _engines.FILE_NAME).touch()
    (tmp_path / "_source").mkdir()
    (tmp_path / "_source" / "a.cpp").write_text("one")
    monkeypatch.setattr(_engines, "_package_folders", [str(tmp_path)])
    return tmp_path


@pytest.mark.parametrize(
    ("version", "engine"),
    [
        ("2.11.0+cu130", "2.11.0+cu130"),
        ("2.11.0", "2.11.0+cu130"),
        ("2.11.3+rocm7.2", "2.11.0+cu130"),
        ("2.12.0a0+git1234567", "2.12.0a0+git1234567"),
        ("2.12.0", None),
        ("2.12.0a0+git7654321", None),
        ("2.11.0a0+nv26.02", None),
        ("2.11.0.dev20260101+cpu", None),
        ("2.110.0", None),
    ],
)
def test_an_engine_serves_the_final_releases_of_its_minor_one(package, version, engine):
    assert _engines.find(version) == (engine and package / "_engines" / engine / _engines.FILE_NAME)


def test_the_cache_comes_first_until_the_sources_change(package):
    (cached := _engines.place_in_cache("2.11.1")).parent.mkdir(parents=True)
    cached.touch()
    assert _engines.find("2.11.1") == cached != _engines.find("2.11.2")
    (package / "_source" / "a.cpp").write_text("two")
    assert _engines.find("2.11.1") == _engines.bundled()["2.11"]


@pytest.mark.parametrize(
    ("version", "message"),
    [
        (
            UNKNOWN,
            r"(?s)no engine for PyTorch 2\.999\.0.*2\.9, 2\.11, .*python -m wholebatch\.build",
        ),
        ("2.11.0", r"(?s)does not load with this build.*python -m wholebatch\.build"),
        ("2.9.0", r"torch 2\.9\.0 is installed, and wholebatch needs 2\.11"),
    ],
)
def test_a_pytorch_with_no_engine_is_told_the_way_out(package, monkeypatch, version, message):
    monkeypatch.setattr(torch, "__version__", version)
    with pytest.raises(ImportError, match=message):
        _extension._load(version)


def python(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_a_step_runs_on_an_engine_from_the_cache():
    (cached := _engines.place_in_cache(UNKNOWN)).parent.mkdir(parents=True)
    shutil.copy(_extension._C.__file__, cached)
    code = f"""if True:
        import torch, torch._dynamo
        torch.__version__ = "{UNKNOWN}"
        import wholebatch as wb
        total = wb.wrap(torch.sum, micro_batch=2)(torch.arange(5.0))
        print(wb._extension._C.__file__, total.item())"""
    assert python(code) == f"{cached} 10.0"


def test_the_command_starts_without_an_engine():
    code = "import sys, wholebatch.build; print('wholebatch._C' in sys.modules)"
    assert python(code) == "False"


def test_the_package_has_all_that_cmake_reads():
    root = Path(__file__).parents[2]
    wanted = {
        path.relative_to(root)
        for name in ("src", "include", "cmake", "python/csrc")
        for path in (root / name).rglob("*.*")
    }
    found = {path.relative_to(_engines.sources()) for path in _engines.sources().rglob("*.*")}
    assert found >= wanted | {Path("CMakeLists.txt"), Path("pyproject.toml")}


def test_the_command_keeps_what_it_compiles_and_nothing_of_a_failure(cache, monkeypatch, capsys):
    def compile_engine(sources, torch_package, folder, jobs):
        (folder / "engine").write_text(f"{jobs} jobs for {torch_package.name}")
        if jobs == 1:
            raise subprocess.CalledProcessError(1, "cmake")
        return folder / "engine"

    monkeypatch.setattr(build, "compile_engine", compile_engine)
    monkeypatch.setattr(build, "_check_tools", lambda: None)
    with pytest.raises(SystemExit, match="failed, for the reason above"):
        build.main(["--jobs=1"])
    assert not [path for path in cache.rglob("*") if path.is_file()]
    build.main(["--jobs=3"])
    build.main(["--jobs=1"])
    assert _engines.find(INSTALLED).read_text() == "3 jobs for torch"
    assert "already" in capsys.readouterr().out


@pytest.mark.parametrize(("tools", "message"), [([], "install cmake"), (["cmake"], "compiler")])
def test_the_command_names_a_missing_tool(monkeypatch, tmp_path, tools, message):
    for name in tools:
        (tmp_path / name).touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setattr(build, "_search_path", lambda: str(tmp_path))
    with pytest.raises(SystemExit, match=message):
        build.main([])
