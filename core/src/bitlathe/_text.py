"""Reading users' text files, and wording lists and flags for them."""

import codecs
from collections.abc import Collection
from itertools import islice
from pathlib import Path
from typing import TextIO


def open_text(path: Path) -> TextIO:
    """Open UTF-8 or UTF-16, with or without a byte-order mark, with any line ending."""
    with path.open("rb") as file:
        start = file.read(4)
    if start in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE):
        encoding = "utf-32"
    elif start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        encoding = "utf-16"
    elif b"\0" in start[:2]:
        encoding = "utf-16-be" if start[0] == 0 else "utf-16-le"
    else:
        encoding = "utf-8-sig"
    return path.open(encoding=encoding)


def some(names: Collection[str], most: int = 3) -> str:
    """The first few names, and how many more there are."""
    shown = ", ".join(islice(names, most))
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def flag(option: str) -> str:
    return "--" + option.replace("_", "-")
