"""The loop over one run of columns, in plain torch. The CPU's and CUDA's kernels do the same."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from bitlathe.contracts import Grid, Scheme


@dataclass(frozen=True)
class Sweep:
    """Matrices are [batch, columns or groups, rows], so that one column is contiguous."""

    errors: Tensor
    """Holds the target at first, and target - quantized for the columns that are done."""
    codes: Tensor
    scales: Tensor
    zeros: Tensor
    offsets: Tensor
    groups: Tensor
    """[batch, columns]: each column's group."""
    levels: Tensor
    """Empty for integers."""
    thresholds: Tensor
    """Between the levels. Infinities fill them up to a power of two, for a binary search."""
    max_code: int

    @classmethod
    def start(cls, targets: Tensor, grids: Sequence[Grid], groups: Tensor, scheme: Scheme) -> Self:
        def stacked(tensors: list[Tensor]) -> Tensor:
            return torch.stack([tensor.T for tensor in tensors]).float().contiguous()

        levels = targets.new_empty(0) if grids[0].levels is None else grids[0].levels
        between = (levels[:-1] + levels[1:]) / 2
        thresholds = targets.new_full((1 << len(between).bit_length(),), torch.inf)
        thresholds[: len(between)] = between
        nothing = torch.zeros_like(grids[0].scales)
        offsets = [nothing if grid.offsets is None else grid.offsets for grid in grids]
        return cls(
            errors=targets,
            codes=torch.empty_like(targets, dtype=torch.uint8),
            scales=stacked([grid.scales for grid in grids]),
            zeros=stacked([grid.zeros for grid in grids]),
            offsets=stacked(offsets),
            groups=groups,
            levels=levels,
            thresholds=thresholds,
            max_code=scheme.max_code,
        )

    def tensors(self) -> list[Tensor]:
        """In the order that the kernels take them."""
        return [value for value in vars(self).values() if isinstance(value, Tensor)]


Kernel = Callable[[Sweep, Tensor, Tensor, int], None]
"""Takes the run's values [batch, run, rows], its shares [batch, run, run] and its first column."""


def sweep_in_torch(sweep: Sweep, values: Tensor, shares: Tensor, start: int) -> None:
    items = torch.arange(len(values), device=values.device)
    for local in reversed(range(values.shape[1])):
        column = start + local
        group = items, sweep.groups[:, column]
        scale, zero, offset = sweep.scales[group], sweep.zeros[group], sweep.offsets[group]
        steps = (values[:, local] - offset) / scale
        if len(sweep.levels):
            code = torch.bucketize(steps, sweep.thresholds)
            level = sweep.levels[code]
        else:
            code = (steps.round() + zero).clamp(0, sweep.max_code)
            level = code - zero
        sweep.codes[:, column] = code
        sweep.errors[:, column] -= level * scale + offset
        values[:, :local] += shares[:, local, :local, None] * sweep.errors[:, column, None]
