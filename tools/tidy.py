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
#: Clang cannot read GCC's precompiled header, and need not know about OpenMP.
GCC_ONLY = re.compile(r" -(?:Winvalid-pch|include \S*cmake_pch\S*|fopenmp(?:-simd)?)(?= )")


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
    entries = [entry for entry in entries if not Path(entry["file"]).is_relative_to(build)]
    for entry in entries:
        entry["command"] = GCC_ONLY.sub("", entry["command"])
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
