"""Pack a quantized weight, and prove that it unpacks to the same weight."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from bitlathe._plan.contents import PackedLayer
from bitlathe._plan.target import Target
from bitlathe._tensors import is_finite
from bitlathe.contracts import Grid, GridLimits, QuantizedWeight, Scheme, TensorSpec
from bitlathe.errors import PluginError


def pack_layer(target: Target, layer: PackedLayer, weight: QuantizedWeight) -> dict[str, Tensor]:
    """The layer's tensors, by their full names."""
    name, index = layer.spec.name, weight.group_index
    grid = Grid(weight.grid.scales.cpu().float(), weight.grid.zeros.cpu().to(torch.uint8))
    weight = QuantizedWeight(
        weight.codes.cpu(), grid, layer.scheme, None if index is None else index.cpu()
    )

    tensors = target.plugins.call(
        "pack", weight=weight, limits=target.plan.limits, config=target.config
    )
    if {k: TensorSpec(tuple(t.shape), t.dtype) for k, t in tensors.items()} != layer.tensors:
        raise PluginError(f"The {target.packer} failed: {name} is not packed as it described.")
    if not same_weight(unpack_layer(target, layer, tensors), weight):
        raise PluginError(f"The {target.packer} failed: {name} does not unpack to what was packed.")
    return {f"{layer.stored_name}.{suffix}": tensor for suffix, tensor in tensors.items()}


def unpack_layer(
    target: Target, layer: PackedLayer, tensors: Mapping[str, Tensor]
) -> QuantizedWeight:
    weight: QuantizedWeight = target.plugins.call(
        "unpack", tensors=tensors, shape=layer.spec.shape, scheme=layer.scheme, config=target.config
    )
    return weight


def same_weight(one: QuantizedWeight, other: QuantizedWeight) -> bool:
    pairs = [
        (one.codes, other.codes),
        (one.grid.scales, other.grid.scales),
        (one.grid.zeros, other.grid.zeros),
        (one.column_groups(), other.column_groups()),
    ]
    # A subclass may decode the same codes to other values.
    if type(one) is not type(other):
        pairs.append((one.dequantize(), other.dequantize()))
    return all(torch.equal(*pair) for pair in pairs)


def result_fault(
    result: Any, shape: tuple[int, int], scheme: Scheme, limits: GridLimits, regroups: bool
) -> str | None:
    """What keeps a format with these limits from holding `result`."""
    if not isinstance(result, QuantizedWeight):
        return "is missing"
    if result.scheme != scheme or result.codes.shape != shape:
        return "has another scheme or shape than planned"
    if result.codes.dtype != torch.uint8 or int(result.codes.max()) > scheme.max_code:
        return f"has codes that are not uint8 values up to {scheme.max_code}"
    if result.group_index is not None and not regroups:
        return "has a group index, which its manifest does not declare"
    return grid_fault(result.grid, shape, scheme, limits)


def grid_fault(grid: Any, shape: tuple[int, ...], scheme: Scheme, limits: GridLimits) -> str | None:
    if not isinstance(grid, Grid):
        return "has no Grid"
    (rows, columns), scales, zeros = shape, grid.scales, grid.zeros
    if not scales.shape == zeros.shape == (rows, scheme.groups(columns)):
        return "has a grid of the wrong shape"
    if not is_finite(scales):
        return "has a scale that is NaN or infinite"
    for dtype in [limits.scale_dtype] + [torch.float16] * limits.also_float16:
        if not torch.equal(scales, scales.to(dtype).to(scales.dtype)):
            return f"has scales that are not rounded to {dtype}"
    if not limits.signed_scales and bool((scales < 0).any()):
        return "has negative scales, which this run rules out"
    span = [scheme.midpoint] * 2 if scheme.symmetric else [limits.lowest_zero, scheme.max_code]
    if int(zeros.min()) < span[0] or int(zeros.max()) > span[1]:
        return f"has zero points outside {span}"
    if not torch.equal(zeros, zeros.to(torch.uint8).to(zeros.dtype)):
        return "has zero points that are not whole numbers"
    return None
