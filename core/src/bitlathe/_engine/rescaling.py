"""Let steps rescale a block along its links, and clip its weights, before it is quantized."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from bitlathe import hooks
from bitlathe._engine.block import LoadedBlock
from bitlathe._engine.links import Probe
from bitlathe._engine.network import Visit
from bitlathe._model.folding import Rescaling, fold, storable, touched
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
        link_filter, title = plan.link_filters[plugins.companions.index(step)], step.selected[0]
        with LoadedBlock(visit, plan, plugins, link_filter) as block:
            chosen = step.call(hooks.bitlathe_rescale_block, block=block) or {}
            if not block.links():
                block.note(f"no link was found, so the {title} has no effect")
            for pattern in link_filter.idle(plan.name, block.all_links()):
                block.note(f"the mapping of {pattern} would change the output, so it is left out")
            fault, offered = _fault(chosen, block), block.links()
            notes |= block.all_notes()
        if fault:
            raise PluginError(f"The {title} failed in {plan.name}: {fault}.")
        own = [(link, _foldable(visit, link, scales)) for link, scales in chosen.items()]
        sound, unsound = _sort_out(visit, own)
        if any(link not in offered for link in unsound):
            raise PluginError(f"The {title} failed in {plan.name}: its scales change the output.")
        for link in unsound:
            message = f"the scales of the {title} would change the output, so they are left out"
            notes.setdefault(message, []).extend(link.consumers)
        fold(visit.runner.parameters, visit.runner.layout, sound)
        rescalings += sound
    return rescalings, notes


def clip(block: LoadedBlock, plugins: Plugins) -> None:
    """Put the weights that steps return in place of the block's layers."""
    for step in plugins.steps_with(hooks.bitlathe_clip_block) if block.layers else ():
        for name, weight in (step.call(hooks.bitlathe_clip_block, block=block) or {}).items():
            layer = block.layers.get(name)
            if not (layer and weight.shape == layer.weight.shape and is_finite(weight)):
                raise PluginError(
                    f"The {step.selected[0]} failed: {name} needs a finite weight of its shape."
                )
            block.layers[name] = replace(layer, weight=weight.detach().float().contiguous())


def _foldable(visit: Visit, link: Link, scales: Tensor) -> Tensor:
    tied = link.tie(scales.detach().float().cpu())
    return storable(visit.runner.parameters, visit.runner.model, link, tied)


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


def _sort_out(visit: Visit, rescalings: list[Rescaling]) -> tuple[list[Rescaling], list[Link]]:
    """Those that leave the block's output as it is, and the links of the others.

    A link holds for the mild scales that it was found with. Larger ones may reach a clamp.
    """
    if not rescalings:
        return [], []
    runner = visit.runner
    probes = [Probe(visit, index) for index in visit.streams[0].waiting_at(visit.name)[:1]]

    def holds(tried: list[Rescaling]) -> bool:
        names = touched(runner.layout, [link for link, _ in tried])
        copies = {name: runner.parameters[name].clone() for name in names}
        fold(copies, runner.layout, tried)
        return all(visit.world.gather(all(probe.is_unchanged(copies) for probe in probes)))

    if holds(rescalings):
        return rescalings, []
    sound: list[Rescaling] = []
    unsound: list[Link] = []
    for link, scales in rescalings:
        if holds([*sound, (link, scales)]):
            sound.append((link, scales))
        else:
            unsound.append(link)
    return sound, unsound
