"""The bytes of each block type. A row is a run of blocks, and a block is a few bit fields."""

from collections import defaultdict
from dataclasses import dataclass
from operator import itemgetter

import torch
from torch import Tensor

from bitlathe.contracts import Grid, QuantizedWeight, Scheme
from bitlathe_gguf._types import BLOCK_TYPES, BlockType

SCHEMES = {
    name: Scheme(block.bits, block.group_size, not block.kind.offsets, block.kind.name)
    for name, block in BLOCK_TYPES.items()
}
TYPE_NAMES = {scheme: name for name, scheme in SCHEMES.items()}
_WEIGHTS_AT_ONCE = 2**22


@dataclass(frozen=True)
class Field:
    """Some bits of each of a part's values.

    They fill `run` bytes at a time. Within those, value j is in byte j mod `run`, above the
    j // `run` values that came there before it.
    """

    part: str
    size: int
    """In bytes."""
    bits: int = 8
    run: int = 1
    lowest_bit: int = 0
    is_signed: bool = False
    """Whether it is an int8, where the part counts up from the lowest value."""


# The parts: `d` and `m` are float16 scales and offsets, `q` the codes, and `sc` the groups' small
# scales, followed by their small offsets.
_D, _M = Field("d", 2), Field("m", 2)
_SIX_BIT_PAIRS = Field("sc", 12)
_LAYOUTS = {
    "Q4_0": (_D, Field("q", 16, 4, 16)),
    "Q4_1": (_D, _M, Field("q", 16, 4, 16)),
    "Q5_0": (_D, Field("q", 4, 1, lowest_bit=4), Field("q", 16, 4, 16)),
    "Q5_1": (_D, _M, Field("q", 4, 1, lowest_bit=4), Field("q", 16, 4, 16)),
    "Q8_0": (_D, Field("q", 32, is_signed=True)),
    "Q2_K": (Field("sc", 16, 4, 16), Field("q", 64, 2, 32), _D, _M),
    "Q3_K": (
        Field("q", 32, 1, 32, lowest_bit=2),
        Field("q", 64, 2, 32),
        Field("sc", 8, 4, 8),
        Field("sc", 4, 2, 4, lowest_bit=4),
        _D,
    ),
    "Q4_K": (_D, _M, _SIX_BIT_PAIRS, Field("q", 128, 4, 32)),
    "Q5_K": (_D, _M, _SIX_BIT_PAIRS, Field("q", 32, 1, 32, lowest_bit=4), Field("q", 128, 4, 32)),
    "Q6_K": (
        Field("q", 128, 4, 64),
        Field("q", 64, 2, 32, lowest_bit=4),
        Field("sc", 16, is_signed=True),
        _D,
    ),
    "IQ4_NL": (_D, Field("q", 16, 4, 16)),
    "IQ4_XS": (_D, Field("sc", 2, 2, lowest_bit=4), Field("sc", 4, 4), Field("q", 128, 4, 16)),
}


def row_bytes(columns: int, scheme: Scheme) -> int:
    name = TYPE_NAMES[scheme]
    return columns // BLOCK_TYPES[name].weights * sum(field.size for field in _LAYOUTS[name])


def pack(weight: QuantizedWeight) -> Tensor:
    name, runs = TYPE_NAMES[weight.scheme], []
    for rows in _row_runs(*weight.codes.shape):
        parts = _to_parts(weight.codes[rows], weight.grid.map(itemgetter(rows)), BLOCK_TYPES[name])
        fields = [_pack_field(parts[field.part], field) for field in _LAYOUTS[name]]
        runs.append(torch.cat(fields, -1).flatten(1))
    return torch.cat(runs)


def unpack(stored: Tensor, scheme: Scheme) -> QuantizedWeight:
    name = TYPE_NAMES[scheme]
    block, layout = BLOCK_TYPES[name], _LAYOUTS[name]
    sizes = [field.size for field in layout]
    blocks = stored.unflatten(1, (-1, sum(sizes)))
    codes, grids = stored.new_empty(len(stored), blocks.shape[1] * block.weights), []
    for rows in _row_runs(*codes.shape):
        pieces = defaultdict(list)
        for field, data in zip(layout, blocks[rows].split(sizes, -1), strict=True):
            pieces[field.part].append(_unpack_field(data, field))
        parts = {part: sum(own[1:], own[0]) for part, own in pieces.items()}
        codes[rows] = parts["q"].flatten(1)
        grids.append(_to_grid(parts, block))
    return QuantizedWeight(codes, Grid.cat(grids), scheme)


def _row_runs(rows: int, columns: int) -> list[slice]:
    height = max(_WEIGHTS_AT_ONCE // columns, 1)
    return [slice(start, start + height) for start in range(0, rows, height)]


def _to_parts(codes: Tensor, grid: Grid, block: BlockType) -> dict[str, Tensor]:
    """Each is uint8 [rows, blocks, values]."""
    grid = grid.map(lambda tensor: tensor.unflatten(1, (-1, block.weights // block.group_size)))
    parts = {"q": codes.unflatten(1, (-1, block.weights))}
    scale, offset = grid.scales, grid.offsets
    if grid.outer_scales is not None and block.kind.scale_levels:
        scale, offset = grid.outer_scales, grid.outer_offsets
        small = [grid.scales / scale - block.kind.scale_levels[0]]
        if grid.offsets is not None and offset is not None:
            small.append(-grid.offsets / offset)
        parts["sc"] = torch.cat(small, -1).round().byte()
    parts["d"] = _half_bytes(scale)
    if offset is not None:
        parts["m"] = _half_bytes(offset)
    return parts


def _to_grid(parts: dict[str, Tensor], block: BlockType) -> Grid:
    kind, groups = block.kind, block.weights // block.group_size
    scales = _half_values(parts["d"], groups)
    offsets = _half_values(parts["m"], groups) if kind.offsets else None
    zero = 0 if kind.offsets or kind.levels else 2 ** (block.bits - 1)
    zeros = torch.full_like(scales, zero, dtype=torch.uint8)
    levels = scales.new_tensor(kind.levels) if kind.levels else None
    if not kind.scale_levels:
        return Grid(scales, zeros, offsets, levels=levels)
    small_scales = parts["sc"][..., :groups].flatten(1).float() + kind.scale_levels[0]
    small_offsets = parts["sc"][..., groups:].flatten(1).float()
    own_offsets = None if offsets is None else -small_offsets * offsets
    return Grid(small_scales * scales, zeros, own_offsets, scales, offsets, levels)


def _half_bytes(values: Tensor) -> Tensor:
    first = values[..., :1].to(torch.float16, memory_format=torch.contiguous_format)
    return first.view(torch.uint8)


def _half_values(data: Tensor, groups: int) -> Tensor:
    halves = data.clone(memory_format=torch.contiguous_format).view(torch.float16)
    return halves.flatten(1).float().repeat_interleave(groups, 1)


def _pack_field(values: Tensor, field: Field) -> Tensor:
    if field == _SIX_BIT_PAIRS:
        # Groups 0 to 3 have a byte for each number. The others' top two bits go above those.
        first, last = values.unflatten(-1, (2, 2, 4)).unbind(-2)
        nibbles = last[..., 0, :] & 15 | last[..., 1, :] << 4
        return torch.cat([(first | last >> 4 << 6).flatten(-2), nibbles], -1)
    if field.bits == 8:
        return values ^ 128 if field.is_signed else values
    bits = values >> field.lowest_bit & (1 << field.bits) - 1
    places = bits.unflatten(-1, (-1, 8 // field.bits, field.run))
    return (places << _shifts(field)).sum(-2, dtype=torch.uint8).flatten(-2)


def _unpack_field(data: Tensor, field: Field) -> Tensor:
    if field == _SIX_BIT_PAIRS:
        shared, nibbles = data[..., :8].unflatten(-1, (2, 4)), data[..., 8:]
        last = torch.stack([nibbles & 15, nibbles >> 4], -2) | shared >> 6 << 4
        return torch.stack([shared & 63, last], -2).flatten(-3)
    if field.bits == 8:
        return data ^ 128 if field.is_signed else data
    places = data.unflatten(-1, (-1, 1, field.run)) >> _shifts(field)
    return (places & (1 << field.bits) - 1).flatten(-3) << field.lowest_bit


def _shifts(field: Field) -> Tensor:
    return torch.arange(0, 8, field.bits, dtype=torch.uint8)[:, None]
