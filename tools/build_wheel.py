"""Builds one manylinux wheel for this Python, with an engine for each supported PyTorch.

    python tools/build_wheel.py [--jobs 2]

Of each PyTorch it unpacks the headers and a few libraries into build/wheel, and installs none.
A second run compiles only what has changed. The wheel goes into dist.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from fnmatch import fnmatch
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "python"))

from wholebatch.build import compile_engine  # noqa: E402

#: The first of each minor release, so that an engine uses no symbol that a patch release added.
RELEASES = ["2.11.0", "2.12.0", "2.13.0", "2.14.0", "2.15.0", "2.16.0"]
#: What an engine links. They stay out of the wheel: `import torch` has loaded the user's own.
LIBRARIES = ["libc10.so", "libtorch_cpu.so", "libtorch_python.so", "libgomp.so.1"]
FOLDER = ROOT / "build" / "wheel" / sys.implementation.cache_tag


def run(module: str, *arguments: object) -> None:
    subprocess.run([sys.executable, "-m", module, *map(str, arguments)], check=True)


def torch_package(release: str) -> Path:
    package = FOLDER / release / "torch"
    if package.exists():
        return package
    package.parent.mkdir(parents=True, exist_ok=True)
    wanted = ["torch/include/*", "torch/version.py", *(f"torch/lib/{name}" for name in LIBRARIES)]
    with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
        run("pip", "download", "--quiet", "--no-deps", "--dest", scratch, f"torch=={release}")
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            names = [name for name in wheel.namelist() if any(fnmatch(name, p) for p in wanted)]
            wheel.extractall(scratch, names)
        Path(scratch, "torch").rename(package)
    return package


def pack(engines: Path, scratch: Path) -> None:
    settings = {
        "build-dir": FOLDER / "planner",
        "build.targets": "_planner",
        "cmake.define.WHOLEBATCH_ENGINES": engines,
        "cmake.define.WHOLEBATCH_TORCH_PACKAGE": torch_package(RELEASES[-1]),
    }
    flags = [f"--config-settings={name}={value}" for name, value in settings.items()]
    run("pip", "wheel", "--no-build-isolation", "--no-deps", "--wheel-dir", scratch, *flags, ROOT)
    # It names the oldest C library that the files run on, which is about that of this system.
    excluded = [f"--exclude={name}" for name in LIBRARIES]
    run("auditwheel", "repair", *excluded, "--wheel-dir", ROOT / "dist", *scratch.glob("*.whl"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 4))
    jobs = parser.parse_args().jobs
    if sys.platform != "linux":
        sys.exit("The wheel is for Linux. Elsewhere, install from the checkout: pip install .")
    with tempfile.TemporaryDirectory() as scratch:
        engines = Path(scratch, "engines")
        for index, release in enumerate(RELEASES, 1):
            print(f"==> The engine for PyTorch {release} ({index} of {len(RELEASES)})", flush=True)
            engine = compile_engine(ROOT, torch_package(release), FOLDER / release / "cmake", jobs)
            shutil.copytree(engine.parent, engines / engine.parent.name)
        pack(engines, Path(scratch))


if __name__ == "__main__":
    main()
