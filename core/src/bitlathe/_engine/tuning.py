"""Let steps tune what the finished model stores in float, with its codes fixed."""

import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter

import torch
from torch import Tensor

from bitlathe import contracts, hooks
from bitlathe._data.batches import Batch
from bitlathe._engine.network import Gradients, Loss, Network
from bitlathe._engine.unpacked import UnpackedModel
from bitlathe._engine.world import Machine
from bitlathe._model.activations import as_a_runtime
from bitlathe._model.model import Model
from bitlathe._plan.blocks import BlockResult, Tuned, TuningJournal, seed_for
from bitlathe._plan.schedule import Schedule
from bitlathe._plugins.selection import Plugins
from bitlathe._plugins.validation import grids_fault, scale_sets
from bitlathe.contracts import Floats, QuantizedWeight

FloatsOf = Callable[[str], Floats]


@torch.no_grad()
def tune_model(
    model: Model,
    sequences: Sequence[Batch],
    kept_aside: int,
    machine: Machine,
    schedule: Schedule,
    plugins: Plugins,
    results: Mapping[str, BlockResult],
    journal: TuningJournal,
) -> None:
    steps = plugins.steps_with(hooks.bitlathe_tune_model)
    kept = journal.progress()
    done, progress = kept or (0, 0)
    if done == len(steps):
        return
    whole = _WholeModel(model, sequences, kept_aside, machine, schedule, plugins, results, journal)
    for block in whole.blocks if kept else ():
        whole.unpacked.put(block, journal.read(block))
    for number in range(done, len(steps)):
        whole.begin_step(number, progress if number == done else 0)
        with whole.walks:
            steps[number].call(hooks.bitlathe_tune_model, network=whole)
        whole.record(number + 1, 0)


class _WholeModel(contracts.Network):
    def __init__(
        self,
        model: Model,
        sequences: Sequence[Batch],
        kept_aside: int,
        machine: Machine,
        schedule: Schedule,
        plugins: Plugins,
        results: Mapping[str, BlockResult],
        journal: TuningJournal,
    ) -> None:
        self._model, self._sequences, self._world = model, sequences, machine.world
        self._plugins, self._journal = plugins, journal
        self._plans = {plan.name: plan for plan in schedule.blocks}
        self.blocks, self.sequence_count = model.layout.blocks, len(self._sequences)
        self.kept_aside = kept_aside
        self.schemes = {spec.name: scheme for spec, scheme in schedule.plan.quantized}
        self.processes, self.folder = machine.world.size, machine.spill / "step"
        self.seed = seed_for(schedule.plan.recipe.seed, len(schedule.blocks))
        self.walks = Network(model, [], machine)
        self.unpacked = UnpackedModel(model, self.schemes, results, machine.spill / "unpacked")
        sites = [site for plan in schedule.blocks for site in plan.sites]
        self._rounding = as_a_runtime(sites, self.unpacked.ranges.__getitem__, plugins)

    def begin_step(self, number: int, progress: int) -> None:
        self._step, self.progress = number, progress
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()

    def record(self, step: int, progress: int) -> None:
        blocks = ((block, self.unpacked.tuned(block)) for block in self.blocks)
        self._journal.write((step, progress), blocks)

    def floats(self, block: str) -> Floats:
        tuned = self.unpacked.tuned(block)
        scales = {name: grid.scales for name, grid in tuned.grids.items()}
        offsets = {n: grid.offsets for n, grid in tuned.grids.items() if grid.offsets is not None}
        return Floats(scales, offsets, tuned.vectors)

    def forward(
        self, sequences: Sequence[int], floats: FloatsOf | None = None
    ) -> Iterator[tuple[int, Tensor]]:
        own = self._take(sequences)
        if floats is None:
            walk = self.walks.forward()
        else:
            read = partial(self._read, floats, self._outer_vectors(floats))
            walk = self.walks.forward(read, self._rounding)
        return zip(own, map(itemgetter(0), walk), strict=True)

    def backward(
        self, loss: Loss, sequences: Sequence[int], floats: FloatsOf
    ) -> Iterator[tuple[str, Floats]]:
        own = self._take(sequences)
        outer = {name: leaf.requires_grad_() for name, leaf in self._outer_vectors(floats).items()}
        read = partial(self._read, floats, outer)

        def batch_loss(index: int, logits: Tensor) -> Tensor:
            return loss(own[index], logits.squeeze(0))

        for gradients in self.walks.backward(batch_loss, read, self._rounding):
            block, found = gradients.visit.name, self._gradients(gradients, outer)
            del gradients  # before the next block is loaded
            yield block, found

    def keep(self, floats: FloatsOf, progress: int) -> None:
        for block in self.blocks:
            tuned, plan = self._storable(block, floats(block)), self._plans[block]
            if fault := grids_fault(tuned.grids, plan.schemes, plan.limits):
                raise ValueError(f"its result for {fault}")
            self.unpacked.put(block, tuned)
        self.progress = progress
        self.record(self._step, progress)

    def note(self, message: str) -> None:
        self._plugins.notice(message)

    def total(self, value: float) -> float:
        return sum(self._world.gather(float(value)))

    def _take(self, sequences: Sequence[int]) -> list[int]:
        """Make this process's share of them the next walk's batches."""
        own = [number for number in sequences if number % self.processes == self._world.rank]
        self.walks.batches = [self._sequences[number] for number in own]
        return own

    def _storable(self, block: str, floats: Floats) -> Tuned:
        old, limits, grids = self.unpacked.tuned(block), self._plans[block].limits, {}
        for name, grid in old.grids.items():
            _require_shape(name, floats.scales[name], grid.scales)
            moved = replace(grid, scales=floats.scales[name], offsets=floats.offsets.get(name))
            grids[name] = limits.fit(moved, self.schemes[name])
        for name, vector in old.vectors.items():
            _require_shape(name, floats.vectors[name], vector)
        return Tuned(grids, {n: self._model.as_stored(n, floats.vectors[n]) for n in old.vectors})

    def _outer_vectors(self, floats: FloatsOf) -> dict[str, Tensor]:
        vectors = floats(self.blocks[-1]).vectors
        return {
            name: self._model.as_stored(name, vectors[name]).to(self._world.device)
            for name in self._model.outer_vectors()
        }

    def _read(
        self, floats: FloatsOf, outer: dict[str, Tensor], unit: str | None
    ) -> dict[str, Tensor]:
        if unit is None or unit == self._model.layout.head:
            return self.unpacked.outside(unit) | (outer if unit is None else {})
        self._loaded = self._storable(unit, floats(unit))
        return self.unpacked.parameters(unit, self._loaded, self._world.device)

    def _gradients(self, gradients: Gradients, outer: Mapping[str, Tensor]) -> Floats:
        block, runner, tuned = gradients.visit.name, gradients.visit.runner, self._loaded
        layers = {spec.name: runner.tensor(spec.weight) for spec in self._plans[block].schemes}
        vectors = {name: runner.parameters[name] for name in self._model.vectors(block)}
        found = gradients.of_own_batches(layers | vectors)
        found |= {name: own.grad for name, own in outer.items() if own.grad is not None}
        result = Floats(
            {}, {}, {name: found[name].cpu() for name in tuned.vectors if name in found}
        )
        for name, weight in self.unpacked.weights(block, tuned).items():
            if name in found:
                _add_grid_gradients(result, name, weight, layers[name], found.pop(name))
        self._world.add_up([result.scales, result.offsets, result.vectors])

        # What no token reached, such as an idle expert, has a gradient of zero.
        shapes = self.floats(block)
        for kind, own in vars(result).items():
            own |= {n: torch.zeros_like(t) for n, t in vars(shapes)[kind].items() if n not in own}
        return Floats(
            self._shared(block, result.scales), self._shared(block, result.offsets), result.vectors
        )

    def _shared(self, block: str, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Summed over the rows and the fused layers that share a scale."""
        plan, shared = self._plans[block], dict(values)
        schemes = {spec: scheme for spec, scheme in plan.schemes.items() if spec.name in values}
        for members in scale_sets(schemes, plan.limits):
            names = [spec.name for spec in members]
            rows = torch.cat([values[name] for name in names])
            sums = plan.limits.share(rows, schemes[members[0]], "sum")
            shared |= zip(names, sums.split([spec.shape[0] for spec in members]), strict=True)
        return shared


def _add_grid_gradients(
    result: Floats, name: str, weight: QuantizedWeight, values: Tensor, gradient: Tensor
) -> None:
    """A weight is scale * level + offset, so its level is (weight - offset) / scale."""
    along_weights = _group_sums(gradient * values, weight)
    if weight.grid.offsets is not None:
        result.offsets[name] = _group_sums(gradient, weight)
        along_weights -= weight.grid.offsets * result.offsets[name]
    result.scales[name] = along_weights / weight.grid.scales


def _group_sums(values: Tensor, weight: QuantizedWeight) -> Tensor:
    """On the CPU."""
    if weight.group_index is not None:
        values = values[:, weight.group_index.argsort(stable=True).to(values.device)]
    if short := -values.shape[1] % weight.scheme.group_width(values.shape[1]):
        values = torch.nn.functional.pad(values, (0, short))
    return weight.scheme.grouped(values).sum(-1).cpu()


def _require_shape(name: str, new: Tensor, old: Tensor) -> None:
    if new.shape != old.shape:
        raise ValueError(f"its values for {name} have the wrong shape")
