"""HQQ (Badri and Shaji, 2023): choose the offsets that minimise |W - Q|_p, for p below 1.

Such a norm tolerates a few large errors. Each round splits the error into those, by shrinkage,
and a rest, whose mean it then moves into the offset.
"""

from dataclasses import replace

import torch
from torch import Tensor

from bitlathe.contracts import Block, Layer, QuantizedWeight
from bitlathe.hooks import hookimpl
from bitlathe_hqq import HqqOptions

# The penalty that ties the two halves together, for errors in units of the scale.
FIRST_PENALTY, PENALTY_GROWTH = 10.0, 1.01


class Hqq:
    def __init__(self, options: HqqOptions) -> None:
        self.options = options

    @hookimpl
    def bitlathe_quantize_block(self, block: Block) -> dict[str, QuantizedWeight]:
        return {name: self.solve(block, layer) for name, layer in block.layers.items()}

    def solve(self, block: Block, layer: Layer) -> QuantizedWeight:
        weight, scheme = layer.weight, layer.scheme
        grid = block.observe(weight, scheme)
        if grid.offsets is None:
            block.note("its number type has no offsets, so it is rounded plainly", layer.name)
            return QuantizedWeight.nearest(weight, grid, scheme)

        offsets, best = grid.offsets, grid.offsets
        least = torch.full_like(offsets, torch.inf)
        for number in range(1 + self.options.hqq_rounds):
            rounded = QuantizedWeight.nearest(weight, replace(grid, offsets=offsets), scheme)
            errors = scheme.grouped(weight - rounded.dequantize()) / grid.scales[..., None]
            losses = errors.abs().pow(self.options.hqq_norm).mean(-1)
            best = torch.where(losses < least, offsets, best)
            least = torch.minimum(losses, least)
            outliers = self.shrink(errors, FIRST_PENALTY * PENALTY_GROWTH**number)
            offsets = offsets + (errors - outliers).mean(-1) * grid.scales

        stored = block.limits.fit(replace(grid, offsets=best), scheme)
        return QuantizedWeight.nearest(weight, stored, scheme)

    def shrink(self, errors: Tensor, penalty: float) -> Tensor:
        sizes = errors.abs()
        return errors.sign() * (sizes - sizes.pow(self.options.hqq_norm - 1) / penalty).relu()
