"""Have the allocator measure each block, last to first, and then choose the schemes."""

from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import torch

from bitlathe import hooks
from bitlathe._engine.block import LoadedBlock
from bitlathe._engine.fisher import sampled_log_loss
from bitlathe._engine.network import Network
from bitlathe._engine.table_gradients import TableGradients, TableUse
from bitlathe._plan.blocks import seed_for
from bitlathe._plan.budget import Budget, as_rules
from bitlathe._plan.schedule import Schedule
from bitlathe._plugins.selection import Plugins
from bitlathe.contracts import Rule, Scheme
from bitlathe.errors import PluginError

Losses = dict[str, Mapping[Scheme, float]]


@torch.no_grad()
def allocate(network: Network, schedule: Schedule, budget: Budget, plugins: Plugins) -> list[Rule]:
    with network:
        losses = _measure(network, schedule, budget, plugins)
    schemes = network.world.on_leader(
        lambda: plugins.call(
            hooks.bitlathe_allocate, choices=budget.choices, losses=losses, budget=budget.size
        )
    )
    (allocator,) = plugins.of_kind("allocator")
    chosen = list(zip(budget.choices, schemes or (), strict=False))
    is_complete = len(schemes or ()) == len(budget.choices)
    if not is_complete or any(scheme not in choice.sizes for choice, scheme in chosen):
        raise PluginError(f"The {allocator} failed: it chose schemes that were not offered.")
    if sum(choice.sizes[scheme] for choice, scheme in chosen) > budget.size:
        raise PluginError(f"The {allocator} failed: its schemes are over the budget.")
    return as_rules(schedule.plan, budget.choices, schemes)


def _measure(network: Network, schedule: Schedule, budget: Budget, plugins: Plugins) -> Losses:
    seed = schedule.plan.recipe.seed
    offered = {name: list(choice.sizes) for choice in budget.choices for name in choice.layers}
    plans = {plan.name: replace(plan, seed=seed) for plan in schedule.blocks}
    tables = [plan for plan in plans.values() if plan.is_table and plan.name in offered]
    generator = torch.Generator().manual_seed(seed_for(seed, network.world.rank))
    (algorithm,) = plugins.of_kind("algorithm")
    calibrated = algorithm.manifest.calibration != "none"
    losses: Losses = {}
    with TableGradients(network) if tables else nullcontext() as table_gradients:
        for gradients in network.backward(partial(sampled_log_loss, generator)):
            with LoadedBlock(gradients.visit, plans[gradients.visit.name], plugins) as block:
                weights = {name: layer.weight for name, layer in block.layers.items()}
                if weights:
                    losses |= plugins.call(
                        hooks.bitlathe_measure_block,
                        block=block,
                        schemes={name: offered[name] for name in weights},
                        gradients=partial(gradients.of_weights, weights),
                        calibrated=calibrated,
                    )
            if table_gradients is not None and block.name == network.model.layout.blocks[0]:
                for plan in tables:
                    uses = table_gradients.uses(plan, gradients, plugins)
                    losses[plan.name] = _table_losses(uses, offered[plan.name], calibrated, plugins)
            del block, weights, gradients  # before the next block is loaded
    return losses


def _table_losses(
    uses: Iterable[TableUse], schemes: list[Scheme], calibrated: bool, plugins: Plugins
) -> dict[Scheme, float]:
    totals = dict.fromkeys(schemes, 0.0)
    for use in uses:
        losses = plugins.call(
            hooks.bitlathe_measure_block,
            block=use.block,
            schemes={use.block.name: schemes},
            gradients=use.gradients,
            calibrated=calibrated and use.is_head,
        )
        for scheme in schemes:
            totals[scheme] += use.factor * losses[use.block.name][scheme]
    return totals
