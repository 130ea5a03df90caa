"""One pass of Adam over a model's floats. Each block's state waits on disk."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bitlathe.contracts import Floats, Network

_MOMENTUM, _MEMORY = 0.9, 0.999
# Each further bit leaves about a third as much for the scales to mend.
_RATE_AT_2_BITS, _RATE_PER_BIT = 0.01, 1 / 3
_VECTOR_SHARE = 0.5


class Descent:
    """Its values stay unrounded, so that small moves add up to a step of a coarse scale."""

    def __init__(self, network: Network, rate: float | None) -> None:
        self._network = network
        self._rates = {
            name: rate or _RATE_AT_2_BITS * _RATE_PER_BIT ** (scheme.bits - 2)
            for name, scheme in network.schemes.items()
        }
        self._vector_rate = _VECTOR_SHARE * max(self._rates.values())
        self._updates = dict.fromkeys(network.blocks, 0)

    def floats(self, block: str) -> Floats:
        if not self._updates[block]:
            return self._network.floats(block)
        return Floats(**self._load(block, "values"))

    def update(self, block: str, gradients: Floats, pace: float) -> None:
        """Moves are relative to the values, so one rate suits every layer."""
        values, steps = self.floats(block), self._steps(block, gradients)
        for name, offsets in values.offsets.items():
            move = pace * self._rates[name] * steps.offsets[name]
            values.offsets[name] = offsets - move * values.scales[name].abs()
        for name, scales in values.scales.items():
            values.scales[name] = _moved(scales, pace * self._rates[name] * steps.scales[name])
        for name, vector in values.vectors.items():
            values.vectors[name] = _moved(vector, pace * self._vector_rate * steps.vectors[name])
        torch.save(vars(values), self._path(block, "values"))

    def _steps(self, block: str, gradients: Floats) -> Floats:
        """Adam's, each about 1 at the most."""
        moments = self._load(block, "moments") if self._updates[block] else {}
        count = self._updates[block] = self._updates[block] + 1
        steps = Floats({}, {}, {})
        for kind, own in vars(gradients).items():
            for name, gradient in own.items():
                gradient = gradient.nan_to_num(0, 0, 0)  # an overflow spoils one update alone
                mean, square = moments.setdefault((kind, name), torch.zeros(2, *gradient.shape))
                mean.lerp_(gradient, 1 - _MOMENTUM)
                square.lerp_(gradient.square(), 1 - _MEMORY)
                size = (square / (1 - _MEMORY**count)).sqrt_().clamp_(min=1e-15)
                vars(steps)[kind][name] = mean / (1 - _MOMENTUM**count) / size
        torch.save(moments, self._path(block, "moments"))
        return steps

    def _path(self, block: str, what: str) -> Path:
        return self._network.folder / f"{block}-{what}.pt"

    def _load(self, block: str, what: str) -> Any:
        return torch.load(self._path(block, what), weights_only=True)


def _moved(values: Tensor, move: Tensor) -> Tensor:
    """By a share of each value, which keeps its sign."""
    return values * (-move * values.sign()).exp()
