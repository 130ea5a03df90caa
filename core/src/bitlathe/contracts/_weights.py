"""Quantized weights: w = scale * (code - zero)."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from bitlathe.manifest import WHOLE_ROW

_FLOAT16_TINIEST = 2.0**-24
_FLOAT16_COARSE = 1e-5
# Weights divided by it stay far from overflowing float32.
_TINIEST = 2.0**-60


@dataclass(frozen=True)
class Scheme:
    bits: int
    group_size: int
    """Input columns that share a scale; -1 for the whole row."""
    symmetric: bool = True

    @property
    def max_code(self) -> int:
        return (1 << self.bits) - 1

    @property
    def midpoint(self) -> int:
        """The zero point of a symmetric grid."""
        return 1 << (self.bits - 1)

    def group_width(self, columns: int) -> int:
        return columns if self.group_size == WHOLE_ROW else self.group_size

    def groups(self, columns: int) -> int:
        return math.ceil(columns / self.group_width(columns))

    def grouped(self, weight: Tensor) -> Tensor:
        """View [..., in] as [..., groups, group width]."""
        return weight.unflatten(-1, (-1, self.group_width(weight.shape[-1])))

    def __str__(self) -> str:
        groups = "per channel" if self.group_size == WHOLE_ROW else f"groups of {self.group_size}"
        return f"{self.bits} bit {'symmetric' if self.symmetric else 'asymmetric'}, {groups}"


@dataclass(frozen=True)
class Grid:
    scales: Tensor
    """float32 [out, groups], holding values that the stored type represents exactly."""
    zeros: Tensor
    """uint8 [out, groups]."""

    def map(self, function: Callable[[Tensor], Tensor]) -> "Grid":
        """Apply `function`, such as a choice of rows, to each tensor of the groups' shape."""
        return replace(self, **{name: function(t) for name, t in self._by_group().items()})

    @staticmethod
    def cat(grids: Sequence["Grid"]) -> "Grid":
        """The grid of these grids' rows, one after the other."""
        names = grids[0]._by_group()
        joined = {name: torch.cat([getattr(grid, name) for grid in grids]) for name in names}
        return replace(grids[0], **joined)

    def to(self, device: torch.device | str) -> "Grid":
        return self.map(lambda tensor: tensor.to(device))

    def equal(self, other: "Grid") -> bool:
        own, theirs = self._by_group(), other._by_group()
        return own.keys() == theirs.keys() and all(own[name].equal(theirs[name]) for name in own)

    def _by_group(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}


@dataclass(frozen=True)
class GridLimits:
    """The packer's limits on a grid. They apply before codes are chosen, so none is redone."""

    scale_dtype: torch.dtype = torch.float16
    signed_scales: bool = True
    lowest_zero: int = 0
    also_float16: bool = False
    """Whether float16 must hold the scales too, as when one run writes several formats."""

    @property
    def scale_range(self) -> tuple[float, float]:
        """The smallest and the largest magnitude of a scale."""
        if self.scale_dtype == torch.float16:
            return _FLOAT16_TINIEST, torch.finfo(torch.float16).max
        if self.also_float16:
            return _FLOAT16_TINIEST, 2.0**15
        return _TINIEST, torch.finfo(self.scale_dtype).max

    def round_scales(self, scales: Tensor) -> Tensor:
        """Round to the stored type, keeping the sign and staying clear of zero and infinity."""
        tiniest, largest = self.scale_range
        magnitude = scales.abs().float().clamp(tiniest, largest)
        if tiniest == _FLOAT16_TINIEST:
            # Down here float16 is so coarse that rounding down would clip much of a group.
            rounded_up = (magnitude / tiniest).ceil() * tiniest
            magnitude = torch.where(magnitude < _FLOAT16_COARSE, rounded_up, magnitude)
        return torch.where(scales < 0, -magnitude, magnitude).to(self.scale_dtype).float()

    def cover(self, low: Tensor, high: Tensor, scheme: Scheme) -> Grid:
        """The finest grid that spans each group's range [low, high], and zero."""
        low, high = low.clamp(max=0), high.clamp(min=0)
        if not scheme.symmetric:
            spanning = (high - low) / scheme.max_code
            # Codes below the lowest zero point are lost to an all-positive group.
            reaching = high / (scheme.max_code - self.lowest_zero)
            scales = self.round_scales(torch.maximum(spanning, reaching))
            zeros = (-low / scales).round().clamp(self.lowest_zero, scheme.max_code)
            return Grid(scales, zeros.to(torch.uint8))
        if self.signed_scales:
            # The codes reach one step further below zero than above: give that step to the peak.
            scales = -torch.where(-low > high, low, high) / scheme.midpoint
        else:
            scales = torch.maximum(-low, high) / (scheme.max_code / 2)
        zeros = torch.full_like(scales, scheme.midpoint, dtype=torch.uint8)
        return Grid(self.round_scales(scales), zeros)


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """All that passes from an algorithm to a packer."""

    codes: Tensor
    """uint8 [out, in], in the layer's own column order."""
    grid: Grid
    scheme: Scheme
    group_index: Tensor | None = None
    """[in]: each column's group, if groups are not runs of neighbouring columns."""

    @classmethod
    def nearest(cls, weight: Tensor, grid: Grid, scheme: Scheme) -> "QuantizedWeight":
        """Round each weight to the nearest point of `grid`."""
        steps = (scheme.grouped(weight) / grid.scales[..., None]).round_()
        codes = steps.add_(grid.zeros[..., None]).clamp_(0, scheme.max_code)
        return cls(codes.flatten(1).to(torch.uint8), grid, scheme)

    def to(self, device: torch.device | str) -> "QuantizedWeight":
        """The weight on `device`, with the types that the fields promise."""
        grid = self.grid.to(device)
        grid = replace(grid, scales=grid.scales.float(), zeros=grid.zeros.to(torch.uint8))
        index = None if self.group_index is None else self.group_index.to(device)
        return QuantizedWeight(self.codes.to(device), grid, self.scheme, index)

    def column_groups(self) -> Tensor:
        """Each column's group, whether or not there is a group index."""
        if self.group_index is not None:
            return self.group_index.long()
        columns = self.codes.shape[1]
        return torch.arange(columns, device=self.codes.device) // self.scheme.group_width(columns)

    def dequantize(self) -> Tensor:
        """The float32 [out, in] weight that a runtime computes with."""
        values, scales, zeros = self.codes.float(), self.grid.scales, self.grid.zeros
        columns = values.shape[1]
        if self.group_index is None and columns % self.scheme.group_width(columns) == 0:
            self.scheme.grouped(values).sub_(zeros[..., None]).mul_(scales[..., None])
            return values
        groups = self.column_groups()
        return values.sub_(zeros[:, groups]).mul_(scales[:, groups])


@dataclass(frozen=True)
class TensorSpec:
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class StoredTensors(Protocol):
    """A checkpoint's tensors, read one at a time."""

    def specs(self) -> dict[str, TensorSpec]: ...

    def read(self, name: str) -> Tensor: ...
