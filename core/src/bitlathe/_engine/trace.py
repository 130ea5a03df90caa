"""Learn a block's structure by watching one batch go through it."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from bitlathe._engine.runner import Runner
from bitlathe._engine.stream import Stream, hidden_state
from bitlathe.contracts import LayerCall


@dataclass(frozen=True)
class ResidualLink:
    """A layer's output, times `gain`, is added to the input of the block's child `entry`."""

    entry: str
    gain: float


@dataclass(frozen=True)
class Structure:
    stages: list[list[tuple[str, ...]]]
    """In forward order. A stage is a list of groups, and a group's layers share an input."""
    residuals: dict[str, ResidualLink]


def watch_entries(runner: Runner, unit: str, entries: dict[str, Tensor]) -> ExitStack:
    """While open, record the input of each of the block's children. Norms see the residual."""

    def record(name: str, _module: Any, args: tuple[Any, ...]) -> None:
        if args and isinstance(args[0], Tensor):
            entries.setdefault(name, args[0])

    hooks = ExitStack()
    for name, child in runner.model.skeleton.get_submodule(unit).named_children():
        hooks.enter_context(child.register_forward_pre_hook(partial(record, name)))
    return hooks


def trace(
    runner: Runner, unit: str, stream: Stream, index: int, layers: Collection[str]
) -> Structure:
    steps: list[list[tuple[Tensor, list[str]]]] = []
    entries: dict[str, Tensor] = {}
    written: dict[str, tuple[Any, list[str]]] = {}
    unseen = dict.fromkeys(layers)

    def listen(calls: Sequence[LayerCall], outputs: list[list[Tensor]] | None) -> None:
        if outputs is None:
            return
        groups = [(call.inputs, [n for n in call.layers if n in unseen]) for call in calls]
        groups = [(inputs, names) for inputs, names in groups if names]
        for name in (name for _, names in groups for name in names):
            del unseen[name]
        if len(calls) == 1 and groups:
            written[groups[0][1][0]] = outputs[0][0], list(entries)
            for inputs, names in (step[0] for step in steps if len(step) == 1):
                if inputs.is_set_to(groups[0][0]):
                    names += groups[0][1]
                    return
        if groups:
            steps.append(groups)

    if unit in layers:
        return Structure([[(unit,)]], {})
    with watch_entries(runner, unit, entries), runner.using({}, listen):
        output = hidden_state(runner.call(unit, stream, index))
    states = {name: state for name, state in entries.items() if state.shape == output.shape}
    residuals = {}
    for name, (result, earlier) in written.items():
        if isinstance(result, Tensor) and result.shape == output.shape:
            before = {entry: state for entry, state in states.items() if entry in earlier}
            after = [state for entry, state in states.items() if entry not in earlier]
            if link := _find_link(result, before, [*after, output]):
                residuals[name] = link
    stages = [[tuple(names) for _, names in step] for step in steps]
    return Structure(stages + [[(name,)] for name in unseen], residuals)


def _find_link(
    result: Tensor, before: dict[str, Tensor], after: list[Tensor]
) -> ResidualLink | None:
    """Look for two states that differ by a multiple of `result`, on a few of the last tokens."""

    def tail(tensor: Tensor) -> Tensor:
        return tensor.reshape(-1, tensor.shape[-1])[-16:].flatten().float()

    added = tail(result)
    for entry, earlier in before.items():
        for later in after:
            change = tail(later) - tail(earlier)
            gain = float(change @ added / (added @ added))
            if (change - gain * added).norm() < 0.01 * change.norm():
                return ResidualLink(entry, gain)
    return None
