"""Move a checkpoint's codes into other formats, without quantizing again."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from bitlathe._checkpoint.output import Output
from bitlathe._checkpoint.reader import Checkpoint
from bitlathe._checkpoint.verify import inspect
from bitlathe._checkpoint.workspace import BlockRecord
from bitlathe._clock import Clock
from bitlathe._failures import explained_failures
from bitlathe._plan.contents import file_notes
from bitlathe._plan.target import grid_limits, make_targets, require_no_problems
from bitlathe._plugins.discovery import Catalog, Plugin
from bitlathe._plugins.selection import Plugins, bystanders
from bitlathe._recipe.merge import refuse_stray_options
from bitlathe._recipe.record import Provenance, installed_versions, read_record
from bitlathe._tensors import relative_error
from bitlathe._text import some
from bitlathe.contracts import Grid, GridLimits, Plan, QuantizedWeight, Result
from bitlathe.errors import ModelError, RecipeError
from bitlathe.manifest import Options


class ConvertSettings(Options):
    format: str
    lossy: bool = False
    force: bool = False
    trust_remote_code: bool = False
    disable: list[str] = []  # noqa: RUF012 - pydantic copies it


def convert(
    name: str | os.PathLike[str],
    folder: Path,
    overwrite: bool,
    keywords: Mapping[str, Any],
    listeners: Sequence[object],
) -> Result:
    options = {key: value for key, value in keywords.items() if value is not None}
    own = {key: options.pop(key) for key in list(options) if key in ConvertSettings.model_fields}
    settings, catalog, clock = ConvertSettings.parse(own, "Option"), Catalog(), Clock()
    packers = catalog.packers(settings.format)
    helpers = bystanders(catalog, ["listener"], settings.disable)
    refuse_stray_options(options, catalog, [*packers, *helpers])
    plugins = Plugins([packers[0], *helpers], options, listeners)

    checkpoint = Checkpoint(name, settings.trust_remote_code, settings.disable, runnable=False)
    checkpoint.files.refuse_adapter()
    if problems := inspect(checkpoint).problems:
        raise ModelError(f"{name} is faulty. {' '.join(problems)}")
    if checkpoint.strays:
        raise ModelError(
            f"{some(sorted(checkpoint.strays))} of {name} cannot be converted: it is packed, and "
            "the model class does not load it."
        )
    plan, provenance = _plan(checkpoint, packers, options)
    plan.exact = not settings.lossy
    plan.notes += file_notes(checkpoint.files, catalog)
    targets = make_targets(plan, checkpoint.model, packers, plugins, catalog)
    require_no_problems(targets[0].plan, settings.force)
    limits = grid_limits([p.capabilities(options) for p in packers], checkpoint.model.dtype)
    stored = {layer.spec.name: layer for layer in checkpoint.packed}

    output = Output(folder, overwrite, checkpoint.model, targets, plugins, catalog)
    with explained_failures(folder), output:
        output.claim()
        output.announce()
        output.require_space()
        output.begin(plan.recipe, provenance)
        finished, _ = output.lay_out([])
        clock.lap("prepare")
        if not finished:
            record = BlockRecord()
            for unit, contents in targets[0].units.items():
                weights = {}
                for key in (layer.spec.name for layer in contents.packed):
                    weight = checkpoint.unpack(stored[key])
                    weights[key] = _fitted(key, weight, limits, settings, record)
                output.write(unit, weights)
            output.finish_block("all", record)
            clock.lap("pack and write")
        summary = output.complete(provenance, clock, settings.trust_remote_code, settings.disable)
    if errors := summary.weight_errors.values():
        plugins.notice(f"No layer changed by more than {max(errors):.2%} of its norm.")
    return output.conclude(provenance, summary)


def _plan(
    checkpoint: Checkpoint, packers: list[Plugin], options: Mapping[str, Any]
) -> tuple[Plan, Provenance]:
    """The checkpoint's layers as they really are, which may be simpler than it declares."""
    symmetric, regroups = True, False
    for layer in checkpoint.packed:
        weight = checkpoint.unpack(layer)
        symmetric &= bool((weight.grid.zeros == layer.scheme.midpoint).all())
        plain = replace(weight, group_index=None).column_groups()
        regroups |= not torch.equal(weight.column_groups(), plain)
    layers = [
        replace(layer, scheme=replace(layer.scheme, symmetric=True), reason="as stored")
        if layer.scheme and symmetric
        else replace(layer, reason="as stored")
        for layer in checkpoint.plan.layers
    ]
    record = read_record(checkpoint.files.folder)
    recipe = record.recipe if record else checkpoint.plan.recipe
    old = checkpoint.packer.manifest.options.model_fields
    kept = {key: value for key, value in recipe.options.items() if key not in old}
    for packer in packers:
        kept |= packer.options(options).model_dump(mode="json")
    changes: dict[str, Any] = {"format": ",".join(p.name for p in packers), "options": kept}
    if not record:
        # Another tool's config says how to read the layers, and not reliably how they were made.
        changes |= dict.fromkeys(("algorithm", "observer", "nsamples", "seqlen", "batch_size"))
    recipe = recipe.model_copy(update=changes)
    unknown = Provenance(source=None, revision=None, device="cpu", versions=installed_versions([]))
    provenance = (record.provenance if record else unknown).model_copy(
        update={"converted_from": checkpoint.files.revision()}
    )
    return replace(
        checkpoint.plan, recipe=recipe, layers=layers, regroups=regroups, notes=[], matches=[]
    ), provenance


def _fitted(
    name: str,
    weight: QuantizedWeight,
    limits: GridLimits,
    settings: ConvertSettings,
    record: BlockRecord,
) -> QuantizedWeight:
    """`weight` within the formats' limits. With --lossy it may change, and `record` says so."""
    codes, scales, zeros = weight.codes, weight.grid.scales, weight.grid.zeros
    top, groups, losses = weight.scheme.max_code, weight.column_groups(), []
    if not limits.signed_scales and bool((scales < 0).any()):
        raise RecipeError(
            f"The format {settings.format} cannot hold the negative scales of {name}."
        )
    rounded = scales.to(limits.scale_dtype).float()
    if limits.also_float16:
        rounded = rounded.half().float()
    if not torch.equal(rounded, scales):
        losses.append(f"scales rounded to {str(limits.scale_dtype).removeprefix('torch.')}")
        scales = torch.where(rounded == scales, scales, limits.round_scales(scales))
    if (shift := (limits.lowest_zero - zeros.int()).clamp(min=0)).any():
        losses.append(f"zero points raised to {limits.lowest_zero}")
        codes, zeros = (codes + shift[:, groups]).clamp(max=top).byte(), (zeros + shift).byte()
    if not losses:
        return weight
    if not settings.lossy:
        raise RecipeError(
            f"The format {settings.format} holds {name} only with its {' and '.join(losses)}: "
            "pass --lossy to accept that."
        )
    fitted = replace(weight, codes=codes, grid=Grid(scales, zeros))
    record.weight_errors[name] = relative_error(fitted.dequantize(), weight.dequantize())
    for loss in losses:
        record.notes.setdefault(loss, []).append(name)
    return fitted
