"""Check what a plugin returns against what a format can hold."""

from typing import Any

import torch

from bitlathe._support.tensors import is_finite
from bitlathe.contracts import Grid, GridLimits, QuantizedWeight, Scheme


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
