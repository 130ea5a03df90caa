"""The search for any number type. Each candidate is judged as it would be stored."""

from dataclasses import replace

import numba
import numpy as np
import torch
from torch import Tensor

from bitlathe.contracts import Grid, GridLimits, QuantizedWeight, Scheme, is_forked
from bitlathe_mse._integers import OPTIONS, Floats

# Up to here, comparing with every threshold is faster than a binary search.
_SHORT_TABLE = 16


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
    _, count, width = groups.shape
    for row in numba.prange(groups.shape[0]):
        # Each step takes a whole row, in loops that the compiler can vectorise.
        steps = np.empty(count * width, np.float32)
        for group in range(count):
            inverse, offset = np.float32(1) / scales[row, group], offsets[row, group]
            own = steps[group * width :]
            for column in range(width):
                own[column] = (groups[row, group, column] - offset) * inverse
        if len(levels):
            misses = _nearest_levels(steps, levels, thresholds) - steps
        else:
            misses = np.minimum(np.maximum(np.rint(steps), np.float32(0)), max_code) - steps
        for group in range(count):
            own, total = misses[group * width :], np.float32(0)
            for column in range(width):
                total += importance[group, column] * own[column] * own[column]
            errors[row, group] = total * scales[row, group] ** 2


@numba.njit(cache=True, **OPTIONS)
def _nearest_levels(steps: Floats, levels: Floats, thresholds: Floats) -> Floats:
    nearest = np.full_like(steps, levels[0])
    if len(levels) <= _SHORT_TABLE:
        for number in range(1, len(levels)):
            threshold, level = thresholds[number - 1], levels[number]
            for column in range(len(steps)):
                nearest[column] = level if steps[column] > threshold else nearest[column]
        return nearest
    below, stride = np.zeros(len(steps), np.uint32), len(thresholds) // 2
    while stride:
        upper = thresholds[stride - 1 :]
        for column in range(len(steps)):
            below[column] += np.uint32(stride * (steps[column] > upper[below[column]]))
        stride //= 2
    return levels[below]


_parallel_errors = numba.njit(_errors, parallel=True, cache=True, **OPTIONS)
_serial_errors = numba.njit(_errors, **OPTIONS)
