"""Forward passes through one block that wait at a stage while its layers are solved."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from greenlet import GreenletExit, greenlet
from torch import Tensor

from bitlathe._engine.network import Visit
from bitlathe._engine.stream import Stream
from bitlathe._engine.trace import watch_entries
from bitlathe._model.activations import Rounding
from bitlathe.contracts import LayerCall


@dataclass
class Pass:
    thread: greenlet
    calls: Sequence[LayerCall] = ()
    """Where it waits."""
    entries: dict[str, Tensor] = field(default_factory=dict)
    tokens: Counter[str] = field(default_factory=Counter)
    """The layers that it has gone through, and how many tokens each got."""
    output: Any = None


class Passes:
    """One stream's passes. One that is dropped, as stale or for lack of room, just starts again."""

    def __init__(
        self,
        visit: Visit,
        stream: Stream,
        tensors: Mapping[str, Tensor],
        rounding: Rounding,
        width: int,
    ) -> None:
        self._runner, self._unit, self._stream = visit.runner, visit.name, stream
        self._tensors, self._rounding = tensors, rounding
        # A pass that waits holds its inputs as they came, and rounded.
        self._width = 2 * width if rounding.inputs else width
        self._waiting: dict[int, tuple[Pass, int]] = {}
        self._running: Pass | None = None
        self.residual_entries: Collection[str] = ()

    def run_to(self, index: int, layers: Collection[str]) -> Pass:
        """Run a batch until it is about to enter one of `layers`, or to the end. Then `put` it."""
        current = self._take(index)
        if current and any(name in current.tokens for name in layers):
            _end(current)
            current = None
        if current is None:
            current = Pass(greenlet(lambda: self._runner.call(self._unit, self._stream, index)))
        self._running = current

        def wanted(calls: Sequence[LayerCall]) -> bool:
            return any(name in layers for call in calls for name in call.layers)

        if current.thread.dead or wanted(current.calls):
            return current
        tokens, thread = current.tokens, current.thread

        def listen(calls: Sequence[LayerCall], outputs: list[list[Tensor]] | None) -> None:
            if outputs is not None:
                for call in calls:
                    rows = call.inputs.numel() // call.inputs.shape[-1]
                    tokens.update(dict.fromkeys(call.layers, rows))
            elif wanted(calls):
                thread.parent.switch(calls)

        current.calls, entries = (), dict(current.entries)
        with (
            watch_entries(self._runner, self._unit, entries),
            self._runner.using(self._tensors, listen, rounding=self._rounding),
        ):
            reply = thread.switch()
        current.entries = {k: v for k, v in entries.items() if k in self.residual_entries}
        if thread.dead:
            current.output = reply
        else:
            current.calls = reply
        return current

    def put(self, index: int, current: Pass) -> None:
        """Let the pass wait for the next stage, if there is room."""
        self._running = None
        size = 4 * self._width * self._stream.tokens(index)
        if self._runner.store.working.take(size):
            self._waiting[index] = current, size
        else:
            _end(current)

    def drop(self, layer: str | None = None) -> None:
        """End the passes that went through `layer` before it changed, or all of them."""
        for index, (current, _) in list(self._waiting.items()):
            if layer is None or layer in current.tokens:
                self._take(index)
                _end(current)

    def close(self) -> None:
        """A suspended pass is never collected, so one that an error left behind must end too."""
        self.drop()
        if self._running:
            _end(self._running)

    def _take(self, index: int) -> Pass | None:
        current, size = self._waiting.pop(index, (None, 0))
        self._runner.store.working.give(size)
        return current


def _end(current: Pass) -> None:
    current.thread.throw(GreenletExit)
    current.calls = ()
