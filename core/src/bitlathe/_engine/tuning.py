"""Let steps tune the grids of the whole quantized model, with its codes fixed."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache, partial

import torch
from torch import Tensor

from bitlathe import contracts, hooks
from bitlathe._engine.block import LoadedBlock
from bitlathe._engine.network import Loss, Network
from bitlathe._engine.runner import ReadUnit
from bitlathe._model.activations import NO_ROUNDING, Rounding, as_a_runtime
from bitlathe._model.folding import fold, round_folded
from bitlathe._plan.blocks import BlockResult, seed_for
from bitlathe._plan.schedule import Schedule
from bitlathe._plugins.selection import Plugins
from bitlathe._plugins.validation import grids_fault, scale_sets
from bitlathe.contracts import Block, Grid, QuantizedWeight
from bitlathe.errors import PluginError


@torch.no_grad()
def tune_model(
    network: Network, schedule: Schedule, plugins: Plugins, blocks: Mapping[str, BlockResult]
) -> dict[str, Grid]:
    grids: dict[str, Grid] = {}
    ranges: dict[str, Tensor] = {}
    for block in blocks.values():
        grids |= {name: weight.grid for name, weight in block.weights.items()}
        ranges |= block.ranges
    sites = [site for plan in schedule.blocks for site in plan.sites]
    rounding = as_a_runtime(sites, ranges.__getitem__, plugins)
    schemes = dict(schedule.plan.quantized)
    for step in plugins.steps_with(hooks.bitlathe_tune_model):
        whole = _WholeModel(network, schedule, plugins, blocks, rounding)
        with network:
            tuned = step.call(hooks.bitlathe_tune_model, network=whole, grids=dict(grids)) or {}
        if unknown := tuned.keys() - grids.keys():
            raise PluginError(f"The {step.selected[0]} failed: {min(unknown)} is not quantized.")
        grids |= tuned
        if fault := grids_fault(grids, schemes, whole.limits):
            raise PluginError(f"The {step.selected[0]} failed: its result for {fault}.")
        grids = {name: grid.to("cpu").map(Tensor.detach) for name, grid in grids.items()}
    return grids


class _WholeModel(contracts.Network):
    def __init__(
        self,
        network: Network,
        schedule: Schedule,
        plugins: Plugins,
        blocks: Mapping[str, BlockResult],
        rounding: Rounding,
    ) -> None:
        self._network, self._plugins, self._rounding = network, plugins, rounding
        self._plans = {plan.name: plan for plan in schedule.blocks}
        self._schemes, self._layout = dict(schedule.plan.quantized), schedule.plan.layout
        self._block = lru_cache(1)(blocks.__getitem__)
        self.batch_count = max(network.world.gather(len(network.batches)))
        self.limits = schedule.blocks[0].limits
        seed = seed_for(schedule.plan.recipe.seed, len(schedule.blocks))
        self.generator = torch.Generator().manual_seed(seed)

    def quantized(self, layer: str) -> QuantizedWeight:
        return self._block(self._layout.layers[layer].block or layer).weights[layer]

    def forward(self, grids: Mapping[str, Grid] | None = None) -> Iterator[Tensor]:
        return self._network.forward(*self._version(grids))

    def backward(
        self, loss: Loss, grids: Mapping[str, Grid] | None = None
    ) -> Iterator[tuple[Block, Callable[[int], dict[str, Tensor]]]]:
        for gradients in self._network.backward(loss, *self._version(grids)):
            plan = self._plans[gradients.visit.name]
            with LoadedBlock(gradients.visit, plan, self._plugins) as block:
                weights = {name: layer.weight for name, layer in block.layers.items()}
                yield block, partial(gradients.of_weights, weights)
            del block, weights, gradients  # before the next block is loaded

    def share(self, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        schemes = {spec: scheme for spec, scheme in self._schemes.items() if spec.name in values}
        shared: dict[str, Tensor] = {}
        for members in scale_sets(schemes, self.limits):
            names = [spec.name for spec in members]
            rows = torch.cat([values[name] for name in names])
            sums = self.limits.share(rows, schemes[members[0]], "sum")
            shared |= zip(names, sums.split([spec.shape[0] for spec in members]), strict=True)
        return shared

    def note(self, message: str) -> None:
        self._plugins.notice(message)

    def total(self, value: float) -> float:
        return sum(self._network.world.gather(float(value)))

    def _version(self, grids: Mapping[str, Grid] | None) -> tuple[ReadUnit | None, Rounding]:
        """The source model, or the quantized one with these grids."""
        if grids is None:
            return None, NO_ROUNDING
        return partial(self._read_quantized, grids), self._rounding

    def _read_quantized(self, grids: Mapping[str, Grid], unit: str | None) -> dict[str, Tensor]:
        model = self._network.model
        parameters = model.read_unit(unit)
        table, layout = self._layout.embeddings, self._layout
        if table in self._schemes and (unit is None or (unit == layout.head and layout.is_tied)):
            name = f"{unit or table.name}.weight"
            parameters[name] = _dequantized(self.quantized(table.name), grids.get(table.name))
        if unit not in self._plans:
            return parameters
        result = self._block(unit)
        fold(parameters, model.layout, result.rescalings)
        round_folded(parameters, model, result.rescalings)
        parameters |= {name: vector.float() for name, vector in result.floats.items()}
        for name, weight in result.weights.items():
            slot = model.layout.layers[name].weight
            slot.view(parameters[slot.parameter]).copy_(_dequantized(weight, grids.get(name)))
        return parameters


def _dequantized(weight: QuantizedWeight, grid: Grid | None) -> Tensor:
    return replace(weight, grid=(grid or weight.grid).to("cpu")).dequantize()
