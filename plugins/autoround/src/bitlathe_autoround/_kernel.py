"""`Tunable.step_in_torch` for CPUs, fused into one pass over the weights."""

import math
from typing import Any

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Floats = NDArray[np.float32]
_FAST = {"contract", "nnan", "nsz", "reassoc"}


def step_compiled(layer: Any, gradient: Tensor, rate: float, clip_rate: float) -> None:
    limits, scheme = layer.limits, layer.scheme
    number = torch.finfo(limits.scale_dtype)
    quantized = layer.quantized.detach().view_as(gradient)
    tuned = layer.offsets, layer.base, layer.clips, layer.scales, layer.zeros, quantized
    bounds = layer.reach, layer.narrowest, layer.widest, scheme.max_code, limits.lowest_zero
    _step(
        *(tensor.numpy() for tensor in (gradient, layer.weight, *tuned)),
        *(np.float32(size) for size in (rate, clip_rate, *bounds)),
        layer.fixed_zeros,
        (*limits.scale_range, number.eps, number.smallest_normal),
    )


@numba.njit(error_model="numpy", cache=True)
def _round_scale(scale: float, number: tuple[float, float, float, float]) -> np.float32:
    """Round to a narrower float type, which numba lacks."""
    floor, largest, epsilon, smallest_normal = number
    size = min(max(abs(scale), floor), largest)
    spacing = math.ldexp(epsilon, math.frexp(max(size, smallest_normal))[1] - 1)
    rounded = np.rint(size / spacing) * spacing
    return np.float32(-rounded if scale < 0 else rounded)


@numba.njit(parallel=True, fastmath=_FAST, error_model="numpy", cache=True)
def _step(
    gradients: Floats,
    weights: Floats,
    offsets: Floats,
    base: Floats,
    clips: Floats,
    scales: Floats,
    zeros: Floats,
    quantized: Floats,
    rate: np.float32,
    clip_rate: np.float32,
    reach: np.float32,
    narrowest: np.float32,
    widest: np.float32,
    top: np.float32,
    lowest_zero: np.float32,
    fixed_zeros: bool,
    number: tuple[float, float, float, float],
) -> None:
    nothing = np.float32(0)
    for group in numba.prange(len(weights)):
        scale, zero = scales[group, 0], zeros[group, 0]
        move = rate if scale > 0 else -rate
        by_scale, by_zero = nothing, nothing
        for column in range(weights.shape[1]):
            gradient, step = gradients[group, column], weights[group, column] / scale
            free = np.rint(step + offsets[group, column])
            code = min(max(free, -zero), top - zero)
            passed = gradient if free == code else nothing
            change = move if passed > 0 else (-move if passed < 0 else nothing)
            offsets[group, column] = min(max(offsets[group, column] - change, -reach), reach)
            by_scale += gradient * code - passed * step
            by_zero += passed - gradient

        low, high = base[group, 0], base[group, 1]
        if fixed_zeros:
            by_low = by_high = by_scale * low
        else:
            by_range = (by_scale + by_zero * low * clips[group, 0] / scale) / top
            by_low, by_high = -low * (by_range + by_zero), high * by_range
        low_clip = clips[group, 0] - clip_rate * np.sign(by_low)
        high_clip = clips[group, 1] - clip_rate * np.sign(by_high)
        clips[group, 0] = min(max(low_clip, narrowest), widest)
        clips[group, 1] = min(max(high_clip, narrowest), widest)
        low, high = low * clips[group, 0], high * clips[group, 1]
        scale = _round_scale(low if fixed_zeros else (high - low) / top, number)
        if not fixed_zeros:
            zero = min(max(np.rint(-low / scale), lowest_zero), top)
        scales[group, 0], zeros[group, 0] = scale, zero

        for column in range(weights.shape[1]):
            free = np.rint(weights[group, column] / scale + offsets[group, column])
            quantized[group, column] = min(max(free, -zero), top - zero) * scale
