"""Have glibc reuse freed memory, since faulting it in again is slow, yet keep the peak level."""

import ctypes
import sys
from contextlib import suppress

import psutil

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_TOLERATED_GROWTH = 1.05


def reuse_freed_memory() -> None:
    """Changes the whole process, so it is for the command alone."""
    _call("mallopt", _M_MMAP_THRESHOLD, 32 << 20)
    _call("mallopt", _M_TRIM_THRESHOLD, 512 << 20)


class Heap:
    """Hands freed memory back to the system between blocks, which glibc does not do itself."""

    def __init__(self) -> None:
        self._usual: int | None = 0
        """The resident size after the first block since the last release."""

    def release(self) -> None:
        _call("malloc_trim", 0)
        self._usual = None

    def release_if_grown(self) -> None:
        """What one block leaves free, the next one needs. Only what piles up beyond that goes."""
        resident = psutil.Process().memory_info().rss
        if self._usual is None:
            self._usual = resident
        elif resident > _TOLERATED_GROWTH * self._usual:
            self.release()


def _call(function: str, *arguments: int) -> None:
    if sys.platform == "linux":
        with suppress(AttributeError):  # another C library
            getattr(ctypes.CDLL(None), function)(*arguments)
