"""Every tensor of the output, and where it comes from."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor

from bitlathe import hooks
from bitlathe._model.activations import Site
from bitlathe._model.files import ModelFiles
from bitlathe._model.model import Model
from bitlathe._plan.sites import list_sites
from bitlathe._plugins.discovery import Catalog
from bitlathe._plugins.selection import Plugins
from bitlathe._recipe.record import RECORD_FILE
from bitlathe._support.text import some
from bitlathe.contracts import LayerSpec, Plan, Scheme, Slot, TensorSpec


@dataclass(frozen=True)
class PackedLayer:
    spec: LayerSpec
    scheme: Scheme
    stored_name: str
    tensors: Mapping[str, TensorSpec]
    """By suffix."""


@dataclass
class Contents:
    """What one block, one table, or the rest of the model puts in the output."""

    packed: list[PackedLayer] = field(default_factory=list)
    sites: list[Site] = field(default_factory=list)
    copied: list[str] = field(default_factory=list)
    extracted: dict[str, Slot] = field(default_factory=dict)
    """Float parts of a fused parameter that is stored part by part from now on."""
    constants: dict[str, Tensor] = field(default_factory=dict)
    """What the packer adds."""
    tensors: dict[str, TensorSpec] = field(default_factory=dict)


def superseded_files(files: ModelFiles, catalog: Catalog) -> set[str]:
    """The source's files that would describe another checkpoint than ours."""
    names = {RECORD_FILE}
    for packer in catalog.working("packer"):
        names.update(packer.manifest.config_files)
    if (files.folder / RECORD_FILE).exists():
        for listener in catalog.working("listener"):
            names.update(listener.manifest.files)
    return names


def file_notes(files: ModelFiles, catalog: Catalog) -> list[str]:
    notes = list(files.notes)
    if files.unindexed:
        notes.append(f"The tensors of {some(files.unindexed)}, which no index lists, are kept.")
    superseded = superseded_files(files, catalog)
    if others := [name for name in files.other_files() if name not in superseded]:
        notes.append(f"Not copied, as the model does not need them: {some(others, 20)}.")
    return notes


def list_contents(
    plan: Plan, model: Model, plugins: Plugins, config: Mapping[str, Any]
) -> dict[str | None, Contents]:
    """The contents of each block, of each table that is quantized, and under None the rest."""

    @cache
    def describe(shape: tuple[int, int], scheme: Scheme) -> Any:
        return plugins.call(
            hooks.bitlathe_describe_tensors,
            shape=shape,
            scheme=scheme,
            limits=plan.limits,
            config=config,
        )

    units: dict[str | None, Contents] = defaultdict(Contents)
    units.update({unit: Contents() for unit in [None, *plan.layout.blocks]})
    sources, stored = plan.layout.sources, model.tensors
    # Runtimes that only stack experts take them one by one, even in float.
    split = {
        p.spec.fused_into for p in plan.layers if p.spec.is_expert and (p.scheme or not plan.fuses)
    }
    gone: set[str] = set()
    for layer in plan.layers:
        spec = layer.spec
        is_split = spec.is_expert and spec.fused_into in split
        # A conversion has unpacked it, and only float32 holds its values exactly.
        is_unpacked = not is_split and model.is_assembled(spec.weight.parameter)
        if not (layer.scheme or is_split or is_unpacked):
            continue
        contents = units[spec.block or (spec.name if layer.scheme else None)]
        name = plugins.call(hooks.bitlathe_name_layer, layer=spec) or spec.disk_name
        gone.update(model.source_tensors(spec.weight.parameter))
        # A checkpoint that is being converted has stored its experts one by one already.
        suffixes = ("weight", "bias") if is_split else ("weight",)
        gone.update(f"{spelling}.{suffix}" for spelling in spec.spellings for suffix in suffixes)
        slots = {"bias": spec.bias} if is_split and spec.bias else {}
        if layer.scheme:
            packed = PackedLayer(spec, layer.scheme, name, describe(spec.shape, layer.scheme))
            contents.packed.append(packed)
            contents.tensors |= {f"{name}.{key}": value for key, value in packed.tensors.items()}
        else:
            slots["weight"] = spec.weight
        for suffix, slot in slots.items():
            keys = sources.get(slot.parameter, [])
            gone.update(keys)
            shape = tuple(slot.view(model.conversion.state[slot.parameter]).shape)
            dtype = stored[keys[0]].dtype if keys else model.dtype
            dtype = torch.float32 if is_unpacked else dtype
            contents.extracted[f"{name}.{suffix}"] = slot
            contents.tensors[f"{name}.{suffix}"] = TensorSpec(shape, dtype)

    names = {layer.spec: layer.stored_name for unit in units.values() for layer in unit.packed}
    for unit, sites in list_sites(plan, names, plugins).items():
        units[unit].sites = sites
        for site in sites:
            units[unit].tensors |= site.stored_tensors
            gone.update(site.stored_tensors)

    rest, added = units[None], plugins.call(hooks.bitlathe_add_tensors, plan=plan)
    rest.constants = added or {}
    rest.tensors |= {
        name: TensorSpec(tuple(t.shape), t.dtype) for name, t in rest.constants.items()
    }

    owners = {
        key: unit
        for unit, parameters in model.contents.items()
        if unit in units
        for parameter in parameters
        for key in sources.get(parameter, ())
    }
    for key in sorted(stored.keys() - gone):
        units[owners.get(key)].copied.append(key)
        units[owners.get(key)].tensors[key] = stored[key]
    return dict(units)
