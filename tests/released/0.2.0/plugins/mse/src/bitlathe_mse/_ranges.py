"""The static range of activations with the least squared error."""

import torch
from torch import Tensor

from bitlathe.manifest import INTEGERS, Activations

_NARROWEST = 2.0**-6


def search_range(
    values: Tensor, counts: Tensor, scheme: Activations, steps: int, narrowest: float | None
) -> tuple[float, float]:
    low, high = min(float(values[0]), 0.0), max(float(values[-1]), 0.0)
    # A float is as precise at every size, so clipping would gain nothing.
    if scheme.number_type != INTEGERS.name:
        return low, high
    if scheme.symmetric:
        low, high = min(low, -high), max(high, -low)
    shares = (narrowest or _NARROWEST) ** torch.linspace(0, 1, steps, dtype=torch.float64)[:, None]
    values = values.double()
    clipping = (values - values.clamp(shares * low, shares * high)).square()
    step = shares * (high - low) / (2**scheme.bits - 1)
    # Rounding costs step^2 / 12 on average, and never more than going to zero does.
    rounding = torch.minimum(step.square() / 12, values.square())
    best = float(shares[((clipping + rounding) @ counts.double()).argmin()])
    return best * low, best * high
