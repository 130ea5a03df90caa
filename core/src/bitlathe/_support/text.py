"""Reading users' text files, and wording lists and flags for them."""

import io
import math
import os
from collections.abc import Collection
from itertools import islice
from pathlib import Path

import charset_normalizer

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def read_text(path: Path) -> str:
    """A small file in UTF-8, UTF-16 or Windows-1252, with any line ending."""
    readings = charset_normalizer.from_path(path, cp_isolation=_ENCODINGS, threshold=math.inf)
    if not readings:
        raise UnicodeError("it is not UTF-8, UTF-16 or Windows-1252 text")
    # The library ranks by likeness to prose, which says nothing of a few accents in a config.
    decoded = max(readings, key=_plain_share)
    return io.StringIO(str(decoded), newline=None).read()


def _plain_share(reading: charset_normalizer.CharsetMatch) -> float:
    """A config is mostly ASCII, and less so in any wrong encoding."""
    text = str(reading)
    return 0 if "\0" in text else len(text.encode("ascii", "ignore")) / max(len(text), 1)


def some(names: Collection[str], most: int = 3) -> str:
    """The first few names, and how many more there are."""
    shown = ", ".join(islice(names, most))
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def is_utf8(path: Path) -> bool:
    """The libraries that read weights and tokenizers take no other path."""
    return os.fsencode(path).decode(errors="replace") == str(path)
