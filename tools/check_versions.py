"""Runs the tests with the oldest and newest release of each library, and each PyTorch between.

    python tools/check_versions.py [--newest-python python3.13] [CASE ...]

Each case gets a new environment in build/versions. That of the newest releases compiles the
checkout, and the others take the wheel that `make wheel` has left in dist.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from build_wheel import RELEASES, ROOT

from wholebatch._host_versions import KERAS_ON_JAX

TOOLS = ["pytest", "pytest-xdist", "expecttest", "numpy", "pillow", "matplotlib", "higher"]
#: What a release of PyTorch can break: recording, the rules, the executor and the wrappers.
ENGINE_TESTS = [
    "tests/record",
    "tests/run",
    "tests/rules",
    "tests/dist/test_ddp.py",
    "tests/dist/test_fsdp.py",
]
ON_JAX = "test_on_the_jax_back_end"


@dataclass
class Case:
    packages: list[str]
    tests: list[str]
    is_newest: bool = False


def requirements(name: str) -> list[str]:
    lines = (ROOT / "requirements" / name).read_text().splitlines()
    return [text for line in lines if (text := line.partition("#")[0].strip())]


def cases() -> dict[str, Case]:
    oldest = [*requirements("oldest.txt"), "flax", "optax", "scipy", "timm"]
    later_keras = [re.sub(r"keras==.*", f"keras=={KERAS_ON_JAX}.0", each) for each in oldest]
    unpinned = [re.sub(r"==[\d.]+$", "", each) for each in requirements("test.txt")]
    between = [release.removesuffix(".0") for release in RELEASES[1:-1]]
    return {
        "oldest": Case(oldest, ["tests", "-k", f"not {ON_JAX}"]),
        "oldest-keras-on-jax": Case(later_keras, ["tests/adapters/test_keras.py", "-k", ON_JAX]),
        # The last patch of each, on the engine that was built for its first.
        **{f"torch-{minor}": Case([f"torch=={minor}.*"], ENGINE_TESTS) for minor in between},
        "newest": Case(unpinned, ["tests"], is_newest=True),
    }


def check(name: str, case: Case, newest_python: str) -> bool:
    print(f"==> {name}", flush=True)
    folder = ROOT / "build" / "versions" / name
    python, uv = folder / "bin" / "python", [sys.executable, "-m", "uv"]
    wheels = ROOT.glob(f"dist/*-cp{sys.version_info.major}{sys.version_info.minor}-*.whl")
    package = ROOT if case.is_newest else max(wheels, key=lambda wheel: wheel.stat().st_mtime)
    # uv compiles no bytecode, so each process that a test starts would do it again.
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": ""}
    commands: list[list[str | Path]] = [
        [
            *uv,
            "venv",
            "--clear",
            "--python",
            newest_python if case.is_newest else sys.executable,
            folder,
        ],
        [
            *uv,
            "pip",
            "install",
            "--python",
            python,
            "--refresh-package=wholebatch",
            package,
            *TOOLS,
            *case.packages,
        ],
        [
            python,
            "-m",
            "pytest",
            "-q",
            "-n",
            "auto",
            "--maxprocesses=4",
            "--dist=loadfile",
            *case.tests,
        ],
    ]
    if any(subprocess.run(each, cwd=ROOT, env=environment).returncode for each in commands):
        return False
    shutil.rmtree(folder)  # One that has failed stays, to be looked into.
    return True


def main() -> None:
    known = cases()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="CASE", help=", ".join(known))
    parser.add_argument("--newest-python", default="python3.13")
    args = parser.parse_args()
    if unknown := set(args.names) - set(known):
        parser.error(f"{min(unknown)} is none of the cases: {', '.join(known)}")
    results = {name: check(name, known[name], args.newest_python) for name in args.names or known}
    for name, has_passed in results.items():
        print(f"{name}: {'passed' if has_passed else 'FAILED'}")
    sys.exit(not all(results.values()))


if __name__ == "__main__":
    main()
