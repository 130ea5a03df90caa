"""Ctrl-C, and the SIGTERM with which launchers and schedulers end a job."""

import os
import signal

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
INTERRUPTED = 130


def exit_at_once_on_interrupt() -> None:
    """For the imports: there is nothing to tidy, and native modules mishandle an exception."""
    for number in _SIGNALS:
        signal.signal(number, _exit)


def unwind_on_interrupt() -> None:
    """For the work, whose temporary files should go."""
    for number in _SIGNALS:
        if signal.getsignal(number) is _exit:
            signal.signal(number, signal.default_int_handler)


def _exit(*_: object) -> None:
    os.write(2, b"Interrupted.\n")
    os._exit(INTERRUPTED)
