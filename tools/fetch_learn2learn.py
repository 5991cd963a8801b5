"""Unpacks learn2learn's source distribution into the virtual environment, for the tests.

    python tools/fetch_learn2learn.py

Its Cython extensions do not compile on Python 3.11 or later, so it cannot be installed. Its
algorithms are pure Python, and tests/meta/test_meta_peers.py loads them from the source.
pip reads the distribution's metadata, but builds and installs nothing. A second run does nothing.
"""

import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

VERSION = "0.2.0"
SHA256 = "69f1d7cb0d0a6be7a2c6ad8e83e2ebbe70fb05e51d61e45e63078b40c75ea419"
TARGET = Path(sys.prefix, "share", f"learn2learn-{VERSION}")


def download(folder: Path) -> Path:
    requirements = folder / "requirements.txt"
    requirements.write_text(f"learn2learn=={VERSION} --hash=sha256:{SHA256}\n")
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
    options = ["--no-binary=learn2learn", f"--requirement={requirements}", f"--dest={folder}"]
    if subprocess.run([*pip, *options], check=False).returncode != 0:
        raise SystemExit(f"pip could not download learn2learn {VERSION}")
    return folder / f"{TARGET.name}.tar.gz"


def main() -> None:
    if sys.prefix == sys.base_prefix:
        raise SystemExit("run this with the Python of a virtual environment")
    if TARGET.exists():
        return
    TARGET.parent.mkdir(exist_ok=True)
    # Unpacking beside the target and renaming leaves no half-written tree after an interruption.
    with tempfile.TemporaryDirectory(dir=TARGET.parent) as scratch:
        with tarfile.open(download(Path(scratch))) as archive:
            archive.extractall(scratch, filter="data")
        Path(scratch, TARGET.name).rename(TARGET)
    print(f"unpacked learn2learn into {TARGET}")


if __name__ == "__main__":
    main()
