"""The search for integers with offsets, whose ranges have two ends to choose.

Each candidate range gives codes q. Weighted least squares then gives the best line through them,
w = scale * q + offset, and its error, from the sums of q, q^2 and q * w.
"""

from dataclasses import replace
from itertools import product

import numba
import numpy as np
import torch
from torch import Tensor

from bitlathe.contracts import Grid, GridLimits, Scheme, is_forked
from bitlathe_mse._any_type import errors_compiled, errors_in_torch
from bitlathe_mse._integers import OPTIONS, Floats

# How far an end of the range moves inwards, in steps of the grid: at first, and then once more.
_COARSE_MOVES, _FINE_MOVE = (-0.3, 1.1), 0.25
_DEEPEST_SHARE = 0.35
_TINY = 1e-6


def search_offsets(
    groups: Tensor,
    importance: Tensor,
    start: Grid,
    scheme: Scheme,
    limits: GridLimits,
    candidates: int,
    narrowest: float | None,
) -> Grid:
    top = scheme.max_code
    deepest = (
        top * (1 - narrowest) / 2 if narrowest else min(_COARSE_MOVES[1], top * _DEEPEST_SHARE)
    )
    count = max(round(candidates**0.5), 2)
    low, high = groups.amin(-1), groups.amax(-1)
    line = torch.stack([(high - low) / top, low])
    fit = fit_compiled if groups.is_cpu else fit_in_torch
    for first, last in ((_COARSE_MOVES[0], deepest), (-_FINE_MOVE, _FINE_MOVE)):
        moves = torch.linspace(first, last, count, device=groups.device)
        lows, highs = torch.cartesian_prod(moves, moves).T
        line = fit(groups, importance, line, lows.contiguous(), top / (top - lows - highs), top)

    assert start.offsets is not None
    levels = limits.type_of(scheme).offset_levels
    is_storable = (line[0] > 0) & line.isfinite().all(0)
    if levels and levels[-1] <= 0:
        is_storable &= line[1] <= 0
    scales, offsets = line.where(is_storable, torch.stack([start.scales, start.offsets]))
    ideal = Grid(scales, start.zeros, offsets)
    return _best_stored(groups, importance, limits.fit(ideal, scheme), start, scheme, limits)


def _best_stored(
    groups: Tensor, importance: Tensor, near: Grid, start: Grid, scheme: Scheme, limits: GridLimits
) -> Grid:
    """The best of `near`, its stored neighbours and min-max, under `near`'s second-level scales."""
    assert near.offsets is not None
    tries = [(start.scales, start.offsets)]
    if near.outer_scales is not None and near.outer_offsets is not None:
        for up, aside in filter(any, product((-1, 0, 1), repeat=2)):
            moved = near.offsets + aside * near.outer_offsets
            tries.append((near.scales + up * near.outer_scales, moved))
    measure = errors_compiled if groups.is_cpu else errors_in_torch
    best, least = near, measure(groups, importance, near, scheme)
    for scales, offsets in tries:
        grid = limits.fit(replace(near, scales=scales, offsets=offsets), scheme)
        errors = measure(groups, importance, grid, scheme)
        assert grid.offsets is not None and best.offsets is not None
        wins, least = errors < least, torch.minimum(errors, least)
        scales, offsets = (
            grid.scales.where(wins, best.scales),
            grid.offsets.where(wins, best.offsets),
        )
        best = replace(best, scales=scales, offsets=offsets)
    return best


def fit_in_torch(
    groups: Tensor, importance: Tensor, line: Tensor, lows: Tensor, gains: Tensor, top: int
) -> Tensor:
    """`line` and the result are scales and offsets. A candidate's code is (step - low) * gain."""
    scales, offsets = line
    steps = (groups - offsets[..., None]) / scales[..., None].where(scales[..., None] > 0, 1)
    shares = importance / importance.sum(-1, keepdim=True).clamp(min=1e-30)
    centre = (shares * steps).sum(-1)
    centred = shares * (steps - centre[..., None])
    most, best = torch.zeros_like(scales), line
    for low, gain in zip(lows, gains, strict=True):
        codes = ((steps - low) * gain).round_().clamp_(0, top)
        mean, covariance = (shares * codes).sum(-1), (centred * codes).sum(-1)
        variance = (shares * (codes - mean[..., None]).square()).sum(-1)
        slope = covariance / (variance + _TINY)
        explained = slope * covariance
        fitted = torch.stack([slope * scales, offsets + (centre - slope * mean) * scales])
        best, most = fitted.where(explained > most, best), torch.maximum(explained, most)
    return best


def fit_compiled(
    groups: Tensor, importance: Tensor, line: Tensor, lows: Tensor, gains: Tensor, top: int
) -> Tensor:
    best = line.clone()
    shares = importance / importance.sum(-1, keepdim=True).clamp(min=1e-30)
    # Candidates fill whole vector registers; repeating the last one changes nothing.
    padded = [torch.cat([own, own[-1:].expand(-len(own) % 8)]) for own in (lows, gains)]
    fit = _serial_fit if is_forked() else _parallel_fit
    fit(*(tensor.numpy() for tensor in (groups, shares, *padded, best)), np.float32(top))
    return best


def _fit(
    groups: Floats, shares: Floats, lows: Floats, gains: Floats, line: Floats, top: np.float32
) -> None:
    """The sums are of each code's miss, which is small, so float32 loses nothing at 8 bits."""
    count = len(lows)
    for row in numba.prange(groups.shape[0]):
        means, squares, crossed = np.empty(count, np.float32), lows.copy(), lows.copy()
        for group in range(groups.shape[1]):
            scale, offset = line[0, row, group], line[1, row, group]
            if scale <= 0:
                continue
            centre, spread = np.float32(0), np.float32(0)
            for column in range(groups.shape[2]):
                centre += shares[group, column] * (groups[row, group, column] - offset) / scale
            means[:], squares[:], crossed[:] = 0, 0, 0
            for column in range(groups.shape[2]):
                step, share = (groups[row, group, column] - offset) / scale, shares[group, column]
                pull = share * (step - centre)
                spread += pull * (step - centre)
                for n in range(count):
                    exact = (step - lows[n]) * gains[n]
                    miss = min(max(np.rint(exact), np.float32(0)), top) - exact
                    means[n] += share * miss
                    squares[n] += share * miss * miss
                    crossed[n] += pull * miss
            least = np.inf
            for n in range(count):
                noise = squares[n] - means[n] ** 2
                covariance = gains[n] * spread + crossed[n]
                variance = gains[n] * (covariance + crossed[n]) + noise
                error = (spread * noise - crossed[n] ** 2) / (variance + _TINY)
                if error < least and variance > 1e3 * _TINY:
                    least, slope = error, covariance / variance
                    mean = (centre - lows[n]) * gains[n] + means[n]
                    line[0, row, group] = slope * scale
                    line[1, row, group] = offset + (centre - slope * mean) * scale


_parallel_fit = numba.njit(_fit, parallel=True, cache=True, **OPTIONS)
_serial_fit = numba.njit(_fit, **OPTIONS)
