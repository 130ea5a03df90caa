"""Turn what can go wrong anywhere in a run into our own errors."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bitlathe._plugins.selection import is_out_of_memory
from bitlathe.errors import BitlatheError, ModelError, OutOfMemoryError, OutputError, PluginError

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_LARGER_MACHINE = "one block must fit in float32, so free some or use a larger device"


@contextmanager
def explained_failures(folder: Path, saving: str | None = None) -> Iterator[None]:
    """`saving` says how this job could do with less memory."""
    try:
        yield
    except Exception as error:
        cause = error.__cause__ if isinstance(error, PluginError) else error
        if cause and is_out_of_memory(cause):
            raise OutOfMemoryError(f"Out of memory: {saving or _LARGER_MACHINE}.") from error
        if (
            isinstance(cause, OSError)
            and cause.errno
            and (cause is error or cause.errno in _DISK_FULL)
        ):
            raise OutputError(
                f"Cannot write to {folder} ({cause.strerror}): make room or fix its permissions, "
                "then run the same command, which goes on from the last finished block."
            ) from error
        if isinstance(error, BitlatheError):
            raise
        raise ModelError(f"The model failed to run: {type(error).__name__}: {error}") from error
