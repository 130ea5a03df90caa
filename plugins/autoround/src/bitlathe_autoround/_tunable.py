"""One layer's tuned parameters, and their gradients in closed form.

    Q = s (clamp(round((W - o) / s + V) + z) - z) + o

V nudges each weight. With a table, it does so in units of the gap between the levels on either
side. Each group has clip factors a and b, which start at 1:

    with zero points:  s = (b * high - a * low) / max code,   z = round(-a * low / s)
    otherwise:         s = a * s0,   o = b * o0

With g = dloss/dQ, c = (Q - o) / s, and m = 1 where the clamp is idle, rounding passes gradients on:

    dV = s g m      ds = sum of g (c - m (W - o) / s)      do = sum of g (1 - m)      dz = -s do

A warm start's codes make up for each other's errors, so they must not move whenever s does.
There W - o is 0, V holds the codes, z stays as it is, and do is the sum of g.
"""

from dataclasses import replace

import torch
from torch import Tensor

from bitlathe.contracts import Grid, GridLimits, QuantizedWeight, Scheme
from bitlathe.manifest import ALL_ROWS
from bitlathe_autoround import _kernel
from bitlathe_autoround._kernel import Rounding

# A nudge of half a step moves even a weight that lies on the grid. Signs do not tell how much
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
        self.nudges = torch.zeros_like(self.weight)
        self.compiled = weight.is_cpu
        self._start, self.is_warm = start, isinstance(start, QuantizedWeight)
        self._first_grid = grid = start.grid if isinstance(start, QuantizedWeight) else start
        self._max_code = scheme.max_code if grid.levels is None else len(grid.levels) - 1
        self.reach, self.widest = (float(self._max_code), 2.0) if self.is_warm else (_REACH, 1.0)
        lowest_zero, highest_zero = limits.zero_range(scheme)
        self.tunes_zeros = lowest_zero < highest_zero and not self.is_warm
        # One scale for a whole fused set is not this layer's to move.
        kind = limits.type_of(scheme)
        self.tunes_clips = not (kind.shared_by_fused and kind.rows_per_scale == ALL_ROWS)

        if self.tunes_zeros:
            zeros = grid.zeros.float()
            ends = [-grid.scales * zeros, grid.scales * (scheme.max_code - zeros)]
        else:
            ends = [grid.scales, 0 * grid.scales if grid.offsets is None else grid.offsets]
        self.base = torch.stack(ends)
        """[2, out, groups]: (low, high), or (s0, o0)."""
        self.clips = torch.ones_like(self.base)
        self.grid = self._clipped(self.limits)
        if isinstance(start, QuantizedWeight):
            self.weight = torch.zeros_like(self.weight)
            self.nudges = self._holding(start)
        self.quantized = torch.empty_like(weight)
        self._quantize()
        self.quantized.requires_grad_()

    def step(self, rate: float, clip_rate: float) -> None:
        """Move every parameter against the sign of its gradient, and quantize again."""
        gradient, self.quantized.grad = self.quantized.grad, None
        if gradient is None:  # an expert may get no token in a batch
            return
        descend = _kernel.descend_compiled if self.compiled else _kernel.descend_in_torch
        gradient = gradient.contiguous().view_as(self.weight)
        sums = descend(self._rounding(self.grid), gradient, rate, self.reach)
        by_scale, clamped, total = (
            self.limits.share(column.view_as(self.grid.scales), self.scheme, "sum")
            for column in sums.unbind(1)
        )
        if self.tunes_zeros:
            low, high = self.base
            by_range = by_scale - clamped * low * self.clips[0] / self.grid.scales
            by_range /= self._max_code
            by_clips = torch.stack([-low * (by_range - clamped), high * by_range])
        else:
            by_clips = torch.stack([by_scale, total if self.is_warm else clamped]) * self.base
        if self.tunes_clips:
            self.clips.sub_(clip_rate * by_clips.sign()).clamp_(self.narrowest, self.widest)
        self.grid = self._clipped(self.limits)
        self._quantize()

    def retreat(self) -> None:
        """Take every parameter halfway back to its start. Only `result` follows."""
        if isinstance(self._start, QuantizedWeight):
            self.nudges += self._holding(self._start)
        self.nudges /= 2
        self.clips = (self.clips + 1) / 2

    def start(self) -> QuantizedWeight:
        """The result without any tuning."""
        if isinstance(self._start, QuantizedWeight):
            return self._start
        weight = self.weight.view_as(self.quantized)
        return QuantizedWeight.nearest(weight, self._start, self.scheme)

    def result(self, limits: GridLimits) -> QuantizedWeight:
        grid = self._clipped(limits)
        codes = self._rounding(grid).codes().view_as(self.quantized)
        return QuantizedWeight(codes.to(torch.uint8), grid, self.scheme)

    def _holding(self, result: QuantizedWeight) -> Tensor:
        """The nudges that give a weight of zero these codes."""
        rounding = self._rounding(result.grid)
        _, positions = rounding.positions()
        return result.codes.reshape_as(self.weight).float() - rounding.zeros - positions

    def _clipped(self, limits: GridLimits) -> Grid:
        first, second = self.base * self.clips
        if not self.tunes_zeros:
            return limits.fit(replace(self._first_grid, scales=first, offsets=second), self.scheme)
        scales = (second - first) / self._max_code
        grid = limits.fit(replace(self._first_grid, scales=scales), self.scheme)
        zeros = (-first / grid.scales).round().clamp(*limits.zero_range(self.scheme))
        return replace(grid, zeros=zeros.to(torch.uint8))

    def _rounding(self, grid: Grid) -> Rounding:
        columns = grid.map(lambda tensor: tensor.reshape(-1, 1).float().contiguous())
        nothing = torch.zeros_like(columns.scales)
        offsets = nothing if columns.offsets is None else columns.offsets
        return Rounding(
            weights=self.weight,
            nudges=self.nudges,
            scales=columns.scales,
            zeros=columns.zeros,
            anchors=nothing if self.is_warm else offsets,
            offsets=offsets,
            levels=nothing.new_empty(0) if grid.levels is None else grid.levels,
            max_code=self._max_code,
        )

    def _quantize(self) -> None:
        quantize = _kernel.quantize_compiled if self.compiled else _kernel.quantize_in_torch
        quantize(self._rounding(self.grid), self.quantized.detach().view_as(self.weight))
