"""Try scales around the min-max one, and keep each group's best."""

from dataclasses import dataclass

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bitlathe.contracts import Grid, GridLimits, Scheme
from bitlathe.hooks import hookimpl
from bitlathe_mse import MseOptions

Floats = NDArray[np.float32]

# The coarser the grid, the more it pays to clip. A wider scale can line up better with the weights.
_NARROWEST = {1: 0.2, 2: 0.3, 3: 0.45, 4: 0.55, 5: 0.7, 6: 0.8}
_WIDEST = 1.15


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
        narrowest = self.options.clip_min or _NARROWEST.get(scheme.bits, 0.9)
        factors = torch.linspace(narrowest, _WIDEST, self.options.clip_steps)
        factors[(factors - 1).abs().argmin()] = 1  # so that the result is never worse than min-max
        # Scaling both ends of the range alike leaves the zero point where it is.
        search = search_compiled if weight.is_cpu else search_in_torch
        weights = scheme.grouped(importance.contiguous())
        best = search(groups, weights, start, factors.to(weight.device), scheme.max_code)
        return Grid(limits.round_scales(start.scales * best), start.zeros)


def search_in_torch(
    groups: Tensor, importance: Tensor, start: Grid, factors: Tensor, max_code: int
) -> Tensor:
    steps, lowest = groups / start.scales[..., None], -start.zeros[..., None].float()
    errors = []
    for factor in factors:
        rounded = (steps / factor).round_().clamp_(lowest, lowest + max_code)
        errors.append(rounded.mul_(factor).sub_(steps).square_().mul_(importance).sum(-1))
    return factors[torch.stack(errors).argmin(0)]


def search_compiled(
    groups: Tensor, importance: Tensor, start: Grid, factors: Tensor, max_code: int
) -> Tensor:
    best = torch.empty_like(start.scales)
    # Candidates fill whole vector registers; repeating the last one changes nothing.
    padded = torch.cat([factors, factors[-1:].expand(-len(factors) % 32)])
    tensors = groups, importance, start.scales, start.zeros.float(), padded, best
    _search(*(tensor.numpy() for tensor in tensors), np.float32(max_code))
    return best


@numba.njit(parallel=True, fastmath={"contract", "nnan", "nsz"}, error_model="numpy", cache=True)
def _search(
    groups: Floats,
    importance: Floats,
    scales: Floats,
    zeros: Floats,
    factors: Floats,
    best: Floats,
    max_code: np.float32,
) -> None:
    for row in numba.prange(groups.shape[0]):
        inverses = np.empty_like(factors)
        errors = np.empty_like(factors)
        for candidate in range(len(factors)):
            inverses[candidate] = np.float32(1) / factors[candidate]
        for group in range(groups.shape[1]):
            lowest = -zeros[row, group]
            highest = lowest + max_code
            errors[:] = 0
            for column in range(groups.shape[2]):
                step = groups[row, group, column] / scales[row, group]
                weight = importance[group, column]
                for candidate in range(len(factors)):
                    code = min(max(np.rint(step * inverses[candidate]), lowest), highest)
                    error = code * factors[candidate] - step
                    errors[candidate] += weight * error * error
            best[row, group] = factors[np.argmin(errors)]
