"""Search the exponent r of the scales t = x^r / w^(1 - r), or of t = x^r alone.

x is a channel's mean magnitude, and w its column's mean share of the largest weight in its group.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from bitlathe.contracts import (
    Block,
    GridLimits,
    Link,
    QuantizedWeight,
    Sample,
    Scheme,
    Statistics,
    operand,
    product,
)
from bitlathe_awq import AwqOptions

# One exponent is chosen for the whole link, which a sample of each layer's rows settles.
_ROWS = 256
_ROWS_IN_ALL = 4096
# As a share of the mean. Other text may use a channel that calibration hardly did.
_LEAST_SIZE = 0.01


class Moments(Statistics):
    def __init__(self, width: int, device: torch.device) -> None:
        self.totals = {
            "hessian": torch.zeros(width, width, device=device),
            "magnitudes": torch.zeros(width, device=device),
        }

    def add(self, sample: Sample) -> None:
        columns = operand(sample.inputs.T)
        product(columns, columns, self.totals["hessian"])
        self.totals["magnitudes"] += sample.inputs.abs().sum(0, dtype=torch.float32)


def search_scales(block: Block, link: Link, moments: Moments, options: AwqOptions) -> Tensor:
    layers = [block.layers[name] for name in link.consumers if name in block.layers]
    count = max(min(_ROWS, _ROWS_IN_ALL // len(layers)), 1)
    samples = [(own.weight[:: max(len(own.weight) // count, 1)], own.scheme) for own in layers]
    hessian = moments.totals["hessian"]

    def energy(rows: Tensor) -> Tensor:
        return (product(rows, hessian) * rows).sum()

    # Each layer's error counts as a share of its own output, or loud queries would drown values.
    outputs = [energy(rows).clamp(min=1e-30) for rows, _ in samples]

    def loss(scales: Tensor) -> float:
        errors = (
            rounded(rows * scales, scheme, block.limits) / scales - rows for rows, scheme in samples
        )
        return float(sum(energy(e) / output for e, output in zip(errors, outputs, strict=True)))

    candidates = _candidates(moments.totals["magnitudes"], samples, options)
    return min((link.tie(scales) for scales in candidates), key=loss)


def rounded(weight: Tensor, scheme: Scheme, limits: GridLimits) -> Tensor:
    groups = scheme.grouped(weight)
    grid = limits.cover(groups.amin(-1), groups.amax(-1), scheme)
    return QuantizedWeight.nearest(weight, grid, scheme).dequantize()


def _candidates(
    magnitudes: Tensor, samples: Sequence[tuple[Tensor, Scheme]], options: AwqOptions
) -> Iterator[Tensor]:
    shares = []
    for rows, scheme in samples:
        groups = scheme.grouped(rows.abs())
        shares.append((groups / groups.amax(-1, keepdim=True).clamp(min=1e-30)).flatten(1))
    inputs, weights = _relative(magnitudes), _relative(torch.cat(shares).mean(0))
    yield torch.ones_like(inputs)
    for duo in (False, True) if options.duo_scaling == "both" else (options.duo_scaling,):
        for step in range(options.grid):
            exponent = step / options.grid
            scales = inputs**exponent / (weights ** (1 - exponent) if duo else 1)
            yield scales / (scales.max() * scales.min()).sqrt()


def _relative(sizes: Tensor) -> Tensor:
    return (sizes / sizes.mean().clamp(min=1e-30)).clamp(min=_LEAST_SIZE)
