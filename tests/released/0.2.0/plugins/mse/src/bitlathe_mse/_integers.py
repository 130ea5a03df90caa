"""The search for plain integers, whose float scales are fine enough to be rounded afterwards."""

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bitlathe.contracts import Grid, is_forked

Floats = NDArray[np.float32]
OPTIONS = {"fastmath": {"contract", "nnan", "nsz"}, "error_model": "numpy"}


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
    search = _serial_search if is_forked() else _parallel_search
    search(*(tensor.numpy() for tensor in tensors), np.float32(max_code))
    return best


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


_parallel_search = numba.njit(_search, parallel=True, cache=True, **OPTIONS)
_serial_search = numba.njit(_search, **OPTIONS)
