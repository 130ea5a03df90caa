"""Checks on the output folder, and writes that survive a crash."""

import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rich import filesize

from bitlathe._support.text import is_utf8
from bitlathe.errors import OutputError


def check_destination(output: Path, source: Path) -> None:
    if output.resolve().is_relative_to(source.resolve()):
        raise OutputError(f"{output} is in the source model's folder: choose another one.")
    if not is_utf8(output.resolve()):
        raise OutputError(f"The path {str(output)!a} is not UTF-8: rename the folder.")
    if output.exists() and not output.is_dir():
        raise OutputError(f"{output} is a file: choose a folder.")


def require_disk_space(folder: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise OutputError(
            f"The run needs {filesize.decimal(needed)} on the disk of {folder}, which has "
            f"{filesize.decimal(free)} free: make room, or choose another folder."
        )


def write_whole(path: Path, write: Callable[[Path], object]) -> None:
    """Readers see the old file or the new one, never a part."""
    temporary = path.with_name(f".{path.name}.partial")
    write(temporary)
    sync(temporary)
    temporary.replace(path)


def write_json(path: Path, document: Any) -> None:
    text = json.dumps(document, indent=2) + "\n"
    write_whole(path, lambda temporary: temporary.write_text(text, encoding="utf-8"))


def sync(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())
