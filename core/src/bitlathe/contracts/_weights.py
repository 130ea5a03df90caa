"""Quantized weights: w = scale * (level[code] - zero) + offset."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate, pairwise
from operator import itemgetter
from typing import Protocol

import torch
from torch import Tensor

from bitlathe.manifest import INTEGERS, WHOLE_ROW, Activations

_CACHED_ELEMENTS = 2**19


@dataclass(frozen=True)
class Scheme:
    bits: int
    group_size: int
    """Input columns that share a scale; -1 for the whole row."""
    symmetric: bool = True
    number_type: str = INTEGERS.name
    """The name of one of the format's number types."""
    inputs: Activations | None = None
    """None leaves the layer's inputs in float."""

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
        symmetry = "symmetric" if self.symmetric else "asymmetric"
        inputs = f"; inputs {self.inputs}" if self.inputs else ""
        if self.number_type == INTEGERS.name:
            return f"{self.bits} bit {symmetry}, {groups}{inputs}"
        # Another type's scale may span rows too, which its name says.
        extent = "" if self.group_size == WHOLE_ROW else f", {groups}"
        return f"{self.bits} bit {self.number_type}{extent}{inputs}"


@dataclass(frozen=True)
class Grid:
    """Every tensor but `levels` is [out, groups]. A value that groups share is repeated."""

    scales: Tensor
    """float32, exactly as a runtime computes them from what is stored."""
    zeros: Tensor
    """uint8. They are 0 where there are levels or offsets."""
    offsets: Tensor | None = None
    """float32, likewise exact."""
    outer_scales: Tensor | None = None
    """The second-level scales, which are a factor of `scales` already."""
    outer_offsets: Tensor | None = None
    """The same for `offsets`."""
    levels: Tensor | None = None
    """float32 and ascending: each code's value. None stands for the code itself."""

    def map(self, function: Callable[[Tensor], Tensor]) -> "Grid":
        """Apply `function`, such as a choice of rows, to each tensor of the groups' shape."""
        return replace(self, **{name: function(t) for name, t in self._by_group().items()})

    @staticmethod
    def cat(grids: Sequence["Grid"]) -> "Grid":
        """The grid of these grids' rows, one after the other."""
        names = grids[0]._by_group()
        joined = {name: torch.cat([getattr(grid, name) for grid in grids]) for name in names}
        return replace(grids[0], **joined)

    def split(self, heights: Sequence[int]) -> list["Grid"]:
        """The inverse of `cat`."""
        edges = pairwise(accumulate(heights, initial=0))
        return [self.map(itemgetter(slice(start, stop))) for start, stop in edges]

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "Grid":
        moved = {n: t.to(device, non_blocking=non_blocking) for n, t in self._tensors().items()}
        return replace(self, **moved)

    def equal(self, other: "Grid") -> bool:
        own, theirs = self._tensors(), other._tensors()
        return own.keys() == theirs.keys() and all(own[name].equal(theirs[name]) for name in own)

    def _by_group(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self._tensors().items() if name != "levels"}

    def _tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}


def nearest_level(values: Tensor, levels: Tensor) -> Tensor:
    """The index of the nearest of the ascending `levels`. A tie may go either way."""
    thresholds = (levels[:-1] + levels[1:]) / 2
    # Between small floats, the top 16 bits of a value decide, and a table is faster than a search.
    is_coarse = values.is_cpu and thresholds.equal(thresholds.bfloat16().float())
    if is_coarse and values.dtype == torch.float32:
        tops = (values.detach().contiguous().view(torch.int32) >> 16).add_(2**15)
        return _look_up(_indices_by_top_bits(tuple(thresholds.tolist())), tops)
    return torch.bucketize(values.contiguous(), thresholds)


@lru_cache(16)
def _indices_by_top_bits(thresholds: tuple[float, ...]) -> Tensor:
    middles = (torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16) + 2**15
    return torch.bucketize(middles.view(torch.float32), torch.tensor(thresholds), out_int32=True)


def _look_up(table: Tensor, indices: Tensor) -> Tensor:
    return table.index_select(0, indices.flatten()).view(indices.shape)


def row_runs(matrix: Tensor) -> list[slice]:
    """On a CPU, runs of rows whose temporaries stay in its cache."""
    height = max(_CACHED_ELEMENTS // matrix.shape[1], 1) if matrix.is_cpu else max(len(matrix), 1)
    return [slice(start, start + height) for start in range(0, len(matrix), height)]


def _nearest_codes(weight: Tensor, grid: Grid, scheme: Scheme) -> Tensor:
    groups = scheme.grouped(weight)
    if grid.offsets is not None:
        groups = groups - grid.offsets[..., None]
    steps = groups / grid.scales[..., None]
    if grid.levels is not None:
        return nearest_level(steps, grid.levels).flatten(1)
    return steps.round_().add_(grid.zeros[..., None]).clamp_(0, scheme.max_code).flatten(1)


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
        codes = torch.empty(weight.shape, dtype=torch.uint8, device=weight.device)
        for rows in row_runs(weight):
            codes[rows] = _nearest_codes(weight[rows], grid.map(itemgetter(rows)), scheme)
        return cls(codes, grid, scheme)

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
        levels, columns = self.grid.levels, self.codes.shape[1]
        weight = self.codes.float() if levels is None else _look_up(levels, self.codes.int())
        if self.group_index is None and columns % self.scheme.group_width(columns) == 0:
            values, grid = self.scheme.grouped(weight), self.grid.map(lambda t: t[..., None])
        else:
            groups = self.column_groups()
            values, grid = weight, self.grid.map(lambda t: t[:, groups])
        values.sub_(grid.zeros).mul_(grid.scales)
        if grid.offsets is not None:
            values.add_(grid.offsets)
        return weight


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
