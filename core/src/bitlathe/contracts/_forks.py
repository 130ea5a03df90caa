"""OpenMP's threads do not survive a fork, and a child that calls on them hangs or aborts."""

import os
from functools import cache

import torch

_forked = False


def is_forked() -> bool:
    """Whether this process was forked after a run. A compiled kernel must then use one thread."""
    return _forked


@cache
def watch_for_forks() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_use_one_thread)


def _use_one_thread() -> None:
    global _forked
    _forked = True
    torch.set_num_threads(1)
