"""The `Block` that algorithms get, on top of the runner and the streams."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from bitlathe._checkpoint.packing import grid_fault
from bitlathe._engine.joined import joined_forward
from bitlathe._engine.passes import Passes
from bitlathe._engine.runner import Runner, hidden_state
from bitlathe._engine.samples import Gatherer, calls_by_layer, make_sample, with_residual
from bitlathe._engine.store import tensors_in
from bitlathe._engine.stream import Stream
from bitlathe._engine.trace import ResidualLink, Structure, trace
from bitlathe._plan.job import Job
from bitlathe._plan.memory import waiting_width
from bitlathe._tensors import is_finite, relative_error, require_finite
from bitlathe.contracts import Block, Grid, Layer, QuantizedWeight, Scheme, Slot, Stage, Statistics
from bitlathe.errors import PluginError


class LoadedBlock(Block):
    def __init__(
        self, job: Job, runner: Runner, streams: list[Stream], name: str, seed: int
    ) -> None:
        self.name, self.limits, self.device = name, job.limits, runner.device
        self.generator = torch.Generator().manual_seed(seed)
        packed = job.units[name].packed
        self.layers = {
            p.spec.name: Layer(p.spec.name, runner.tensor(p.spec.weight).contiguous(), p.scheme)
            for p in packed
        }
        units = [unit for unit in job.units if unit]
        later = units[units.index(name) + 1 :]
        self.blocks_after = sum(bool(job.units[unit].packed) for unit in later)
        conversion = job.model.conversion
        self.vectors = {
            parameter: runner.tensor(Slot(parameter))
            for parameter in job.model.contents[name]
            if conversion.state[parameter].ndim == 1 and conversion.is_direct(parameter)
            if parameter.endswith((".weight", ".bias"))
        }
        self.adjusted: dict[str, Tensor] = {}
        """Changed vectors as they will be stored, by their names on disk."""
        self._notes: dict[str, list[str]] = defaultdict(list)

        self._job, self._runner, self._streams = job, runner, streams
        self._batches = streams[0].waiting_at(name) if streams else []
        self._world, self.processes = job.world, job.world.size
        self.batch_count = max(job.world.gather(len(self._batches)))
        self._used: dict[str, QuantizedWeight] = {}
        self._current = {name: layer.weight for name, layer in self.layers.items()}
        width = waiting_width([p.spec for p in packed], job.model)
        self._passes = [
            Passes(runner, name, stream, tensors, width)
            for stream, tensors in zip(streams, (self._current, dict(self._current)), strict=False)
        ]
        self._residuals: dict[str, ResidualLink] = {}
        self._reference_outputs: dict[int, Any] = {}

    def observe(self, weight: Tensor, scheme: Scheme, importance: Tensor | None = None) -> Grid:
        grid: Grid = self._job.plugins.call(
            "observe", weight=weight, scheme=scheme, limits=self.limits, importance=importance
        )
        fault = grid_fault(grid, weight.shape, scheme, self.limits)
        if not fault and not grid.scales.all():
            fault = "has a scale of zero"
        if fault:
            if not is_finite(weight):
                raise ValueError("it gave the observer NaN or infinity")
            observer = next(p for p in self._job.plugins.selected if p.kind == "observer")
            raise PluginError(f"The {observer} failed: its result in {self.name} {fault}.")
        return grid

    def stages(self) -> Iterator[Stage]:
        self._require_streams(1)
        own = None
        if self._batches:
            own = trace(self._runner, self.name, self._streams[0], self._batches[0], self.layers)
        unreached = Structure([[(name,)] for name in self.layers], {})
        found = next(filter(None, self._world.gather(own)), unreached)
        self._residuals = found.residuals
        for passes in self._passes:
            passes.residual_entries = {link.entry for link in self._residuals.values()}
        for groups in found.stages:
            yield _Stage(self, [tuple(self.layers[name] for name in group) for group in groups])

    def use(self, name: str, weight: QuantizedWeight) -> None:
        if self._passes and self._used.get(name) is not weight:
            self._used[name] = weight
            self._current[name] = weight.dequantize().to(self.device)
            self._passes[0].drop(name)

    def adjust(self, name: str, vector: Tensor) -> None:
        if vector.shape != self.vectors[name].shape:
            raise ValueError(f"{name} must keep its shape")
        key = self._job.model.layout.sources[name][0]
        self.adjusted[key] = vector.detach().to("cpu", self._job.model.source.tensors[key].dtype)
        require_finite(self.adjusted[key], f"The tuned {name}")
        self._current[name] = self.adjusted[key].to(self.device, torch.float32)
        for passes in self._passes[:1]:
            passes.drop()

    def forward(
        self,
        batch: int,
        tensors: Mapping[str, Tensor],
        *,
        reference_inputs: bool = False,
        mixed_precision: bool | None = None,
    ) -> Tensor:
        self._require_streams(1 + reference_inputs)
        # A block that is being tuned has no use for passes that wait at a stage.
        self._passes[0].drop()
        stream = self._streams[reference_inputs]

        def own_part(tensors: Mapping[str, Tensor]) -> Tensor | None:
            if (index := self._own_batch(batch)) is None:
                return None
            gradients = torch.set_grad_enabled(any(t.requires_grad for t in tensors.values()))
            with gradients, self._runner.using({**self._current, **tensors}, None, mixed_precision):
                return hidden_state(self._runner.call(self.name, stream, index))

        with torch.enable_grad():
            return joined_forward(self._world, own_part, tensors)

    def reference_output(self, batch: int) -> Tensor:
        self._require_streams(2)
        index = self._own_batch(batch)
        own = None if index is None else self._reference_output(index)
        return joined_forward(self._world, lambda _: own, {})

    def map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        shares = self._world.gather([function(item) for item in self._world.share(items)])
        return [shares[n % self.processes][n // self.processes] for n in range(len(items))]

    def _own_batch(self, batch: int) -> int | None:
        if not 0 <= batch < self.batch_count:
            raise IndexError(f"there is no batch {batch}")
        return self._batches[batch] if batch < len(self._batches) else None

    def _reference_output(self, index: int) -> Tensor:
        if index not in self._reference_outputs:
            with torch.no_grad():
                output = self._finish_pass(1, index).output
            if self.name == self._runner.layout.head:
                return hidden_state(output)  # logits are too large to keep
            self._reference_outputs[index] = output
            for tensor in tensors_in(output):
                self._runner.store.keep(tensor)
        return hidden_state(self._runner.store.fetch(self._reference_outputs[index]))

    def note(self, message: str, layer: str | None = None) -> None:
        self._notes[message].append(layer or self.name)

    def all_notes(self) -> dict[str, list[str]]:
        merged: dict[str, dict[str, None]] = defaultdict(dict)
        for notes in self._world.gather(dict(self._notes)):
            for message, layers in notes.items():
                merged[message] |= dict.fromkeys(layers)
        return {message: list(layers) for message, layers in merged.items()}

    def weight_error(self, name: str, result: QuantizedWeight) -> float:
        used = self._current[name] if name in self._used else result.dequantize().to(self.device)
        return relative_error(used, self.layers[name].weight)

    def feed(self, statistics: Mapping[tuple[Layer, ...], Statistics], reference: bool) -> None:
        self._require_streams(1 + reference)
        wanted = {layer.name for group in statistics for layer in group}
        if not self._world.is_leader:
            # Every process starts from the same totals, and the sum must hold them once.
            for sums in statistics.values():
                sums.totals = {name: torch.zeros_like(total) for name, total in sums.totals.items()}
        gatherers = {group: Gatherer() for group in statistics}
        for index in self._batches:
            waiting = [passes.run_to(index, wanted) for passes in self._passes[: 1 + reference]]
            own, partners = calls_by_layer(waiting[0]), calls_by_layer(waiting[-1])
            for group, gatherer in gatherers.items():
                name = next((layer.name for layer in group if layer.name in own), None)
                if name is None:
                    continue
                require_finite(own[name].inputs, f"The calibration input of {name}")
                sample = make_sample(own[name], partners.get(name), reference)
                if reference and len(group) == 1 and name in self._residuals:
                    sample = with_residual(sample, self._residuals[name], *waiting)
                for gathered in gatherer.add(sample):
                    statistics[group].add(gathered)
            for passes, current in zip(self._passes, waiting, strict=False):
                passes.put(index, current)
        for group, gatherer in gatherers.items():
            for gathered in gatherer.flush():
                statistics[group].add(gathered)
        self._world.add_up([own.totals for own in statistics.values()])

    def finish(self, advance: bool) -> Counter[str]:
        """Take every batch through the block as it now stands. Returns each layer's token count."""
        tokens: Counter[str] = Counter()
        for index in self._batches:
            finished = self._finish_pass(0, index)
            tokens.update(finished.tokens)
            if advance:
                self._streams[0].advance(index, finished.output)
            if advance and len(self._streams) > 1:
                kept = self._runner.store.fetch(self._reference_outputs.pop(index, None))
                output = self._finish_pass(1, index).output if kept is None else kept
                self._streams[1].advance(index, output)
        return sum(self._world.gather(tokens), Counter())

    def close(self) -> None:
        for passes in self._passes:
            passes.drop()

    def _finish_pass(self, stream: int, index: int) -> Any:
        finished = self._passes[stream].run_to(index, ())
        require_finite(hidden_state(finished.output), f"The output of {self.name}")
        return finished

    def _require_streams(self, count: int) -> None:
        if len(self._streams) < count:
            level = ("inputs", "reference")[count - 1]
            raise RuntimeError(f"this needs calibration={level!r} in the algorithm's manifest")


class _Stage(Stage):
    def __init__(self, block: LoadedBlock, groups: list[tuple[Layer, ...]]) -> None:
        self._block, self.groups = block, groups

    def feed(
        self, statistics: Mapping[tuple[Layer, ...], Statistics], reference: bool = False
    ) -> None:
        self._block.feed(statistics, reference)
