"""Q4_0 and Q8_0: each run of 32 weights is a float16 scale followed by its codes."""

import torch
from torch import Tensor

from bitlathe.contracts import Grid, QuantizedWeight, Scheme

GROUP_SIZE = 32


def row_bytes(columns: int, bits: int) -> int:
    return columns // GROUP_SIZE * (2 + GROUP_SIZE * bits // 8)


def pack(weight: QuantizedWeight) -> Tensor:
    codes = weight.scheme.grouped(weight.codes)
    # Q4_0 pairs each of the first 16 codes with one of the last 16. Q8_0's codes are signed.
    stored = codes[..., :16] | codes[..., 16:] << 4 if weight.scheme.bits == 4 else codes ^ 128
    scales = weight.grid.scales.half().contiguous().view(torch.uint8).unflatten(1, (-1, 2))
    return torch.cat([scales, stored], -1).flatten(1)


def unpack(rows: Tensor, scheme: Scheme) -> QuantizedWeight:
    blocks = rows.unflatten(1, (-1, row_bytes(GROUP_SIZE, scheme.bits)))
    scales, stored = blocks[..., :2].flatten(1).clone().view(torch.float16).float(), blocks[..., 2:]
    codes = torch.cat([stored & 15, stored >> 4], -1) if scheme.bits == 4 else stored ^ 128
    zeros = torch.full_like(scales, scheme.midpoint, dtype=torch.uint8)
    return QuantizedWeight(codes.flatten(1), Grid(scales, zeros), scheme)
