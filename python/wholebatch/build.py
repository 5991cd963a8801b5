"""Compiles an engine for the installed PyTorch, and keeps it in a cache.

    python -m wholebatch.build

That is needed once for a PyTorch that wholebatch came with no engine for. It takes a C++20
compiler, which $CXX may name, CMake, and a few minutes. The cache is the folder wholebatch in
$XDG_CACHE_HOME, or else in ~/.cache.
"""

import argparse
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from . import _engines, _host_versions

__all__: list[str] = []  # The command is the interface.

#: A compiler that includes PyTorch's headers takes up to 3 GiB.
_JOBS = min(os.cpu_count() or 1, 4)


def _search_path() -> str:
    """pip puts CMake and Ninja beside Python, whether or not that folder is on the PATH."""
    return os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])


def compile_engine(sources: Path, torch_package: Path, folder: Path, jobs: int = _JOBS) -> Path:
    """Builds in `folder`, and returns the engine's file there. CMake prints the progress."""

    def cmake(*arguments: object) -> None:
        environment = os.environ | {"PATH": _search_path()}
        subprocess.run(["cmake", *map(str, arguments)], check=True, env=environment)

    generator = ["-GNinja"] if shutil.which("ninja", path=_search_path()) else []
    settings = {
        "CMAKE_BUILD_TYPE": "Release",
        "Python_EXECUTABLE": sys.executable,
        "WHOLEBATCH_TORCH_PACKAGE": torch_package,
    }
    cmake("-S", sources, "-B", folder, *generator, *(f"-D{k}={v}" for k, v in settings.items()))
    cmake("--build", folder, "--target", "_C", "--parallel", jobs)
    cmake("--install", folder, "--component", "engine", "--strip", "--prefix", folder / "site")
    return next((folder / "site").rglob(_engines.FILE_NAME))


def _check_tools() -> None:
    if not shutil.which("cmake", path=_search_path()):
        sys.exit("wholebatch.build needs CMake. Install it: pip install cmake ninja")
    if not os.environ.get("CXX") and not any(map(shutil.which, ["c++", "g++", "clang++"])):
        sys.exit(
            "wholebatch.build needs a C++20 compiler, and found none on the PATH. Install one, "
            "such as GCC 12 or later (apt install g++), or name it in $CXX."
        )


def _build(jobs: int) -> None:
    import torch

    _host_versions.require("torch")
    version = str(torch.__version__)
    target = _engines.place_in_cache(version)
    if target.exists():
        print(f"There is an engine for PyTorch {version} already. To compile anew, delete {target}")
        return
    _check_tools()
    target.parent.mkdir(parents=True, exist_ok=True)
    print(f"Compiling an engine for PyTorch {version}. That takes a few minutes.", flush=True)
    # The file appears whole or not at all, even if several processes build at once.
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        package = Path(torch.__path__[0])
        compile_engine(_engines.sources(), package, Path(folder), jobs).replace(target)
    print(f"wholebatch now uses {target}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m wholebatch.build",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument(
        "--jobs", type=int, default=_JOBS, help="compilers at once, of up to 3 GiB each"
    )
    args = parser.parse_args(argv)
    if args.jobs < 1:
        parser.error("--jobs must be 1 or more")
    try:
        _build(args.jobs)
    except ImportError as error:
        sys.exit(str(error))
    except OSError as error:
        sys.exit(f"wholebatch.build: {error}. $XDG_CACHE_HOME names another place for the cache.")
    except subprocess.CalledProcessError:
        sys.exit(
            "wholebatch.build failed, for the reason above. If the compiler was killed, try "
            "--jobs 1. If it rejects the code, this PyTorch needs a newer wholebatch."
        )
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
