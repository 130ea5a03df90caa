"""Takes the calibration batches of all processes through one loaded block."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from bitlathe._engine.joined import joined_forward
from bitlathe._engine.network import Visit
from bitlathe._engine.passes import Pass, Passes
from bitlathe._engine.samples import (
    Gatherer,
    add_stacked,
    calls_by_layer,
    join_routed,
    make_sample,
    with_residual,
)
from bitlathe._engine.stream import hidden_state
from bitlathe._engine.trace import ResidualLink, Structure, trace
from bitlathe._model.activations import NO_ROUNDING
from bitlathe._plan.memory import kept_scores, waiting_width
from bitlathe._support.tensors import FiniteCheck
from bitlathe.contracts import Layer, Sample, Statistics
from bitlathe.contracts._panels import most_at_once
from bitlathe.contracts._products import is_mixed

_QUANTIZED, _REFERENCE = 0, 1
Group = tuple[Layer, ...]


class Calibration:
    """The first stream goes through the block as it is changed, the second through the original."""

    def __init__(self, visit: Visit, weights: Mapping[str, Tensor]) -> None:
        self._name, self._runner, self._streams = visit.name, visit.runner, visit.streams
        self._world, self._layers = visit.world, list(weights)
        self._batches = visit.streams[0].waiting_at(visit.name) if visit.streams else []
        self.batch_count = max(visit.world.gather(len(self._batches)))
        self.current = dict(weights)
        """The layers' weights and the changed vectors, as the first stream sees them."""
        specs = [visit.runner.layout.layers[name] for name in weights]
        model, device = visit.runner.model, visit.runner.device
        length = max((visit.streams[0].length(index) for index in self._batches), default=0)
        width = waiting_width(specs, model, is_mixed(device)) + kept_scores(model, length, device)
        self._rounding = visit.rounding
        versions = (self.current, visit.rounding), (dict(weights), NO_ROUNDING)
        self._passes = [
            Passes(visit, stream, tensors, rounding, width)
            for stream, (tensors, rounding) in zip(visit.streams, versions, strict=False)
        ]
        self._finite = FiniteCheck()
        self._residuals: dict[str, ResidualLink] = {}
        self._reference_outputs: dict[int, Any] = {}

    @property
    def has_data(self) -> bool:
        return bool(self._streams)

    def change(self, name: str, tensor: Tensor) -> None:
        self.current[name] = tensor
        if self.has_data:
            # Which passes have gone through a vector is not known, so all start again.
            self._passes[_QUANTIZED].drop(name if name in self._layers else None)

    def stages(self) -> list[list[tuple[str, ...]]]:
        self.require_stream(_QUANTIZED)
        own = None
        if self._batches:
            own = trace(self._runner, self._name, self._streams[0], self._batches[0], self._layers)
        unreached = Structure([[(name,)] for name in self._layers], {})
        found = next(filter(None, self._world.gather(own)), unreached)
        self._residuals = found.residuals
        for passes in self._passes:
            passes.residual_entries = {link.entry for link in self._residuals.values()}
        return [part for stage in found.stages for part in self._by_rounding(stage)]

    def _by_rounding(self, stage: list[tuple[str, ...]]) -> Iterable[list[tuple[str, ...]]]:
        """Layers that round one input in different ways do not read the same values."""
        parts: dict[object, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
        for number, group in enumerate(stage):
            for name in group:
                site = self._rounding.inputs.get(name)
                parts[site and site.scheme][number].append(name)
        return ([tuple(names) for names in groups.values()] for groups in parts.values())

    def feed(self, statistics: Mapping[Group, Statistics], reference: bool) -> None:
        last = _REFERENCE if reference else _QUANTIZED
        self.require_stream(last)
        wanted = {layer.name for group in statistics for layer in group}
        distinct = {id(sums): sums for sums in statistics.values()}.values()  # groups may share one
        maxima = {name for sums in distinct for name in sums.maxima}
        for sums in () if self._world.is_leader else distinct:
            # Every process starts from the same totals, and the sum must hold them once.
            for name in sums.totals.keys() - maxima:
                sums.totals[name] = torch.zeros_like(sums.totals[name])
        gatherers = {group: Gatherer() for group in statistics}
        for index in self._batches:
            waiting = [passes.run_to(index, wanted) for passes in self._passes[: last + 1]]
            if not self._add_stacked(statistics, waiting):
                for group, sample in self._samples(list(statistics), waiting):
                    for gathered in gatherers[group].add(sample):
                        statistics[group].add(gathered)
            for passes, current in zip(self._passes, waiting, strict=False):
                passes.put(index, current)
        for group, gatherer in gatherers.items():
            for gathered in gatherer.flush():
                statistics[group].add(gathered)
        self._finite.require()
        self._world.add_up([sums.totals for sums in distinct], maxima)

    def forward(
        self, batch: int, tensors: Mapping[str, Tensor], reference: bool, mixed: bool | None
    ) -> Tensor:
        number = _REFERENCE if reference else _QUANTIZED
        self.require_stream(number)
        # A block that is being tuned has no use for passes that wait at a stage.
        self._passes[_QUANTIZED].drop()

        def own_part(tensors: Mapping[str, Tensor]) -> Tensor | None:
            if (index := self._own_batch(batch)) is None:
                return None
            gradients = torch.set_grad_enabled(any(t.requires_grad for t in tensors.values()))
            changed = {**self.current, **tensors}
            with gradients, self._runner.using(changed, None, mixed, self._rounding):
                return hidden_state(self._runner.call(self._name, self._streams[number], index))

        with torch.enable_grad():
            return joined_forward(self._world, own_part, tensors)

    def reference_output(self, batch: int) -> Tensor:
        self.require_stream(_REFERENCE)
        index = self._own_batch(batch)
        own = None if index is None else self._reference_output(index)
        return joined_forward(self._world, lambda _: own, {})

    def finish(self, advance: bool) -> Counter[str]:
        """Take every batch through the block as it now stands. Returns each layer's token count."""
        tokens: Counter[str] = Counter()
        for index in self._batches:
            finished = self._finish_pass(_QUANTIZED, index)
            tokens.update(finished.tokens)
            if advance:
                self._streams[_QUANTIZED].advance(index, finished.output)
            if advance and len(self._streams) > _REFERENCE:
                output = self._runner.store.fetch(self._reference_outputs.pop(index, None))
                if output is None:
                    output = self._finish_pass(_REFERENCE, index).output
                self._streams[_REFERENCE].advance(index, output)
        self._finite.require()
        return sum(self._world.gather(tokens), Counter())

    def close(self) -> None:
        for passes in self._passes:
            passes.close()

    def require_stream(self, number: int = _QUANTIZED) -> None:
        if len(self._streams) <= number:
            level = "reference" if number == _REFERENCE else "inputs"
            raise RuntimeError(f"this needs calibration={level!r} in the plugin's manifest")

    def _add_stacked(self, statistics: Mapping[Group, Statistics], waiting: Sequence[Pass]) -> bool:
        """Serve alike experts together, if their statistics know how. Returns whether it did."""
        kinds = {(type(sums), group[0].weight.shape[1]) for group, sums in statistics.items()}
        if len(kinds) != 1 or len({id(sums) for sums in statistics.values()}) < len(statistics):
            return False
        names, ((kind, width),) = [group[0].name for group in statistics], kinds
        most = most_at_once(self._runner.layout.layers[names[0]], self._runner.device, width**2)
        # A subclass that changes `add` would be passed over by what it inherits.
        if most == 1 or "stacked_sums" not in vars(kind):
            return False
        calls = [calls_by_layer(each) for each in waiting]
        own, *partners = (join_routed([each.get(name) for name in names]) for each in calls)
        if own is None or None in partners:
            return False
        self._finite.watch(own.inputs, f"The calibration input of {names[0]} or another expert")
        sample = make_sample(own, next(iter(partners), None), paired=bool(partners))
        counts = [len(calls[_QUANTIZED][name].inputs) for name in names]
        add_stacked(list(statistics.values()), sample, counts, most)
        return True

    def _samples(
        self, groups: Sequence[Group], waiting: Sequence[Pass]
    ) -> Iterator[tuple[Group, Sample]]:
        paired = len(waiting) > _REFERENCE
        own, partners = calls_by_layer(waiting[0]), calls_by_layer(waiting[-1])
        for group in groups:
            name = next((layer.name for layer in group if layer.name in own), None)
            if name is None:
                continue
            self._finite.watch(own[name].inputs, f"The calibration input of {name}")
            sample = make_sample(own[name], partners.get(name), paired)
            if paired and len(group) == 1 and name in self._residuals:
                sample = with_residual(sample, self._residuals[name], *waiting)
            yield group, sample

    def _own_batch(self, batch: int) -> int | None:
        if not 0 <= batch < self.batch_count:
            raise IndexError(f"there is no batch {batch}")
        return self._batches[batch] if batch < len(self._batches) else None

    def _reference_output(self, index: int) -> Tensor:
        if index not in self._reference_outputs:
            with torch.no_grad():
                output = self._finish_pass(_REFERENCE, index).output
            self._finite.require()
            if self._name == self._runner.layout.head:
                return hidden_state(output)  # logits are too large to keep
            self._reference_outputs[index] = self._runner.store.keep_all(output)
        return hidden_state(self._runner.store.fetch(self._reference_outputs[index]))

    def _finish_pass(self, stream: int, index: int) -> Pass:
        finished = self._passes[stream].run_to(index, ())
        self._finite.watch(hidden_state(finished.output), f"The output of {self._name}")
        return finished
