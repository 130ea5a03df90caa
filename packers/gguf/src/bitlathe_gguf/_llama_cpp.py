"""The file in llama.cpp's own server."""

from contextlib import AbstractContextManager
from pathlib import Path

from bitlathe.contracts import RunningModel


def start(path: Path) -> AbstractContextManager[RunningModel] | None:
    return None
