"""Hadamard rotations, which spread a large value over many channels."""

from dataclasses import dataclass
from functools import cache
from typing import Literal

import torch
from torch import Tensor

_LARGEST_FACTOR = 128


@dataclass(frozen=True)
class Rotation:
    """A runtime must apply `hadamard` beside a layer, whose weight holds the inverse."""

    layer: str
    side: Literal["input", "output"]
    size: int


def hadamard(values: Tensor, size: int) -> Tensor:
    """Rotate each run of `size` channels, a power of two. Doing it twice changes nothing."""
    inner = min(size, _LARGEST_FACTOR)
    rotated = values.reshape(-1, inner) @ _sylvester(inner).to(values)
    # A large matrix is the Kronecker product of two small ones, which are cheaper to apply.
    if size > inner:
        rotated = _sylvester(size // inner).to(values) @ rotated.view(-1, size // inner, inner)
    return rotated.reshape(values.shape)


@cache
def _sylvester(size: int) -> Tensor:
    matrix = torch.ones(1, 1, dtype=torch.float64)
    while len(matrix) < size:
        matrix = torch.kron(matrix.new_tensor([[1, 1], [1, -1]]), matrix)
    return matrix / size**0.5
