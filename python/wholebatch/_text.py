"""Reads the text files that the demo and the examples are given."""

import io
import unicodedata
from pathlib import Path

import chardet

#: Short texts do not tell one code page from another, so only the Western one is a candidate.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")


def read_text(path: Path) -> str:
    """The file's text, with Unix line ends, composed accents and no byte order marks."""
    data = path.read_bytes()
    found = chardet.detect(
        data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS, no_match_encoding="utf-8"
    )
    if found["encoding"] is None:
        raise ValueError("it is not text")
    text = io.TextIOWrapper(io.BytesIO(data), found["encoding"], errors="replace").read()
    # Files that were joined have a mark each, and DOS ends a file with Ctrl-Z.
    return unicodedata.normalize("NFC", text.replace("\N{BYTE ORDER MARK}", "").rstrip("\x1a"))
