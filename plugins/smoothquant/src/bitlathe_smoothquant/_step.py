"""SmoothQuant (Xiao et al., 2022), and the log equalization of FPTQ (Li et al., 2023).

With x the size of a channel over the calibration tokens, and w that of its column of weights:

    t = x^strength / w^(1 - strength)        or        t = x / log2(2 + x)

The channel is divided by t, and the column multiplied by it. The papers measure sizes by their
extremes, which suits one static scale. A dynamic scale follows each token, so that the error is a
sum of squares, and root mean squares balance it better.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from bitlathe.contracts import Block, Link, Sample, Scheme, Statistics
from bitlathe.hooks import hookimpl
from bitlathe.manifest import INTEGERS
from bitlathe_smoothquant import SmoothQuantOptions

Totals = Sequence[Mapping[str, Tensor]]

# As a share of the median. Other text may use a channel that calibration hardly did.
_LEAST_SIZE = 0.01


class _Sizes(Statistics):
    maxima = ("above", "below")

    def __init__(self, weight: Tensor) -> None:
        names = (*self.maxima, "squares", "tokens")
        self.totals = {name: weight.new_zeros(weight.shape[1]) for name in names}

    def add(self, sample: Sample) -> None:
        inputs = sample.inputs.float()
        self.totals["above"].clamp_(min=inputs.amax(0))
        self.totals["below"].clamp_(min=-inputs.amin(0))
        self.totals["squares"] += inputs.square().sum(0)
        self.totals["tokens"] += len(inputs)


@dataclass(eq=False)
class SmoothQuant:
    options: SmoothQuantOptions

    @hookimpl
    def bitlathe_rescale_block(self, block: Block) -> dict[Link, Tensor]:
        sizes = _measure_inputs(block)
        scales = {}
        for link in block.links():
            layers = [block.layers[name] for name in link.consumers if name in block.layers]
            measure = self.options.measure or _suited_measure(layers[0].scheme)
            totals = [sizes[layer.name].totals for layer in layers]
            weights = [layer.weight for layer in layers]
            inputs, columns = (_ranges if measure == "range" else _roots)(totals, weights)
            if inputs.any() and columns.any():  # an expert may get no token
                scales[link] = self._scales(_floored(inputs), _floored(columns), layers[0].scheme)
        return scales

    def _scales(self, inputs: Tensor, columns: Tensor, scheme: Scheme) -> Tensor:
        strength = self.options.strength
        if strength is None:
            strength = 0.4 if scheme.bits <= 4 else 0.5  # coarse weights can take less
        if self.options.method == "log_equalization":
            scales = inputs / (2 + inputs).log2()
        else:
            scales = inputs**strength / columns ** (1 - strength)
        # A common factor changes no rounding, and without it 16-bit floats keep their range.
        return scales / scales.median()


def _measure_inputs(block: Block) -> dict[str, _Sizes]:
    by_layer: dict[str, _Sizes] = {}
    for stage in block.stages():
        sizes = {group: _Sizes(group[0].weight) for group in stage.groups}
        stage.feed(sizes)
        by_layer |= {layer.name: own for group, own in sizes.items() for layer in group}
    return by_layer


def _suited_measure(scheme: Scheme) -> str:
    inputs = scheme.inputs
    return "range" if inputs and inputs.static and inputs.number_type == INTEGERS.name else "rms"


def _ranges(totals: Totals, weights: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    inputs = torch.stack([own["above"] + own["below"] for own in totals]).amax(0)
    return inputs, torch.stack([weight.abs().amax(0) for weight in weights]).amax(0)


def _roots(totals: Totals, weights: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    squares, tokens = (
        torch.stack([t[key] for t in totals]).sum(0) for key in ("squares", "tokens")
    )
    columns = torch.stack([weight.norm(dim=0) for weight in weights]).norm(dim=0)
    return (squares / tokens.clamp(min=1)).sqrt(), columns


def _floored(sizes: Tensor) -> Tensor:
    return sizes.clamp(min=_LEAST_SIZE * sizes[sizes > 0].median())
