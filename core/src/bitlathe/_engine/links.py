"""Find a block's links: guess them from one batch's way through it, and keep those that hold."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bitlathe._engine.network import Visit
from bitlathe._engine.stream import hidden_state
from bitlathe._model.folding import fold, touched
from bitlathe.contracts import LayerCall, Link

_TOLERANCE = 1e-4
_FLOAT32_NOISE = 1e-6
_NORM_SHIFTS = (0.0, 1.0)

Stage = Sequence[LayerCall]


class Probe:
    """One batch's output of a loaded block, to tell whether a change of parameters shows in it."""

    def __init__(self, visit: Visit, index: int) -> None:
        self._visit, self._index = visit, index
        self.stages: list[Stage] = []
        self.norm_outputs: dict[str, Tensor] = {}
        runner = visit.runner
        with ExitStack() as watching:
            for name, parameter in runner.parameters.items():
                if parameter.ndim == 1 and name.endswith(".weight"):
                    norm = name.removesuffix(".weight")
                    module = runner.model.skeleton.get_submodule(norm)
                    watching.enter_context(
                        module.register_forward_hook(partial(self._record, norm))
                    )
            self._expected = self._output({}, self._listen)
        inputs = visit.streams[0].fetch(index).tensors()[0]
        # The residual stream would drown a change in what the block adds to it.
        added = self._expected - inputs if inputs.shape == self._expected.shape else self._expected
        self._allowed = _TOLERANCE * added.norm(dim=-1) + _FLOAT32_NOISE * self._expected.norm(
            dim=-1
        )

    def is_unchanged(self, parameters: Mapping[str, Tensor]) -> bool:
        errors = (self._output(parameters, None) - self._expected).norm(dim=-1)
        # Rounding may tip a router's near tie for a few tokens. But a sequence's first token has
        # the largest activations, and all later ones lean on it.
        is_close = errors <= self._allowed
        return float(is_close.float().mean()) > 0.95 and bool(is_close[..., 0].all())

    def _output(self, parameters: Mapping[str, Tensor], listener: Any) -> Tensor:
        visit = self._visit
        with visit.runner.using(parameters, listener, mixed_precision=False):
            return hidden_state(visit.runner.call(visit.name, visit.streams[0], self._index))

    def _listen(self, calls: Stage, outputs: object) -> None:
        if outputs is None:
            self.stages.append(calls)

    def _record(self, norm: str, _module: Any, _inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            self.norm_outputs[norm] = output.flatten(0, -2)


def find_links(visit: Visit, index: int) -> list[Link]:
    probe, runner = Probe(visit, index), visit.runner
    generator = torch.Generator().manual_seed(0)

    def holds(links: Sequence[Link]) -> bool:
        copies = {name: runner.parameters[name].clone() for name in touched(runner.layout, links)}
        draws = [0.5 + 1.5 * torch.rand(len(link.channels), generator=generator) for link in links]
        fold(copies, runner.layout, [(k, k.tie(d)) for k, d in zip(links, draws, strict=True)])
        return probe.is_unchanged(copies)

    def first_that_holds(guesses: Iterable[Sequence[Link]]) -> Sequence[Link]:
        return next((links for links in guesses if holds(links)), ())

    found = [link for link in runner.layout.links if link.producer.startswith(f"{visit.name}.")]
    for norm, output in probe.norm_outputs.items():
        stages = [stage for stage in probe.stages if all(_reads(call, output) for call in stage)]
        consumers = tuple(name for stage in stages for call in stage for name in call.layers)
        guesses = [[Link(norm, consumers, range(output.shape[1]), shift)] for shift in _NORM_SHIFTS]
        if consumers and not _is_linked(consumers[0], found):
            found += first_that_holds(guesses)

    # All experts' layers of one kind are tried at once.
    order = [name for stage in probe.stages for call in stage for name in call.layers]
    families: dict[str, list[str]] = defaultdict(list)
    kinds: dict[str, list[list[Link]]] = defaultdict(list)
    for name in dict.fromkeys(order):
        siblings = families[name.rpartition(".")[0]]
        if not _is_linked(name, found):
            kinds[re.sub(r"\.\d+\.", ".", name)].append(list(_guesses(visit, name, siblings)))
        siblings.append(name)
    for members in kinds.values():
        found += first_that_holds(zip(*members, strict=False))
    return found


def _reads(call: LayerCall, rows: Tensor) -> bool:
    expected = rows if call.tokens is None else rows[call.tokens.clamp(max=len(rows) - 1)]
    return call.inputs.flatten(0, -2).equal(expected)


def _is_linked(layer: str, links: Sequence[Link]) -> bool:
    return any(layer in link.consumers for link in links)


def _guesses(visit: Visit, consumer: str, siblings: Sequence[str]) -> Iterator[Link]:
    """The latest sibling first. In a fused projection, the rows that count are the last."""
    layers, config = visit.runner.layout.layers, visit.runner.model.text_config
    width = layers[consumer].shape[1]
    heads = getattr(config, "num_attention_heads", 1)
    repeats = heads // (getattr(config, "num_key_value_heads", None) or heads)
    for producer in reversed(siblings):
        rows = layers[producer].shape[0]
        if rows >= width:
            yield Link(producer, (consumer,), range(rows - width, rows))
        if repeats > 1 and width % heads == 0 and rows >= width // repeats:
            # Grouped-query attention gives each value head to several query heads.
            by_head = torch.arange(rows - width // repeats, rows).view(-1, width // heads)
            channels = by_head.repeat_interleave(repeats, 0).flatten()
            yield Link(producer, (consumer,), tuple(channels.tolist()))
