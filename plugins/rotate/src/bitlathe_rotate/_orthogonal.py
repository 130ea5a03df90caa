"""A random rotation of any width, in which every channel mixes about equally into the others."""

import math

import torch
from torch import Tensor

from bitlathe.contracts import hadamard


class Orthogonal:
    """Random signs, a Hadamard matrix for the power of two in `size`, and Hartley's for the rest.

    It maps the vector of ones to itself, so that it also passes through a LayerNorm's centring.
    """

    def __init__(self, width: int, size: int, seed: int) -> None:
        generator = torch.Generator().manual_seed(seed)
        self.width = width
        self._signs = 2.0 * torch.randint(2, (width,), generator=generator) - 1
        self._power = size & -size
        odd = size // self._power
        angles = 2 * math.pi / odd * torch.outer(*[torch.arange(odd, dtype=torch.float64)] * 2)
        self._hartley = ((angles.cos() + angles.sin()) / math.sqrt(odd)).float()
        ones = torch.ones(width)
        self._mirror = torch.nn.functional.normalize(self._mix(ones) - ones, dim=0, eps=1e-3)

    def __call__(self, values: Tensor) -> Tensor:
        """Rotate each run of `width` along the last axis."""
        mixed = self._mix(values.reshape(-1, self.width))
        return mixed.addr_(mixed @ self._mirror, self._mirror, alpha=-2).view(values.shape)

    def _mix(self, values: Tensor) -> Tensor:
        mixed = hadamard(values * self._signs, self._power)
        if len(self._hartley) > 1:
            mixed = self._hartley @ mixed.view(-1, len(self._hartley), self._power)
        return mixed.reshape(values.shape)
