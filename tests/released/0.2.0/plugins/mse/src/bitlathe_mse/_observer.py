"""Try scales around the min-max one, and keep each group's best."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from bitlathe.contracts import Grid, GridLimits, Scheme
from bitlathe.hooks import hookimpl
from bitlathe.manifest import Activations
from bitlathe_mse import MseOptions
from bitlathe_mse._any_type import search_any_type
from bitlathe_mse._integers import search_compiled, search_in_torch
from bitlathe_mse._offsets import search_offsets
from bitlathe_mse._ranges import search_range

# The coarser the grid, the more it pays to clip. A wider scale can line up better with the weights.
_NARROWEST = {1: 0.2, 2: 0.3, 3: 0.45, 4: 0.55, 5: 0.7, 6: 0.8}
_WIDEST = 1.15
# A table's levels thin out towards its ends, so a group often fits better well inside them.
_TABLE_RANGE = 0.6, 1.9


@dataclass(eq=False)
class Mse:
    options: MseOptions

    @hookimpl
    def bitlathe_observe(
        self, weight: Tensor, scheme: Scheme, limits: GridLimits, importance: Tensor | None
    ) -> Grid:
        groups = scheme.grouped(weight.contiguous())
        start = limits.cover(groups.amin(-1), groups.amax(-1), scheme)
        if importance is None:
            importance = weight.new_ones(weight.shape[1])
        factors = self._factors(scheme, is_table=start.levels is not None)
        factors[(factors - 1).abs().argmin()] = 1  # so that the result is never worse than min-max
        factors, weights = factors.to(weight.device), scheme.grouped(importance.contiguous())
        kind = limits.type_of(scheme)
        if kind.offsets and not (kind.levels or kind.spans_rows):
            clipping = self.options.clip_steps, self.options.clip_min
            return search_offsets(groups, weights, start, scheme, limits, *clipping)
        if kind.features:
            return search_any_type(groups, weights, start, factors, scheme, limits)
        # Scaling both ends of the range alike leaves the zero point where it is.
        search = search_compiled if weight.is_cpu else search_in_torch
        best = search(groups, weights, start, factors, scheme.max_code)
        return Grid(limits.round_scales(start.scales * best), start.zeros)

    @hookimpl
    def bitlathe_observe_range(
        self, values: Tensor, counts: Tensor, scheme: Activations
    ) -> tuple[float, float]:
        return search_range(values, counts, scheme, self.options.clip_steps, self.options.clip_min)

    def _factors(self, scheme: Scheme, is_table: bool) -> Tensor:
        asked, steps = self.options.clip_min, self.options.clip_steps
        if not is_table:
            return torch.linspace(asked or _NARROWEST.get(scheme.bits, 0.9), _WIDEST, steps)
        narrowest, widest = _TABLE_RANGE
        return torch.linspace(math.log(asked or narrowest), math.log(widest), steps).exp()
