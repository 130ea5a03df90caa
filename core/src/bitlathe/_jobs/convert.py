"""Move a checkpoint's codes into other formats, without quantizing again."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from bitlathe._checkpoint.reader import Checkpoint
from bitlathe._checkpoint.verify import inspect
from bitlathe._checkpoint.writer import Destination, Writer
from bitlathe._jobs.evaluate import RunScorer
from bitlathe._jobs.failures import explained_failures
from bitlathe._model.files import Access, Location
from bitlathe._plan.blocks import BlockRecord, BlockResult, plan_blocks
from bitlathe._plan.contents import file_notes
from bitlathe._plan.target import grid_limits, make_targets, require_no_problems
from bitlathe._plugins.discovery import Catalog, Plugin
from bitlathe._plugins.selection import Plugins, always_on
from bitlathe._recipe.options import refuse_stray_options
from bitlathe._recipe.record import Provenance, installed_versions, read_record
from bitlathe._support.clock import Clock
from bitlathe._support.tensors import relative_error
from bitlathe._support.text import some
from bitlathe.contracts import GridLimits, Plan, QuantizedWeight, Result
from bitlathe.errors import ModelError, RecipeError
from bitlathe.manifest import INTEGERS, Options


class _Settings(Options):
    format: str
    lossy: bool = False
    force: bool = False
    trust_remote_code: bool = False
    disable: list[str] = []  # noqa: RUF012 - pydantic copies it


def convert(
    location: Location,
    destination: Destination,
    keywords: Mapping[str, Any],
    listeners: Sequence[object],
) -> Result:
    given = {key: value for key, value in keywords.items() if value is not None}
    options = {key: given.pop(key) for key in list(given) if key not in _Settings.model_fields}
    settings, catalog, clock = _Settings.parse(given, "Option"), Catalog(), Clock()
    packers = catalog.packers(settings.format)
    helpers = always_on(catalog, ["adapter", "listener"], settings.disable)
    refuse_stray_options(options, catalog, [*packers, *helpers])
    plugins = Plugins([packers[0], *helpers], options, listeners)

    checkpoint = _open(location, Access(settings.trust_remote_code, settings.disable))
    plan, provenance = _plan(checkpoint, packers, options)
    plan = replace(plan, exact=not settings.lossy, notes=file_notes(checkpoint.files, catalog))
    if any(p.capabilities(options).embeddings == "float" for p in packers):
        plan = _with_float_tables(plan)
    if plan.recipe.activations and not all(p.capabilities(options).activations for p in packers):
        plan = _without_activations(plan, settings)
    elif any(site.tensors for site in checkpoint.sites) and packers != [checkpoint.packer]:
        raise RecipeError(f"The static ranges of {location} have a meaning only in its own format.")
    targets = make_targets(plan, checkpoint.model, packers, plugins, catalog)
    require_no_problems(targets[0].plan, settings.force)
    limits = grid_limits([p.capabilities(options) for p in packers], checkpoint.model.dtype)

    stored = {layer.spec: layer for layer in checkpoint.packed}
    writer = Writer(replace(destination, force=settings.force), checkpoint.model, targets)
    with explained_failures(destination.folder), writer:
        writer.require_space()
        writer.begin(provenance)
        writer.lay_out(targets, [])
        finished = writer.finished()
        clock.lap("prepare")
        for block in plan_blocks(targets[0], limits):
            if block.name in finished:
                continue
            result = BlockResult(block.name, {})
            for spec, scheme in block.schemes.items():
                weight = replace(checkpoint.unpack(stored[spec]), scheme=scheme)
                result.weights[spec.name] = _fitted(
                    spec.name, weight, limits, settings, result.record
                )
            for name in (name for site in block.sites for name in site.stored_tensors):
                spec_on_disk = targets[0].units[block.name].tensors[name]
                result.ranges[name] = checkpoint.files.read(name).to(spec_on_disk.dtype)
            writer.add(result)
        scorer = RunScorer(plugins, checkpoint.files.access, plan.device, converted_from=location)
        converted = writer.publish(clock.seconds, scorer)
    if errors := converted.weight_errors.values():
        plugins.notice(f"No layer changed by more than {max(errors):.2%} of its norm.")
    return converted


def _open(location: Location, access: Access) -> Checkpoint:
    if Path(location).expanduser().is_file():
        raise ModelError(f"{location} is a file, and converting needs a checkpoint's whole folder.")
    checkpoint = Checkpoint(location, access, runnable=False)
    if checkpoint.files.has_adapter:
        raise ModelError(
            f"{location} holds a PEFT adapter, which cannot be merged into packed weights: move "
            "it away, or quantize the float model with --lora."
        )
    if problems := inspect(checkpoint).problems:
        raise ModelError(f"{location} is faulty. {' '.join(problems)}")
    if checkpoint.model.layout.rotations:
        raise ModelError(f"{location} cannot be converted: it needs rotations at run time.")
    if checkpoint.strays:
        raise ModelError(
            f"{some(sorted(checkpoint.strays))} of {location} cannot be converted: it is packed, "
            "and the model class does not load it."
        )
    return checkpoint


def _plan(
    checkpoint: Checkpoint, packers: list[Plugin], options: Mapping[str, Any]
) -> tuple[Plan, Provenance]:
    """The checkpoint's layers as they really are, which may be simpler than it declares."""
    symmetric, regroups = True, False
    for layer in checkpoint.packed:
        weight = checkpoint.unpack(layer)
        if layer.scheme.number_type == INTEGERS.name:
            symmetric &= bool((weight.grid.zeros == layer.scheme.midpoint).all())
        plain = replace(weight, group_index=None).column_groups()
        regroups |= not torch.equal(weight.column_groups(), plain)
    layers = [
        replace(layer, scheme=replace(layer.scheme, symmetric=True), reason="as stored", rule=None)
        if layer.scheme and layer.scheme.number_type == INTEGERS.name and symmetric
        else replace(layer, reason="as stored", rule=None)
        for layer in checkpoint.plan.layers
    ]
    record = read_record(checkpoint.files.folder)
    recipe = record.recipe if record else checkpoint.plan.recipe
    old = checkpoint.packer.manifest.options.model_fields
    kept = {key: value for key, value in recipe.options.items() if key not in old}
    for packer in packers:
        kept |= packer.options(options).model_dump(mode="json")
    changes: dict[str, Any] = {"format": ",".join(p.name for p in packers), "options": kept}
    changes["mix"] = recipe.mix if recipe.mix in packers[0].manifest.presets else None
    if not record:
        # Another tool's config says how to read the layers, and not reliably how they were made.
        changes |= dict.fromkeys(("algorithm", "observer", "nsamples", "seqlen", "batch_size"))
        changes |= {"steps": (), "methods": {}}
        changes["rules"] = tuple(r.model_copy(update={"method": None}) for r in recipe.rules)
    recipe = recipe.model_copy(update=changes)
    unknown = Provenance(source=None, revision=None, device="cpu", versions=installed_versions([]))
    provenance = (record.provenance if record else unknown).model_copy(
        update={"converted_from": checkpoint.files.revision()}
    )
    return replace(checkpoint.plan, recipe=recipe, layers=layers, regroups=regroups), provenance


def _with_float_tables(plan: Plan) -> Plan:
    """Packed embeddings, and a head that came with them, as the floats that they stand for."""
    if not plan.embedding_scheme:
        return plan
    tables = {plan.layout.embeddings}
    if not plan.recipe.lm_head:
        tables.add(plan.layout.layers.get(plan.layout.head or ""))
    layers = [replace(own, scheme=None) if own.spec in tables else own for own in plan.layers]
    recipe = plan.recipe.model_copy(update={"embedding_bits": None})
    note = "The format holds no packed embeddings, so their values are stored in float32."
    return replace(plan, layers=layers, recipe=recipe, notes=[*plan.notes, note])


def _without_activations(plan: Plan, settings: _Settings) -> Plan:
    layers = [
        replace(layer, scheme=replace(layer.scheme, inputs=None)) if layer.scheme else layer
        for layer in plan.layers
    ]
    recipe = plan.recipe
    rules = tuple(rule.model_copy(update={"inputs": None}) for rule in recipe.rules)
    changes = {"inputs": None, "kv_cache": None, "range_observer": None, "rules": rules}
    bare = replace(plan, layers=layers, recipe=recipe.model_copy(update=changes))
    if not bare.quantized or any(s.number_type != INTEGERS.name for s in bare.schemes):
        return plan  # which the format refuses, as --lossy would not help
    if not settings.lossy:
        raise RecipeError(
            f"The format {settings.format} holds the weights, but not the rounding of activations "
            "that they were tuned for: pass --lossy to leave that out."
        )
    return replace(bare, notes=[*plan.notes, "Activations and the KV cache stay in float."])


def _fitted(
    name: str,
    weight: QuantizedWeight,
    limits: GridLimits,
    settings: _Settings,
    record: BlockRecord,
) -> QuantizedWeight:
    """`weight` within the formats' limits. With --lossy it may change, and `record` says so."""
    if limits.type_of(weight.scheme).features:
        if not weight.grid.equal(limits.fit(weight.grid, weight.scheme)):
            raise RecipeError(f"The format {settings.format} cannot hold the grid of {name}.")
        return weight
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
    fitted = replace(weight, codes=codes, grid=replace(weight.grid, scales=scales, zeros=zeros))
    record.weight_errors[name] = relative_error(fitted.dequantize(), weight.dequantize())
    for loss in losses:
        record.notes.setdefault(loss, []).append(name)
    return fitted
