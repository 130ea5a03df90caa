"""The listener that prints a run: its plan, its progress with time left, and its result."""

import time
from datetime import timedelta
from typing import Self

from rich import progress

from bitlathe._checkpoint.ruin import explain_ruin
from bitlathe._console import views
from bitlathe.contracts import Plan, Result
from bitlathe.hooks import hookimpl


class Notices:
    """For a job whose own output is its result."""

    @hookimpl
    def bitlathe_notice(self, message: str) -> None:
        views.console(stderr=True).print(message)


class Progress:
    def __init__(self, quiet: bool) -> None:
        self._out = views.console()
        self._out.quiet = quiet
        self._bar = progress.Progress(
            progress.BarColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=self._out,
            disable=quiet or not self._out.is_terminal,
        )
        self._task = self._bar.add_task("Preparing", total=None)
        self._started = time.monotonic()
        self._first_done: tuple[int, float] | None = None
        """The number of this attempt's first block, and when it was finished."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.live.stop()

    @hookimpl
    def bitlathe_run_started(self, plan: Plan) -> None:
        views.show_plan(plan, self._out)
        self._out.print()
        self._bar.start()

    @hookimpl
    def bitlathe_notice(self, message: str) -> None:
        self._out.print(message)

    @hookimpl
    def bitlathe_block_finished(self, finished: int, total: int, resumed: bool) -> None:
        text = f"Block {finished} of {total}"
        if resumed:
            text += " was already done"
        elif self._first_done is None:
            # It also paid for the embeddings and for compiling kernels, so its time says little.
            self._first_done = finished, time.monotonic()
        else:
            first, since = self._first_done
            left = (time.monotonic() - since) / (finished - first) * (total - finished)
            text += f", {timedelta(seconds=round(left))} left"
        self._bar.update(self._task, completed=finished, total=total, description=text)
        if self._bar.disable:
            self._out.print(text)

    @hookimpl
    def bitlathe_run_finished(self, result: Result) -> None:
        self._bar.live.stop()
        views.show_result(result, time.monotonic() - self._started, self._out)
        # Also in a quiet run, and where a script that drops the output still shows it.
        for each in (result, *result.others):
            if cause := explain_ruin(each):
                warning = f"\nWARNING: THE MODEL IN {each.output} IS RUINED. {cause}"
                views.console(stderr=True).print(warning, style="bold red")
