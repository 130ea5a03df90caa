"""Time by phase, for reports."""

import time


class Clock:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._last = time.monotonic()

    def lap(self, phase: str | None) -> None:
        """Count the time since the last lap towards `phase`, or towards none."""
        before, self._last = self._last, time.monotonic()
        if phase:
            self.seconds[phase] = self.seconds.get(phase, 0) + self._last - before
