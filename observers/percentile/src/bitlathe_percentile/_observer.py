from dataclasses import dataclass

import torch
from torch import Tensor

from bitlathe.contracts import Grid, GridLimits, Scheme
from bitlathe.hooks import hookimpl
from bitlathe_percentile import PercentileOptions


@dataclass(eq=False)
class Percentile:
    options: PercentileOptions

    @hookimpl
    def bitlathe_observe(self, weight: Tensor, scheme: Scheme, limits: GridLimits) -> Grid:
        groups = scheme.grouped(weight)
        kept = 1 + self._clipped(groups.shape[-1])
        low = groups.topk(kept, largest=False).values[..., -1]
        high = groups.topk(kept).values[..., -1]
        return limits.cover(low, high, scheme)

    @hookimpl
    def bitlathe_observe_range(self, values: Tensor, counts: Tensor) -> tuple[float, float]:
        total = int(counts.sum())
        clipped = self._clipped(total)
        ranks = torch.tensor([1 + clipped, total - clipped])
        low, high = values[torch.searchsorted(counts.cumsum(0), ranks)].tolist()
        return low, high

    def _clipped(self, count: int) -> int:
        """How many of `count` values lie beyond each end."""
        return int(count * (100 - self.options.percentile) / 100)
