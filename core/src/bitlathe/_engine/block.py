"""The `Block` that algorithms get, on top of the runner and the streams."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from bitlathe._engine.passes import Passes
from bitlathe._engine.runner import Runner, hidden_state
from bitlathe._engine.samples import Gatherer, calls_by_layer, make_sample, with_residual
from bitlathe._engine.store import tensors_in
from bitlathe._engine.stream import Stream
from bitlathe._engine.trace import ResidualLink, trace
from bitlathe._model.model import require_finite
from bitlathe._plan.job import Job
from bitlathe._plan.memory import waiting_width
from bitlathe.contracts import Block, Grid, Layer, QuantizedWeight, Scheme, Slot, Stage, Statistics


class LoadedBlock(Block):
    def __init__(
        self, job: Job, runner: Runner, streams: list[Stream], name: str, seed: int
    ) -> None:
        self.name, self.limits, self.device = name, job.plan.limits, runner.device
        self.generator = torch.Generator().manual_seed(seed)
        packed = job.units[name].packed
        self.layers = {
            p.spec.name: Layer(p.spec.name, runner.tensor(p.spec.weight).contiguous(), p.scheme)
            for p in packed
        }
        conversion = job.model.conversion
        self.vectors = {
            parameter: runner.tensor(Slot(parameter))
            for parameter in job.model.contents[name]
            if conversion.state[parameter].ndim == 1 and conversion.is_direct(parameter)
            if parameter.endswith((".weight", ".bias"))
        }
        self.adjusted: dict[str, Tensor] = {}
        """Changed vectors as they will be stored, by their names on disk."""
        self.notes: dict[str, list[str]] = defaultdict(list)

        self._job, self._runner, self._streams = job, runner, streams
        self._batches = streams[0].waiting_at(name) if streams else []
        self.batch_count = len(self._batches)
        self._used: dict[str, QuantizedWeight] = {}
        self._current = {name: layer.weight for name, layer in self.layers.items()}
        config = job.model.text_config
        width = waiting_width(
            [p.spec for p in packed],
            getattr(config, "hidden_size", 0),
            getattr(config, "num_experts_per_tok", None) or 1,
        )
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
        return grid

    def stages(self) -> Iterator[Stage]:
        self._require_streams(1)
        stages: list[list[tuple[str, ...]]] = [[(name,)] for name in self.layers]
        if self._batches:
            found = trace(self._runner, self.name, self._streams[0], self._batches[0], self.layers)
            stages, self._residuals = found.stages, found.residuals
        for passes in self._passes:
            passes.residual_entries = {link.entry for link in self._residuals.values()}
        for groups in stages:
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
        gradients = torch.set_grad_enabled(any(t.requires_grad for t in tensors.values()))
        with gradients, self._runner.using({**self._current, **tensors}, None, mixed_precision):
            stream = self._streams[reference_inputs]
            return hidden_state(self._runner.call(self.name, stream, self._batches[batch]))

    def reference_output(self, batch: int) -> Tensor:
        self._require_streams(2)
        index = self._batches[batch]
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
        self.notes[message].append(layer or self.name)

    def feed(self, statistics: Mapping[tuple[Layer, ...], Statistics], reference: bool) -> None:
        self._require_streams(1 + reference)
        wanted = {layer.name for group in statistics for layer in group}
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
        return tokens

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
