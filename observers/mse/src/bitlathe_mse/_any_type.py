"""The search for any number type. Each candidate is judged as it would be stored."""

from dataclasses import replace

import numba
import numpy as np
import torch
from torch import Tensor

from bitlathe.contracts import Grid, GridLimits, QuantizedWeight, Scheme, is_forked
from bitlathe_mse._integers import OPTIONS, Floats


def search_any_type(
    groups: Tensor,
    importance: Tensor,
    start: Grid,
    factors: Tensor,
    scheme: Scheme,
    limits: GridLimits,
) -> Grid:
    measure = errors_compiled if groups.is_cpu else errors_in_torch
    least = torch.full_like(start.scales, torch.inf)
    best = torch.ones_like(least)

    def scaled(factor: Tensor) -> Grid:
        # The second-level scales stay, so that each group can choose by itself.
        offsets = None if start.offsets is None else start.offsets * factor
        return limits.fit(replace(start, scales=start.scales * factor, offsets=offsets), scheme)

    last = None
    for factor in factors:
        grid = scaled(factor)
        if last and grid.equal(last):  # coarse scales make many factors the same
            continue
        errors = limits.share(measure(groups, importance, grid, scheme), scheme, "sum")
        last = grid
        best = torch.where(errors < least, factor, best)
        least = torch.minimum(errors, least)
    return scaled(best)


def errors_in_torch(groups: Tensor, importance: Tensor, grid: Grid, scheme: Scheme) -> Tensor:
    """Each group's weighted squared error."""
    rounded = QuantizedWeight.nearest(groups.flatten(1), grid, scheme).dequantize()
    return scheme.grouped(rounded).sub_(groups).square_().mul_(importance).sum(-1)


def errors_compiled(groups: Tensor, importance: Tensor, grid: Grid, scheme: Scheme) -> Tensor:
    errors = torch.empty(grid.scales.shape)
    offsets = -grid.zeros.float() * grid.scales if grid.offsets is None else grid.offsets
    levels = torch.empty(0) if grid.levels is None else grid.levels
    # Infinities fill the thresholds up to a power of two, for a binary search.
    between = (levels[:-1] + levels[1:]) / 2
    thresholds = torch.full((1 << len(between).bit_length(),), torch.inf)
    thresholds[: len(between)] = between
    tensors = groups, importance, grid.scales, offsets, levels, thresholds, errors
    measure = _serial_errors if is_forked() else _parallel_errors
    measure(*(tensor.contiguous().numpy() for tensor in tensors), np.float32(scheme.max_code))
    return errors


def _errors(
    groups: Floats,
    importance: Floats,
    scales: Floats,
    offsets: Floats,
    levels: Floats,
    thresholds: Floats,
    errors: Floats,
    max_code: np.float32,
) -> None:
    for row in numba.prange(groups.shape[0]):
        for group in range(groups.shape[1]):
            scale, offset = scales[row, group], offsets[row, group]
            inverse, total = np.float32(1) / scale, np.float32(0)
            for column in range(groups.shape[2]):
                step = (groups[row, group, column] - offset) * inverse
                if len(levels):
                    below, stride = 0, len(thresholds) // 2
                    while stride:
                        below += stride * (step > thresholds[below + stride - 1])
                        stride //= 2
                    level = levels[below]
                else:
                    level = min(max(np.rint(step), np.float32(0)), max_code)
                error = (level - step) * scale
                total += importance[group, column] * error * error
            errors[row, group] = total


_parallel_errors = numba.njit(_errors, parallel=True, cache=True, **OPTIONS)
_serial_errors = numba.njit(_errors, **OPTIONS)
