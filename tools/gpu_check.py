"""Builds for this Python's PyTorch, checks the engine on a GPU, and writes one report.

    python tools/gpu_check.py [--mock] [--minutes 8] [--folder build/gpu]

It needs CMake, a C++ compiler and pytest, and downloads nothing. A check that is still running when
the time is over is stopped, and counts as failed.
"""

import argparse
import collections
import contextlib
import importlib.util
import os
import platform
import shutil
import signal
import subprocess
import sys
import time
import xml.etree.ElementTree as ElementTree
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CORES = os.cpu_count() or 1
#: The folders whose tests compute on the device that `--device` names.
ENGINE_TESTS = ["tests/block", "tests/plan", "tests/record", "tests/rules", "tests/run"]
OPTIONAL = ["xdist", "transformers", "timm", "peft", "matplotlib", "higher", "lightning"]
#: Of all the time, the share that is kept for the benchmark, which runs alone.
BENCHMARK_SHARE = 0.15
DESCRIBE = (
    "import torch; print(f'{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, '"
    "f'cuDNN {torch.backends.cudnn.version()}')"
)


@dataclass
class Job:
    name: str
    log: Path
    process: subprocess.Popen[bytes]
    began: float
    verdict: str = ""
    seconds: float = 0

    def wait(self, deadline: float) -> bool:
        try:
            status = self.process.wait(max(0, deadline - time.monotonic()))
            self.verdict = "FAILED" if status else "passed"
        except subprocess.TimeoutExpired:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.verdict = "FAILED: out of time"
        self.seconds = time.monotonic() - self.began
        return self.verdict == "passed"

    def lines(self) -> list[str]:
        return self.log.read_text(errors="replace").splitlines()


class Checks:
    def __init__(self, folder: Path, mock: bool) -> None:
        self.folder, self.jobs = folder, list[Job]()
        self.python = [sys.executable, *(["tests/cuda_mock.py"] if mock else [])]
        paths = {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}
        self.environment = os.environ | paths | {"PYTHONPATH": str(folder / "site")}
        self.environment |= {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}

    def start(self, name: str, *command: object) -> Job:
        print(f"==> {name}", flush=True)
        log = self.folder / f"{name.replace(' ', '-')}.log"
        with log.open("w") as file:
            process = subprocess.Popen(
                list(map(str, command)),
                cwd=ROOT,
                env=self.environment,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self.jobs.append(Job(name, log, process, time.monotonic()))
        return self.jobs[-1]

    def build(self, deadline: float) -> bool:
        build, site = self.folder / "cmake", self.folder / "site"
        shutil.copytree(ROOT / "python" / "wholebatch", site / "wholebatch", dirs_exist_ok=True)
        python = f"-DPython_EXECUTABLE={sys.executable}"
        steps = {
            "configure": ["-S", ROOT, "-B", build, "-DCMAKE_BUILD_TYPE=Release", python],
            "compile": ["--build", build, "--parallel", CORES],
            "install": ["--install", build, "--prefix", site],
        }
        return all(self.start(name, "cmake", *args).wait(deadline) for name, args in steps.items())

    def start_tests(self, name: str, workers: int, *paths: str) -> Job:
        results = self.folder / f"{name.replace(' ', '-')}.xml"
        flags = ["-q", "--device=cuda", "-p", "no:cacheprovider", f"--junitxml={results}"]
        if importlib.util.find_spec("xdist") and workers > 1:
            flags += ["-n", str(workers)]
        return self.start(name, *self.python, "-m", "pytest", *flags, *paths)

    def start_rules(self, parts: int) -> list[Job]:
        command = *self.python, "tools/check_rules.py", "--quick", "--device=cuda"
        return [self.start(f"rules {i}", *command, f"--shard={i}/{parts}") for i in range(parts)]


def outcomes_in(results: Path) -> list[str]:
    """Each failed test with its message, and each reason for skipping with its count."""
    lines, skipped = [], collections.Counter[str]()
    with contextlib.suppress(FileNotFoundError):
        for test in ElementTree.parse(results).iter("testcase"):
            for outcome in test:
                message = " ".join(outcome.get("message", "").split())[:300]
                if outcome.tag == "skipped":
                    skipped[message] += 1
                elif outcome.tag in ("failure", "error"):
                    lines.append(f"FAILED {test.get('classname')}::{test.get('name')}: {message}")
    return lines + [f"skipped {count}: {reason}" for reason, count in skipped.items()]


def report(checks: Checks, mock: bool) -> str:
    missing = [name for name in OPTIONAL if importlib.util.find_spec(name) is None]
    lines = [
        "# wholebatch " + ("under the CUDA mock: no values, no times" if mock else "on a GPU"),
        "",
        f"Python {platform.python_version()}, {CORES} cores. "
        f"Optional packages that are missing: {', '.join(missing) or 'none'}.",
    ]
    for job in checks.jobs:
        shown = job.lines()[-1:] if job.verdict == "passed" else job.lines()[-30:]
        if job.name == "time against the loop":
            shown = job.lines()
        shown += outcomes_in(job.log.with_suffix(".xml"))
        lines += ["", f"## {job.name}: {job.verdict}, {job.seconds:.0f} s", ""]
        lines += [f"    {line}" for line in shown]
    return "\n".join(lines) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mock", action="store_true", help="rehearse under the CUDA mock")
    parser.add_argument("--minutes", type=float, default=8)
    parser.add_argument("--folder", type=Path, default=ROOT / "build" / "gpu")
    options = parser.parse_args()
    end = time.monotonic() + 60 * options.minutes - 5
    tests_end = end - 60 * options.minutes * BENCHMARK_SHARE
    folder = options.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    for results in folder.glob("*.xml"):
        results.unlink()

    checks = Checks(folder, options.mock)
    if checks.start("device", *checks.python, "-c", DESCRIBE).wait(end) and checks.build(end):
        jobs = [
            checks.start_tests("tests of CUDA", 1, "tests/cuda"),
            checks.start_tests("tests of the engine", CORES // 2, *ENGINE_TESTS),
            *([] if options.mock else checks.start_rules(max(1, CORES // 3))),
        ]
        for job in jobs:
            job.wait(tests_end)
        checks.start("time against the loop", *checks.python, "benchmarks/gpu.py").wait(end)
    text = report(checks, options.mock)
    (folder / "report.md").write_text(text)
    print(text, f"The report and the logs are in {folder}.", sep="\n")
    return int(any(job.verdict != "passed" for job in checks.jobs))


if __name__ == "__main__":
    sys.exit(main())
