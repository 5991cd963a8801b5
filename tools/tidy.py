"""Runs clang-tidy on every C++ file of a build, in parallel, and skips files that passed unchanged.

python tools/tidy.py BUILD_FOLDER [FILE ...]
"""

import hashlib
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
INCLUDE_FOLDERS = [ROOT / "src", ROOT / "include"]
#: Clang need not know about OpenMP.
GCC_ONLY = re.compile(r" -fopenmp(?:-simd)?(?= )")


def file_by_file(entry: dict[str, str], build: Path) -> list[dict[str, str]]:
    """A command for each of our files that `entry` compiles, so that each must stand alone."""
    unit = entry["file"]
    files = [unit]
    if Path(unit).is_relative_to(build):
        files = re.findall(r'^#include "(.+)"', Path(unit).read_text(), re.MULTILINE)
    command = GCC_ONLY.sub("", entry["command"])
    return [entry | {"file": file, "command": command.replace(unit, file)} for file in files]


def with_headers(source: Path) -> list[Path]:
    """The file and the project's headers that it reaches."""
    found = [source]
    for path in found:
        for name in re.findall(r'^#include "(.+)"', path.read_text(), re.MULTILINE):
            candidates = (folder / name for folder in (path.parent, *INCLUDE_FOLDERS))
            found += [header for header in candidates if header.exists() and header not in found]
    return found


def check(source: Path, folder: Path, settings: bytes) -> bool:
    contents = b"".join(path.read_bytes() for path in with_headers(source))
    stamp = folder / hashlib.sha256(settings + contents).hexdigest()
    if stamp.exists():
        return True
    result = subprocess.run(
        ["clang-tidy", "--quiet", "-p", folder, source], capture_output=True, text=True
    )
    if result.returncode == 0:
        stamp.touch()
    else:
        print(result.stdout or result.stderr, flush=True)
    return result.returncode == 0


def main() -> None:
    build, *chosen = (Path(argument).resolve() for argument in sys.argv[1:])
    entries = json.loads((build / "compile_commands.json").read_text())
    entries = [each for entry in entries for each in file_by_file(entry, build)]
    folder = build / "tidy"
    folder.mkdir(exist_ok=True)
    (folder / "compile_commands.json").write_text(json.dumps(entries))

    settings = (ROOT / ".clang-tidy").read_bytes() + subprocess.check_output(
        ["clang-tidy", "--version"]
    )
    sources = chosen or [Path(entry["file"]) for entry in entries]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(lambda source: check(source, folder, settings), sources))
    print(f"clang-tidy: {results.count(True)} of {len(results)} files are clean")
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
