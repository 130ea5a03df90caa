"""The two passes of a tuning step over a layer's weights: compiled for CPUs, and in torch.

Both take matrices of [groups, group width], and a grid as columns of [groups, 1].
"""

from dataclasses import dataclass

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bitlathe.contracts import is_forked

Floats = NDArray[np.float32]
_OPTIONS = {"fastmath": {"contract", "nnan", "nsz", "reassoc"}, "error_model": "numpy"}


@dataclass(frozen=True)
class Rounding:
    """Q = scale * level(round(position((W - anchor) / scale) + V)) + offset."""

    weights: Tensor
    nudges: Tensor
    """V."""
    scales: Tensor
    zeros: Tensor
    anchors: Tensor
    offsets: Tensor
    levels: Tensor
    """Empty for integers."""
    max_code: int

    def positions(self) -> tuple[Tensor, Tensor]:
        """The weights in units of the scale, and as codes less the zero point, unrounded."""
        steps = (self.weights - self.anchors) / self.scales
        if not len(self.levels):
            return steps, steps
        lower = (torch.bucketize(steps, self.levels) - 1).clamp_(0, len(self.levels) - 2)
        return steps, lower + (steps - self.levels[lower]) / self.levels.diff()[lower]

    def codes(self) -> Tensor:
        _, positions = self.positions()
        return (positions + self.nudges).round_().add_(self.zeros).clamp_(0, self.max_code)

    def level_of(self, codes: Tensor) -> Tensor:
        return self.levels[codes.int()] if len(self.levels) else codes - self.zeros

    def arrays(self) -> list[Floats]:
        return [value.numpy() for value in vars(self).values() if isinstance(value, Tensor)]


def descend_in_torch(rounding: Rounding, gradient: Tensor, rate: float, reach: float) -> Tensor:
    """Move V. Returns [groups, 3]: ds, and the sums of g where the clamp acts and in all."""
    steps, positions = rounding.positions()
    free = (positions + rounding.nudges).round_().add_(rounding.zeros)
    codes = free.clamp(0, rounding.max_code)
    passed = gradient * (free == codes)
    rounding.nudges.sub_(rate * (passed * rounding.scales).sign_()).clamp_(-reach, reach)
    by_scale = gradient * rounding.level_of(codes) - passed * steps
    return torch.stack([by_scale.sum(1), (gradient - passed).sum(1), gradient.sum(1)], 1)


def quantize_in_torch(rounding: Rounding, quantized: Tensor) -> None:
    quantized.copy_(rounding.level_of(rounding.codes()) * rounding.scales + rounding.offsets)


def descend_compiled(rounding: Rounding, gradient: Tensor, rate: float, reach: float) -> Tensor:
    sums = torch.empty(len(gradient), 3)
    sizes = map(np.float32, (rounding.max_code, rate, reach))
    descend = _serial_descend if is_forked() else _parallel_descend
    descend(gradient.numpy(), sums.numpy(), *rounding.arrays(), *sizes)
    return sums


def quantize_compiled(rounding: Rounding, quantized: Tensor) -> None:
    quantize = _serial_quantize if is_forked() else _parallel_quantize
    quantize(quantized.numpy(), *rounding.arrays(), np.float32(rounding.max_code))


@numba.njit(inline="always", **_OPTIONS)
def _position(levels: Floats, step: np.float32) -> np.float32:
    lower, upper = 0, len(levels) - 1
    while upper - lower > 1:
        middle = (lower + upper) // 2
        lower, upper = (middle, upper) if step > levels[middle] else (lower, middle)
    return np.float32(lower) + (step - levels[lower]) / (levels[upper] - levels[lower])


def _descend(
    gradients: Floats,
    sums: Floats,
    weights: Floats,
    nudges: Floats,
    scales: Floats,
    zeros: Floats,
    anchors: Floats,
    offsets: Floats,
    levels: Floats,
    max_code: np.float32,
    rate: np.float32,
    reach: np.float32,
) -> None:
    nothing, has_table = np.float32(0), len(levels) > 0
    for group in numba.prange(len(weights)):
        scale, zero, anchor = scales[group, 0], zeros[group, 0], anchors[group, 0]
        move = rate if scale > 0 else -rate
        by_scale, clamped, total = nothing, nothing, nothing
        for column in range(weights.shape[1]):
            gradient, step = gradients[group, column], (weights[group, column] - anchor) / scale
            position = _position(levels, step) if has_table else step
            free = np.rint(position + nudges[group, column])
            code = min(max(free, -zero), max_code - zero)
            passed = gradient if free == code else nothing
            change = move if passed > 0 else (-move if passed < 0 else nothing)
            nudges[group, column] = min(max(nudges[group, column] - change, -reach), reach)
            by_scale += gradient * (levels[int(code)] if has_table else code) - passed * step
            clamped += gradient - passed
            total += gradient
        sums[group, 0], sums[group, 1], sums[group, 2] = by_scale, clamped, total


def _quantize(
    quantized: Floats,
    weights: Floats,
    nudges: Floats,
    scales: Floats,
    zeros: Floats,
    anchors: Floats,
    offsets: Floats,
    levels: Floats,
    max_code: np.float32,
) -> None:
    has_table = len(levels) > 0
    for group in numba.prange(len(weights)):
        scale, zero = scales[group, 0], zeros[group, 0]
        anchor, offset = anchors[group, 0], offsets[group, 0]
        for column in range(weights.shape[1]):
            step = (weights[group, column] - anchor) / scale
            position = _position(levels, step) if has_table else step
            code = min(max(np.rint(position + nudges[group, column]), -zero), max_code - zero)
            quantized[group, column] = (levels[int(code)] if has_table else code) * scale + offset


_parallel_descend = numba.njit(_descend, parallel=True, cache=True, **_OPTIONS)
_parallel_quantize = numba.njit(_quantize, parallel=True, cache=True, **_OPTIONS)
_serial_descend = numba.njit(_descend, **_OPTIONS)
_serial_quantize = numba.njit(_quantize, **_OPTIONS)
