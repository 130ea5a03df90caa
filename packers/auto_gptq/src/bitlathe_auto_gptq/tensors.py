"""The GPTQ tensor layout, which other formats borrow. `offset` is subtracted from zero points."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from bitlathe.contracts import Grid, QuantizedWeight, Scheme, TensorSpec, pack_bits, unpack_bits

__all__ = ["describe", "pack", "unpack"]


def describe(shape: tuple[int, int], scheme: Scheme, with_index: bool) -> dict[str, TensorSpec]:
    rows, columns = shape
    groups = scheme.groups(columns)
    specs = {
        "qweight": TensorSpec((math.ceil(columns * scheme.bits / 32), rows), torch.int32),
        "qzeros": TensorSpec((groups, math.ceil(rows * scheme.bits / 32)), torch.int32),
        "scales": TensorSpec((groups, rows), torch.float16),
    }
    return specs | {"g_idx": TensorSpec((columns,), torch.int32)} if with_index else specs


def pack(weight: QuantizedWeight, offset: int, with_index: bool) -> dict[str, Tensor]:
    bits = weight.scheme.bits
    tensors = {
        "qweight": pack_bits(weight.codes, bits).T.contiguous(),
        "qzeros": pack_bits(weight.grid.zeros.T - offset, bits),
        "scales": weight.grid.scales.T.contiguous().half(),
    }
    return tensors | {"g_idx": weight.column_groups().int()} if with_index else tensors


def unpack(
    tensors: Mapping[str, Tensor], shape: tuple[int, int], scheme: Scheme, offset: int
) -> QuantizedWeight:
    rows, columns = shape
    zeros = (unpack_bits(tensors["qzeros"], scheme.bits, rows).T + offset) & scheme.max_code
    grid = Grid(tensors["scales"].T.float().contiguous(), zeros.contiguous())
    weight = QuantizedWeight(unpack_bits(tensors["qweight"].T, scheme.bits, columns), grid, scheme)
    if "g_idx" not in tensors or torch.equal(tensors["g_idx"].long(), weight.column_groups()):
        return weight
    return QuantizedWeight(weight.codes, grid, scheme, tensors["g_idx"].long())
