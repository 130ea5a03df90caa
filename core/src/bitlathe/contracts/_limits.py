"""The grids that a format can store, and how to find one."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from bitlathe.contracts._weights import Grid, Scheme, nearest_level
from bitlathe.manifest import ALL_ROWS, INTEGERS, WHOLE_ROW, NumberType

_FLOAT16_TINIEST = 2.0**-24
_FLOAT16_COARSE = 1e-5
# Weights divided by it stay far from overflowing float32.
_TINIEST = 2.0**-60

Reduction = Literal["amin", "amax", "sum"]


@dataclass(frozen=True)
class GridLimits:
    """The packer's limits on a grid. They apply before codes are chosen, so none is redone."""

    scale_dtype: torch.dtype = torch.float16
    signed_scales: bool = True
    lowest_zero: int = 0
    also_float16: bool = False
    """Whether float16 must hold the scales too, as when one run writes several formats."""
    number_types: tuple[NumberType, ...] = (INTEGERS,)

    def type_of(self, scheme: Scheme) -> NumberType:
        return {kind.name: kind for kind in (INTEGERS, *self.number_types)}[scheme.number_type]

    @property
    def scale_range(self) -> tuple[float, float]:
        """The smallest and the largest magnitude of a float scale."""
        if self.scale_dtype == torch.float16:
            return _FLOAT16_TINIEST, torch.finfo(torch.float16).max
        if self.also_float16:
            return _FLOAT16_TINIEST, 2.0**15
        return _TINIEST, torch.finfo(self.scale_dtype).max

    def zero_range(self, scheme: Scheme) -> tuple[int, int]:
        """The lowest and the highest zero point."""
        kind = self.type_of(scheme)
        if kind.levels or kind.offsets:
            return 0, 0
        if scheme.symmetric:
            return scheme.midpoint, scheme.midpoint
        return self.lowest_zero, scheme.max_code

    def round_scales(self, scales: Tensor) -> Tensor:
        """Round to `scale_dtype`, keeping the sign and staying clear of zero and infinity."""
        tiniest, largest = self.scale_range
        magnitude = scales.abs().float().clamp(tiniest, largest)
        if tiniest == _FLOAT16_TINIEST:
            # Down here float16 is so coarse that rounding down would clip much of a group.
            rounded_up = (magnitude / tiniest).ceil() * tiniest
            magnitude = torch.where(magnitude < _FLOAT16_COARSE, rounded_up, magnitude)
        return torch.where(scales < 0, -magnitude, magnitude).to(self.scale_dtype).float()

    def share(self, values: Tensor, scheme: Scheme, reduction: Reduction) -> Tensor:
        """Reduce [out, groups] over the rows that share a scale, and give each row the result."""
        return _over_blocks(values, self.type_of(scheme).rows_per_scale, 1, reduction)

    def fit(self, grid: Grid, scheme: Scheme) -> Grid:
        """The storable grid nearest to `grid`. It keeps second-level scales that `grid` has."""
        return self._fit_scales(self._fit_offsets(grid, scheme, False), scheme, False)

    def cover(self, low: Tensor, high: Tensor, scheme: Scheme) -> Grid:
        """The finest grid that spans each group's range [low, high], and zero."""
        kind = self.type_of(scheme)
        low = self.share(low.clamp(max=0), scheme, "amin")
        high = self.share(high.clamp(min=0), scheme, "amax")
        zeros = torch.full_like(low, self.zero_range(scheme)[0], dtype=torch.uint8)
        if kind.offsets:
            lowest, highest = (
                (kind.levels[0], kind.levels[-1]) if kind.levels else (0, scheme.max_code)
            )
            scales = (high - low) / (highest - lowest)
            grid = self._fit_offsets(Grid(scales, zeros, low - lowest * scales), scheme, True)
            assert grid.offsets is not None
            # A stored offset may lie further out, and the scale must reach from there.
            scales = torch.maximum(scales, (high - grid.offsets) / highest)
            return self._fit_scales(replace(grid, scales=scales), scheme, True)
        grid = self._fit_scales(Grid(self._spanning(low, high, scheme), zeros), scheme, True)
        if scheme.symmetric:
            return grid
        zeros = (-low / grid.scales).round().clamp(*self.zero_range(scheme))
        return replace(grid, zeros=zeros.to(torch.uint8))

    def _spanning(self, low: Tensor, high: Tensor, scheme: Scheme) -> Tensor:
        """The ideal scales of a grid without offsets."""
        kind = self.type_of(scheme)
        signed = self.signed_scales and (not kind.scale_levels or kind.scale_levels[0] < 0)
        if kind.levels:
            upright = torch.maximum(low / kind.levels[0], high / kind.levels[-1])
            mirrored = torch.maximum(-high / kind.levels[0], -low / kind.levels[-1])
            return torch.where(mirrored < upright, -mirrored, upright) if signed else upright
        if not scheme.symmetric:
            # Codes below the lowest zero point are lost to an all-positive group.
            reaching = high / (scheme.max_code - self.lowest_zero)
            return torch.maximum((high - low) / scheme.max_code, reaching)
        if signed:
            # The codes reach one step further below zero than above: give that step to the peak.
            return -torch.where(-low > high, low, high) / scheme.midpoint
        return torch.maximum(-low, high) / (scheme.max_code / 2)

    def _fit_scales(self, grid: Grid, scheme: Scheme, outwards: bool) -> Grid:
        kind = self.type_of(scheme)
        scales, outer = self._peak_of_rows(grid.scales, scheme), None
        if kind.scale_levels:
            usable = tuple(level for level in kind.scale_levels if level)
            scales, outer = self._on_levels(scales, usable, grid.outer_scales, scheme, outwards)
        else:
            scales = self.round_scales(scales)
        return replace(
            grid,
            scales=scales,
            zeros=self.share(grid.zeros, scheme, "amax"),
            outer_scales=outer,
            levels=scales.new_tensor(kind.levels) if kind.levels else None,
        )

    def _fit_offsets(self, grid: Grid, scheme: Scheme, outwards: bool) -> Grid:
        kind = self.type_of(scheme)
        if not kind.offsets:
            return replace(grid, offsets=None, outer_offsets=None)
        offsets = torch.zeros_like(grid.scales) if grid.offsets is None else grid.offsets
        offsets, outer = self._peak_of_rows(offsets, scheme), None
        if levels := kind.offset_levels:
            offsets, outer = self._on_levels(offsets, levels, grid.outer_offsets, scheme, outwards)
        else:
            offsets = self.round_scales(offsets) * (offsets != 0)
        return replace(grid, offsets=offsets, outer_offsets=outer)

    def _peak_of_rows(self, values: Tensor, scheme: Scheme) -> Tensor:
        if self.type_of(scheme).rows_per_scale == 1:
            return values
        low, high = self.share(values, scheme, "amin"), self.share(values, scheme, "amax")
        return torch.where(-low > high, low, high)

    def _on_levels(
        self,
        values: Tensor,
        levels: tuple[float, ...],
        outer: Tensor | None,
        scheme: Scheme,
        outwards: bool,
    ) -> tuple[Tensor, Tensor | None]:
        """`values` as stored levels times any second-level scale, and that scale."""
        kind = self.type_of(scheme)
        if kind.outer_block is None:
            return _round_to_levels(values, levels, outwards), None
        rows, columns = kind.outer_block
        groups = WHOLE_ROW if columns == WHOLE_ROW else columns // scheme.group_size
        if kind.outer_is_implied:
            return self._under_peaks(values, levels, rows, groups, outwards), None
        reach = min(end for end in (-levels[0], levels[-1]) if end > 0)
        peaks = _over_blocks(values.abs() / reach if outer is None else outer, rows, groups, "amax")
        if not kind.outer_divides:
            outer = self.round_scales(peaks)
        elif outer is None:
            outer = peaks.clamp(min=_TINIEST).log2().ceil().exp2()
        else:
            outer = peaks.reciprocal().reciprocal()
        return outer * _round_to_levels(values / outer, levels, outwards), outer

    def _under_peaks(
        self, values: Tensor, levels: tuple[float, ...], rows: int, groups: int, outwards: bool
    ) -> Tensor:
        """`values` as levels times a factor that puts each block's largest at the top level.

        The factor has four bits, so with levels of four bits a 16-bit float holds each product.
        """
        tiniest, largest = self.scale_range
        values = values.abs().clamp(tiniest * 2**9, largest / 2)
        peaks = _over_blocks(values, rows, groups, "amax")
        mantissas, exponents = torch.frexp(peaks / levels[-1])
        sixteenths = (16 * mantissas).ceil() if outwards else (16 * mantissas).round()
        factors = torch.ldexp(sixteenths / 16, exponents)
        rounded = _round_to_levels(values / factors, levels, outwards)
        return factors * torch.where(values == peaks, levels[-1], rounded)


def _round_to_levels(values: Tensor, levels: tuple[float, ...], outwards: bool) -> Tensor:
    """To the nearest level, or with `outwards` away from zero, so that nothing is clipped."""
    table = values.new_tensor(levels)
    if not outwards:
        return table[nearest_level(values, table)]
    above = torch.bucketize(values, table)
    below = torch.bucketize(values, table, right=True) - 1
    return table[torch.where(values < 0, below, above).clamp(0, len(levels) - 1)]


def _over_blocks(values: Tensor, rows: int, columns: int, reduction: Reduction) -> Tensor:
    """Give each value the reduction of its block. The last blocks may be smaller."""
    if rows == columns == 1:
        return values
    height, width = values.shape
    rows = height if rows == ALL_ROWS else rows
    columns = width if columns == WHOLE_ROW else columns
    if height % rows == 0 and width % columns == 0:
        tiles = values.reshape(height // rows, rows, width // columns, columns)
        reduced = getattr(tiles, reduction)((1, 3), keepdim=True).to(values.dtype)
        return reduced.expand_as(tiles).contiguous().view(height, width)
    row_blocks = torch.arange(height, device=values.device) // rows
    column_blocks = torch.arange(width, device=values.device) // columns
    blocks = (row_blocks[:, None] * width + column_blocks).flatten()
    flat = values.flatten()
    reduced = flat.scatter_reduce(0, blocks, flat, reduction, include_self=False)
    return reduced[blocks].view(height, width)
