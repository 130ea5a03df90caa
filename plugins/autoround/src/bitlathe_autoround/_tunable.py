"""One layer's tuned parameters, and their gradients in closed form.

    Q = s (clamp(round(W / s + V) + z) - z)

V is an offset for each weight. Each group has clip factors a and b, which start at 1:

    symmetric:   s = a * s0
    asymmetric:  s = (b * high - a * low) / max code,   z = round(-a * low / s)

With g = dloss/dQ, c = Q / s, and m = 1 where the clamp is idle, rounding passes gradients on:

    dV = s g m        ds = sum of g (c - m W / s)        dz = -s * sum of g (1 - m)

A warm start's codes make up for each other's errors, so they must not move whenever s does.
There W is 0, V holds the codes less z, and z stays as it is. The formulas are the same.
"""

from dataclasses import replace

import torch
from torch import Tensor

from bitlathe.contracts import Grid, GridLimits, QuantizedWeight, Scheme
from bitlathe_autoround._kernel import step_compiled

# An offset of half a step moves even a weight that lies on the grid. Signs do not tell how much
# that costs, so the weight flips to and fro until the end, and ruins a block if its input is huge.
_REACH = 0.45


class Tunable:
    narrowest = 0.1
    """The least clip factor. At zero a group has no grid left."""

    def __init__(
        self,
        weight: Tensor,
        start: Grid | QuantizedWeight,
        scheme: Scheme,
        limits: GridLimits,
        scale_dtype: torch.dtype,
    ) -> None:
        """`start` is a grid to round on, or for a warm start a finished result."""
        self.scheme, self.limits = scheme, replace(limits, scale_dtype=scale_dtype)
        self.weight = weight.reshape(-1, scheme.group_width(weight.shape[1]))
        self._start = start
        if isinstance(start, QuantizedWeight):
            grid = start.grid
            self.offsets = self._steps(start)
            self.weight = torch.zeros_like(self.weight)
            self.fixed_zeros = True
            self.reach = float(scheme.max_code)
            self.widest = 2.0
        else:
            grid = start
            self.offsets = torch.zeros_like(self.weight)
            self.fixed_zeros = scheme.symmetric
            self.reach = _REACH
            self.widest = 1.0
        scales = grid.scales.reshape(-1, 1)
        self.zeros = grid.zeros.reshape(-1, 1).float()
        ends = [-scales * self.zeros, scales * (scheme.max_code - self.zeros)]
        self.base = torch.cat([scales, scales] if self.fixed_zeros else ends, 1)
        """Per group: (low, high), or s0 twice."""
        self.clips = torch.ones_like(self.base)
        self.scales, self.zeros = self._grid(self.limits)
        self.quantized = self._dequantized().view_as(weight).requires_grad_()

    def step(self, rate: float, clip_rate: float) -> None:
        """Move every parameter against the sign of its gradient, and quantize again."""
        gradient, self.quantized.grad = self.quantized.grad, None
        if gradient is not None:  # an expert may get no token in a batch
            kernel = step_compiled if gradient.is_cpu else Tunable.step_in_torch
            kernel(self, gradient.contiguous().view_as(self.weight), rate, clip_rate)

    def step_in_torch(self, gradient: Tensor, rate: float, clip_rate: float) -> None:
        top, steps = self.scheme.max_code, self.weight / self.scales
        free = (steps + self.offsets).round_()
        codes = free.clamp(-self.zeros, top - self.zeros)
        passed = gradient * (free == codes)
        self.offsets -= rate * (passed * self.scales).sign_()
        self.offsets.clamp_(-self.reach, self.reach)
        by_scale = (gradient * codes - passed * steps).sum(1, keepdim=True)
        if self.fixed_zeros:
            by_clips = by_scale * self.base
        else:
            by_zero = (passed - gradient).sum(1, keepdim=True)  # dz / s
            low, high = self.base.split(1, 1)
            by_range = (by_scale + by_zero * low * self.clips[:, :1] / self.scales) / top
            by_clips = torch.cat([-low * (by_range + by_zero), high * by_range], 1)
        self.clips.sub_(clip_rate * by_clips.sign()).clamp_(self.narrowest, self.widest)
        self.scales, self.zeros = self._grid(self.limits)
        self.quantized.detach().view_as(self.weight).copy_(self._dequantized())

    def retreat(self) -> None:
        """Take every parameter halfway back to its start. Only `result` follows."""
        if isinstance(self._start, QuantizedWeight):
            self.offsets += self._steps(self._start)
        self.offsets /= 2
        self.clips = (self.clips + 1) / 2

    def start(self) -> QuantizedWeight:
        """The result without any tuning."""
        if isinstance(self._start, QuantizedWeight):
            return self._start
        weight = self.weight.view_as(self.quantized)
        return QuantizedWeight.nearest(weight, self._start, self.scheme)

    def result(self, limits: GridLimits) -> QuantizedWeight:
        scales, zeros = self._grid(limits)
        rows = len(self.quantized)
        grid = Grid(scales.view(rows, -1), zeros.view(rows, -1).to(torch.uint8))
        codes = self._codes(scales, zeros).view(rows, -1).to(torch.uint8)
        return QuantizedWeight(codes, grid, self.scheme)

    def _steps(self, result: QuantizedWeight) -> Tensor:
        """The codes less their zero points."""
        return result.codes.reshape_as(self.weight).float() - result.grid.zeros.reshape(-1, 1)

    def _grid(self, limits: GridLimits) -> tuple[Tensor, Tensor]:
        low, high = (self.base * self.clips).split(1, 1)
        if self.fixed_zeros:
            return limits.round_scales(low), self.zeros
        scales = limits.round_scales((high - low) / self.scheme.max_code)
        return scales, (-low / scales).round().clamp(limits.lowest_zero, self.scheme.max_code)

    def _codes(self, scales: Tensor, zeros: Tensor) -> Tensor:
        steps = (self.weight / scales).add_(self.offsets).round_()
        return steps.add_(zeros).clamp_(0, self.scheme.max_code)

    def _dequantized(self) -> Tensor:
        return self._codes(self.scales, self.zeros).sub_(self.zeros).mul_(self.scales)
