"""The AWQ GEMM tensor layout, which other formats borrow."""

from collections.abc import Mapping

import torch
from torch import Tensor

from bitlathe.contracts import Grid, QuantizedWeight, Scheme, TensorSpec, pack_bits, unpack_bits

__all__ = ["describe", "pack", "unpack"]


def describe(shape: tuple[int, int], scheme: Scheme) -> dict[str, TensorSpec]:
    rows, columns = shape
    return {
        "qweight": TensorSpec((columns, rows // 8), torch.int32),
        "qzeros": TensorSpec((scheme.groups(columns), rows // 8), torch.int32),
        "scales": TensorSpec((scheme.groups(columns), rows), torch.float16),
    }


def pack(weight: QuantizedWeight) -> dict[str, Tensor]:
    return {
        "qweight": _packed(weight.codes),
        "qzeros": _packed(weight.grid.zeros),
        "scales": weight.grid.scales.T.contiguous().half(),
    }


def unpack(
    tensors: Mapping[str, Tensor], shape: tuple[int, int], scheme: Scheme
) -> QuantizedWeight:
    grid = Grid(tensors["scales"].T.float().contiguous(), _unpacked(tensors["qzeros"], shape[0]))
    return QuantizedWeight(_unpacked(tensors["qweight"], shape[0]), grid, scheme)


def _packed(values: Tensor) -> Tensor:
    """A word holds eight outputs: the even ones in its low half, the odd ones in its high half."""
    return pack_bits(values.T.unflatten(1, (-1, 4, 2)).transpose(2, 3).flatten(1), 4)


def _unpacked(words: Tensor, rows: int) -> Tensor:
    nibbles = unpack_bits(words, 4, rows).unflatten(1, (-1, 2, 4))
    return nibbles.transpose(2, 3).flatten(1).T.contiguous()
