"""SmoothQuant (Xiao et al., 2022), and the log equalization of FPTQ (Li et al., 2023).

With x a channel's range over the calibration tokens, and w its column's largest weight:

    t = x^strength / (2 w)^(1 - strength)        or        t = x / log2(2 + x)

The channel is divided by t, and the column multiplied by it.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from bitlathe.contracts import Block, Link, Sample, Statistics
from bitlathe.hooks import hookimpl
from bitlathe_smoothquant import SmoothQuantOptions

# As a share of the median. Other text may use a channel that calibration hardly did.
_LEAST_RANGE = 0.01


class _Extremes(Statistics):
    maxima = ("above", "below")

    def __init__(self, weight: Tensor) -> None:
        self.totals = {name: weight.new_zeros(weight.shape[1]) for name in self.maxima}

    def add(self, sample: Sample) -> None:
        self.totals["above"].clamp_(min=sample.inputs.amax(0))
        self.totals["below"].clamp_(min=-sample.inputs.amin(0))


@dataclass(eq=False)
class SmoothQuant:
    options: SmoothQuantOptions

    @hookimpl
    def bitlathe_rescale_block(self, block: Block) -> dict[Link, Tensor]:
        ranges = _input_ranges(block)
        scales = {}
        for link in block.links():
            names = [name for name in link.consumers if name in block.layers]
            inputs = torch.stack([ranges[name] for name in names]).amax(0)
            weights = torch.stack([block.layers[name].weight.abs().amax(0) for name in names])
            if inputs.any() and weights.any():  # an expert may get no token
                scales[link] = self._scales(_floored(inputs), _floored(weights.amax(0)))
        return scales

    def _scales(self, inputs: Tensor, weights: Tensor) -> Tensor:
        if self.options.method == "log_equalization":
            scales = inputs / (2 + inputs).log2()
        else:
            scales = inputs**self.options.strength / (2 * weights) ** (1 - self.options.strength)
        # A common factor changes no rounding, and without it 16-bit floats keep their range.
        return scales / scales.median()


def _input_ranges(block: Block) -> dict[str, Tensor]:
    ranges: dict[str, Tensor] = {}
    for stage in block.stages():
        extremes = {group: _Extremes(group[0].weight) for group in stage.groups}
        stage.feed(extremes)
        for group, own in extremes.items():
            ranges |= {layer.name: own.totals["above"] + own.totals["below"] for layer in group}
    return ranges


def _floored(sizes: Tensor) -> Tensor:
    return sizes.clamp(min=_LEAST_RANGE * sizes[sizes > 0].median())
