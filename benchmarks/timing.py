"""Wall time and peak memory of whole processes.

A shared host's speed drifts over minutes. So commands that are to be compared take turns, each
alone on the CPU, and all of them meet the same slow and fast spells.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from harness import HERE

TURNS = 20


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_mb: float


@dataclass(frozen=True)
class Entry:
    words: list[str]
    log: Path
    rough_seconds: float = 100
    """Sets the length of its turns, so that all entries end at about the same time."""


def measure(words: list[str], log: Path) -> Cost:
    ((_, cost),) = take_turns([Entry(words, log)])
    return cost


def take_turns(entries: list[Entry]) -> Iterator[tuple[Entry, Cost]]:
    """Each entry and its cost, as it ends."""
    waiting: list[tuple[Entry, subprocess.Popen | None]] = [(entry, None) for entry in entries]
    process = None
    try:
        while waiting:
            entry, process = waiting.pop(0)
            process = process or _start(entry)
            _for_tree(process, psutil.Process.resume)
            for _ in range(int(5 * entry.rough_seconds / TURNS) + 1):
                # Again and again, because `fg` after Ctrl-Z wakes them all.
                for _, other in waiting:
                    _for_tree(other, psutil.Process.suspend)
                if process.poll() is None:
                    time.sleep(0.2)
            if process.poll() is None:
                waiting.append((entry, process))
            elif process.returncode:
                raise SystemExit(f"{' '.join(map(str, entry.words))} failed; see {entry.log}")
            else:
                yield entry, Cost(*json.loads(process.stdout.read()))
    finally:
        for left in [process, *(other for _, other in waiting)]:
            _for_tree(left, psutil.Process.kill)


def _start(entry: Entry) -> subprocess.Popen:
    env = {
        **os.environ,
        "GPTQMODEL_CPU_WORKERS": str(os.cpu_count()),
        # A new work folder starts with no compiled kernels, as a new install does.
        "NUMBA_CACHE_DIR": str(entry.log.parent / "numba-cache"),
    }
    words = [sys.executable, HERE / "stopwatch.py", *entry.words]
    with entry.log.open("w") as log:
        return subprocess.Popen(
            words, stdout=subprocess.PIPE, stderr=log, cwd=entry.log.parent, env=env
        )


def _for_tree(process: subprocess.Popen | None, action) -> None:
    if process is not None and process.poll() is None:
        root = psutil.Process(process.pid)
        for member in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                action(member)
