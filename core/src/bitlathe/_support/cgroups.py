"""The memory limit that a container or a job scheduler has set on this process."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

MEMBERSHIPS, ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def memory_limit() -> int | None:
    """The lowest of its own group's and of all above that, in bytes."""
    limits = []
    for path in _limit_files():
        with suppress(OSError, ValueError):  # no such level, or "max"
            limits.append(int(path.read_text()))
    return min(limits, default=None)


def _limit_files() -> Iterator[Path]:
    for line in MEMBERSHIPS.read_text().splitlines() if MEMBERSHIPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        own = Path(group.lstrip("/"))
        for level in (own, *own.parents):
            if not controllers:  # version 2
                yield ROOT / level / "memory.max"
            elif "memory" in controllers.split(","):
                yield ROOT / "memory" / level / "memory.limit_in_bytes"
