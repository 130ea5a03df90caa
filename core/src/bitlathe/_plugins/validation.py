"""Check what a plugin returns against what a format can hold."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from bitlathe._support.tensors import is_finite
from bitlathe.contracts import Grid, GridLimits, LayerSpec, QuantizedWeight, Scheme
from bitlathe.contracts._panels import find_panels


def result_fault(
    result: Any, shape: tuple[int, int], scheme: Scheme, limits: GridLimits, regroups: bool
) -> str | None:
    """What keeps a format with these limits from holding `result`."""
    if not isinstance(result, QuantizedWeight):
        return "is missing"
    if result.scheme != scheme or result.codes.shape != shape:
        return "has another scheme or shape than planned"
    levels = limits.type_of(scheme).levels
    highest = len(levels) - 1 if levels else scheme.max_code
    if result.codes.dtype != torch.uint8 or int(result.codes.max()) > highest:
        return f"has codes that are not uint8 values up to {highest}"
    if result.group_index is not None and not regroups:
        return "has a group index, which its manifest does not declare"
    return grid_fault(result.grid, shape, scheme, limits)


def results_fault(
    results: Mapping[str, Any],
    schemes: Mapping[LayerSpec, Scheme],
    limits: GridLimits,
    regroups: bool,
    device: torch.device,
) -> str | None:
    """The first layer whose result cannot be stored, by itself or beside its fused set, and why."""
    specs = {spec.name: spec for spec in schemes}
    for panel in find_panels(schemes, limits, device, results):
        rows, columns = specs[panel.names[0]].shape
        shape = rows, columns * len(panel.names)
        is_joined = len(panel.names) > 1
        if is_joined and not result_fault(
            panel.join(results), shape, panel.scheme, panel.limits, regroups
        ):
            continue
        for spec in map(specs.__getitem__, panel.names):
            result = results.get(spec.name)
            if fault := result_fault(result, spec.shape, schemes[spec], limits, regroups):
                return f"{spec.name} {fault}"
    return _sharing_fault({name: results[name].grid for name in specs}, schemes, limits)


def scale_sets(schemes: Mapping[LayerSpec, Scheme], limits: GridLimits) -> list[list[LayerSpec]]:
    """The layers, with those together that must share a scale."""
    sets = defaultdict(list)
    for spec, scheme in schemes.items():
        key: object = spec.name
        if spec.fused_into and limits.type_of(scheme).shared_by_fused:
            # Of a block's experts, only the parts of one expert that read one input are merged.
            expert = spec.name.startswith(f"{spec.fused_into}.") and spec.name.rpartition(".")[0]
            key = expert, spec.fused_into, spec.is_expert and spec.weight.parameter, spec.shape[1]
        sets[key, scheme].append(spec)
    return list(sets.values())


def grids_fault(
    grids: Mapping[str, Any], schemes: Mapping[LayerSpec, Scheme], limits: GridLimits
) -> str | None:
    """The first layer whose grid cannot be stored, by itself or beside its fused set, and why."""
    for spec, scheme in schemes.items():
        if fault := grid_fault(grids[spec.name], spec.shape, scheme, limits):
            return f"{spec.name} {fault}"
    return _sharing_fault(grids, schemes, limits)


def _sharing_fault(
    grids: Mapping[str, Grid], schemes: Mapping[LayerSpec, Scheme], limits: GridLimits
) -> str | None:
    sets = {own[0]: own for own in scale_sets(schemes, limits) if own[1:]}
    if not sets:
        return None
    merged = {first.name: Grid.cat([grids[s.name] for s in own]) for first, own in sets.items()}
    device = next(iter(merged.values())).scales.device
    for panel in find_panels({first: schemes[first] for first in sets}, limits, device, merged):
        grid = panel.join(merged)
        if grid.equal(fitted := panel.limits.fit(grid, panel.scheme)):
            continue
        name = next(n for n, own in panel.split(fitted).items() if not own.equal(merged[n]))
        return f"{name} has a scale that the layers fused with it do not share"
    return None


def grid_fault(grid: Any, shape: tuple[int, ...], scheme: Scheme, limits: GridLimits) -> str | None:
    if not isinstance(grid, Grid):
        return "has no Grid"
    (rows, columns), scales, zeros = shape, grid.scales, grid.zeros
    parts = [scales, zeros, grid.offsets, grid.outer_scales, grid.outer_offsets]
    tensors = [part for part in parts if part is not None]
    if any(tensor.shape != (rows, scheme.groups(columns)) for tensor in tensors):
        return "has a grid of the wrong shape"
    if not all(map(is_finite, tensors)):
        return "has a scale or an offset that is NaN or infinite"
    if not limits.signed_scales and bool((scales < 0).any()):
        return "has negative scales, which this run rules out"
    lowest, highest = limits.zero_range(scheme)
    if zeros.min() < lowest or zeros.max() > highest:
        return f"has zero points outside {[lowest, highest]}"
    if not _holds(torch.uint8, zeros):
        return "has zero points that are not whole numbers"
    if limits.type_of(scheme).features or len(tensors) > 2 or grid.levels is not None:
        if not grid.equal(limits.fit(grid, scheme)):
            return f"has a grid that {scheme.number_type} cannot store: pass it through limits.fit"
        return None
    for dtype in [limits.scale_dtype] + [torch.float16] * limits.also_float16:
        if not _holds(dtype, scales):
            return f"has scales that are not rounded to {dtype}"
    return None


def _holds(dtype: torch.dtype, values: Tensor) -> bool:
    return torch.equal(values, values.to(dtype).to(values.dtype))
