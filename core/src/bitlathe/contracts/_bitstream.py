"""The bit stream that most integer formats share: values in turn, least significant bit first."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

# Eight values of b bits fill exactly b bytes, so one int64 serves every width up to 8.

# Larger matrices go in runs of rows, which bounds the temporaries.
_VALUES_AT_ONCE = 2**22
_HOLDERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def pack_bits(values: Tensor, bits: int) -> Tensor:
    """Pack uint8 [..., n] along the last axis into int32 [..., ceil(n * bits / 32)]."""
    return _by_rows(partial(_pack, bits=bits), values, values.shape[-1])


def unpack_bits(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` values of each packed row, as uint8."""
    return _by_rows(partial(_unpack, bits=bits, count=count), words, count)


def _by_rows(function: Callable[[Tensor], Tensor], matrix: Tensor, width: int) -> Tensor:
    height = max(_VALUES_AT_ONCE // max(width, 1), 1)
    if matrix.ndim != 2 or len(matrix) <= height or not matrix.is_cpu:
        return function(matrix)
    first = function(matrix[:height])
    result = first.new_empty(len(matrix), first.shape[1])
    result[:height] = first
    for start in range(height, len(matrix), height):
        result[start : start + height] = function(matrix[start : start + height])
    return result


def _pack(values: Tensor, bits: int) -> Tensor:
    count = values.shape[-1]
    if bits in (2, 4, 8):
        return _pack_in_bytes(pad(values, (0, -count % (32 // bits))), bits)
    octets = pad(values, (0, -count % 32)).contiguous().unflatten(-1, (-1, 8))
    merged = torch.zeros(octets.shape[:-1], dtype=torch.int64, device=values.device)
    for place in range(8):
        merged |= octets[..., place].long() << (place * bits)
    stream = merged.view(torch.uint8).unflatten(-1, (-1, 8))[..., :bits].flatten(-2)
    return stream.contiguous().view(torch.int32)[..., : math.ceil(count * bits / 32)].contiguous()


def _pack_in_bytes(values: Tensor, bits: int) -> Tensor:
    """Where no value spans two bytes, a word's values fold together in a few steps."""
    per_byte = 8 // bits
    merged = values.clone(memory_format=torch.contiguous_format).view(_HOLDERS[per_byte])
    for step in range(per_byte.bit_length() - 1):
        merged |= merged >> ((8 - bits) << step)
    return merged.byte().view(torch.int32)


def _unpack_from_bytes(words: Tensor, bits: int) -> Tensor:
    per_byte = 8 // bits
    stream = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    spread = stream.to(_HOLDERS[per_byte])
    for step in range(per_byte.bit_length() - 1):
        spread |= spread << ((8 - bits) << step)
    return spread.view(torch.uint8).bitwise_and_((1 << bits) - 1)


def _unpack(words: Tensor, bits: int, count: int) -> Tensor:
    if bits in (2, 4, 8):
        return _unpack_from_bytes(words, bits)[..., :count].contiguous()
    whole = pad(words, (0, -words.shape[-1] % bits)).clone(memory_format=torch.contiguous_format)
    stream = whole.view(torch.uint8).unflatten(-1, (-1, bits))
    merged = pad(stream, (0, 8 - bits)).flatten(-2).view(torch.int64)
    places = [((merged >> (place * bits)) & ((1 << bits) - 1)).byte() for place in range(8)]
    return torch.stack(places, -1).flatten(-2)[..., :count].contiguous()
