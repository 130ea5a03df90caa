"""Let steps rescale a block along its links, before it is quantized."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from bitlathe import hooks
from bitlathe._engine.block import LoadedBlock
from bitlathe._engine.links import Probe
from bitlathe._engine.network import Visit
from bitlathe._model.folding import Rescaling, fold
from bitlathe._plan.blocks import BlockPlan
from bitlathe._plugins.selection import Plugins
from bitlathe._support.tensors import is_finite
from bitlathe.contracts import Link
from bitlathe.errors import PluginError


def rescale(
    visit: Visit, plan: BlockPlan, plugins: Plugins
) -> tuple[list[Rescaling], dict[str, list[str]]]:
    """Fold each step's scales into the loaded parameters. Returns them, and the steps' notes."""
    rescalings: list[Rescaling] = []
    notes: dict[str, list[str]] = {}
    if not plan.schemes or plan.name == visit.runner.layout.head:
        return rescalings, notes
    for step in plugins.steps_with(hooks.bitlathe_rescale_block):
        with LoadedBlock(visit, plan, plugins) as block:
            chosen = step.call(hooks.bitlathe_rescale_block, block=block) or {}
            if not block.links():
                block.note(f"no link was found, so the {step.selected[0]} has no effect")
            fault = _fault(chosen, block)
            notes |= block.all_notes()
        if not fault:
            own = [
                (link, link.tie(scales.detach().float().cpu())) for link, scales in chosen.items()
            ]
            fault = None if _fold_and_check(visit, own) else "its scales change the output"
            rescalings += own
        if fault:
            raise PluginError(f"The {step.selected[0]} failed in {plan.name}: {fault}.")
    return rescalings, notes


def _fault(chosen: Mapping[Link, Any], block: LoadedBlock) -> str | None:
    if block.adjusted:
        return "a step rescales, and may not adjust vectors"
    for link, scales in chosen.items():
        if not isinstance(link, Link):
            return "its result's keys are no links"
        if not isinstance(scales, Tensor) or scales.shape != (len(link.channels),):
            return f"{link.producer} needs one scale for each of {len(link.channels)} columns"
        if not (is_finite(scales) and scales.min() > 0):
            return f"its scales for {link.producer} are not all positive and finite"
    return None


def _fold_and_check(visit: Visit, rescalings: list[Rescaling]) -> bool:
    if not rescalings:
        return True
    probes = [Probe(visit, index) for index in visit.streams[0].waiting_at(visit.name)[:1]]
    fold(visit.runner.parameters, visit.runner.layout, rescalings)
    return all(visit.world.gather(all(probe.is_unchanged({}) for probe in probes)))
