"""A layer's tensors: its codes in one of three storages, and its scales."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from bitlathe.contracts import (
    Grid,
    GridLimits,
    QuantizedWeight,
    Scheme,
    TensorSpec,
    pack_bits,
    unpack_bits,
)
from bitlathe.errors import ModelError
from bitlathe.manifest import ALL_ROWS
from bitlathe_compressed_tensors._types import (
    E2M1,
    E4M3,
    E8M0_BIAS,
    NUMBER_TYPES,
    SmallFloat,
    is_mx,
    small_float,
)


def describe(
    shape: tuple[int, int], scheme: Scheme, limits: GridLimits, in_words: bool
) -> dict[str, TensorSpec]:
    """`in_words` says whether integers are packed into int32 words, or take a byte each."""
    rows, columns = shape
    element, kind = small_float(scheme.number_type), NUMBER_TYPES[scheme.number_type]
    if element is E2M1:
        specs = {"weight_packed": TensorSpec((rows, columns // 2), torch.uint8)}
    elif element is E4M3:
        specs = {"weight": TensorSpec(shape, torch.float8_e4m3fn)}
    elif in_words:
        specs = {"weight_packed": TensorSpec((rows, _words(columns, scheme)), torch.int32)}
    else:
        specs = {"weight": TensorSpec(shape, torch.int8)}

    grid_shape: tuple[int, ...] = (1,)
    if kind.rows_per_scale != ALL_ROWS:
        grid_shape = math.ceil(rows / kind.rows_per_scale), scheme.groups(columns)
    specs["weight_scale"] = TensorSpec(grid_shape, _scale_dtype(scheme, limits))
    if kind.outer_divides:
        specs["weight_global_scale"] = TensorSpec((1,), torch.float32)
    if in_words:
        specs["weight_shape"] = TensorSpec((2,), torch.int64)
    if not scheme.symmetric and _packs_zeros(scheme, in_words):
        specs["weight_zero_point"] = TensorSpec((_words(rows, scheme), grid_shape[1]), torch.int32)
    elif not scheme.symmetric:
        specs["weight_zero_point"] = TensorSpec(grid_shape, torch.int8)
    return specs


def pack(weight: QuantizedWeight, limits: GridLimits, in_words: bool) -> dict[str, Tensor]:
    scheme, grid, codes = weight.scheme, weight.grid, weight.codes
    element = small_float(scheme.number_type)
    if element is E2M1:
        nibbles = _to_patterns(codes, element)
        tensors = {"weight_packed": nibbles[:, 0::2] | (nibbles[:, 1::2] << 4)}
    elif element is E4M3:
        tensors = {"weight": _to_patterns(codes, element).view(torch.float8_e4m3fn)}
    elif in_words:
        tensors = {"weight_packed": pack_bits(codes, scheme.bits)}
        tensors["weight_shape"] = torch.tensor(codes.shape)
    else:
        tensors = {"weight": _signed(codes, scheme)}

    scales = _once_each(grid.scales, scheme)
    if grid.outer_scales is not None:
        tensors["weight_global_scale"] = 1 / grid.outer_scales[0, :1]
        scales = scales / grid.outer_scales
    if is_mx(scheme.number_type):
        scales = scales.log2().round() + E8M0_BIAS
    tensors["weight_scale"] = scales.to(_scale_dtype(scheme, limits))
    if not scheme.symmetric and _packs_zeros(scheme, in_words):
        tensors["weight_zero_point"] = pack_bits(grid.zeros.T, scheme.bits).T.contiguous()
    elif not scheme.symmetric:
        tensors["weight_zero_point"] = _signed(_once_each(grid.zeros, scheme), scheme)
    return tensors


def unpack(
    tensors: Mapping[str, Tensor], shape: tuple[int, int], scheme: Scheme
) -> QuantizedWeight:
    rows, columns = shape
    element, in_words = small_float(scheme.number_type), "weight_shape" in tensors
    if element is E2M1:
        pairs = tensors["weight_packed"]
        codes = _from_patterns(torch.stack([pairs & 15, pairs >> 4], -1).flatten(1), element)
    elif element is E4M3:
        codes = _from_patterns(tensors["weight"].view(torch.uint8), element)
    elif in_words:
        codes = unpack_bits(tensors["weight_packed"], scheme.bits, columns)
    else:
        codes = _unsigned(tensors["weight"], scheme)

    scales, outer = _for_each_row(tensors["weight_scale"].float(), rows, scheme), None
    if is_mx(scheme.number_type):
        scales = (scales - E8M0_BIAS).exp2()
    if "weight_global_scale" in tensors:
        outer = (1 / tensors["weight_global_scale"].float()).expand_as(scales).contiguous()
        scales = scales * outer
    if scheme.symmetric:
        zeros = torch.full_like(scales, 0 if element else scheme.midpoint, dtype=torch.uint8)
    elif _packs_zeros(scheme, in_words):
        zeros = unpack_bits(tensors["weight_zero_point"].T, scheme.bits, rows).T.contiguous()
    else:
        zeros = _for_each_row(_unsigned(tensors["weight_zero_point"], scheme), rows, scheme)
    levels = torch.tensor(NUMBER_TYPES[scheme.number_type].levels) if element else None
    grid = Grid(scales, zeros, outer_scales=outer, levels=levels)
    return QuantizedWeight(codes, grid, scheme, tensors.get("weight_g_idx"))


def _words(count: int, scheme: Scheme) -> int:
    return math.ceil(count * scheme.bits / 32)


def _packs_zeros(scheme: Scheme, in_words: bool) -> bool:
    return in_words and NUMBER_TYPES[scheme.number_type].rows_per_scale == 1


def _scale_dtype(scheme: Scheme, limits: GridLimits) -> torch.dtype:
    if is_mx(scheme.number_type):
        return torch.uint8
    has_outer = NUMBER_TYPES[scheme.number_type].outer_divides
    return torch.float8_e4m3fn if has_outer else limits.scale_dtype


def _once_each(values: Tensor, scheme: Scheme) -> Tensor:
    """[out, groups], without the repeats for rows that share a scale."""
    height = NUMBER_TYPES[scheme.number_type].rows_per_scale
    return values[0] if height == ALL_ROWS else values[::height]


def _for_each_row(values: Tensor, rows: int, scheme: Scheme) -> Tensor:
    height = NUMBER_TYPES[scheme.number_type].rows_per_scale
    if height == ALL_ROWS:
        return values.reshape(1, 1).repeat(rows, 1)
    return values if height == 1 else values.repeat_interleave(height, 0)[:rows]


def _signed(codes: Tensor, scheme: Scheme) -> Tensor:
    return (codes - scheme.midpoint).view(torch.int8)


def _unsigned(values: Tensor, scheme: Scheme) -> Tensor:
    return values.view(torch.uint8) + scheme.midpoint


def _to_patterns(codes: Tensor, element: SmallFloat) -> Tensor:
    """Codes count the levels from the most negative. Bit patterns are a sign and a magnitude."""
    steps = (codes - (len(element.magnitudes) - 1)).view(torch.int8)
    signs = steps.view(torch.uint8) & 0x80
    return signs.bitwise_right_shift_(8 - element.bits).bitwise_or_(steps.abs_().view(torch.uint8))


def _from_patterns(patterns: Tensor, element: SmallFloat) -> Tensor:
    zero_code, sign_bit = len(element.magnitudes) - 1, 1 << (element.bits - 1)
    magnitudes = patterns & (sign_bit - 1)
    if magnitudes.max() > zero_code:
        raise ModelError("Weights are NaN.")
    # -1 where the sign is set, and otherwise 0. Then (m ^ signs) - signs is m with its sign.
    signs = (patterns << (8 - element.bits)).view(torch.int8).bitwise_right_shift_(7)
    steps = magnitudes.view(torch.int8).bitwise_xor_(signs).sub_(signs)
    return steps.view(torch.uint8).add_(zero_code)
