"""How readers of this format round activations, and the tensors that hold a static range."""

from collections.abc import Mapping

import torch
from torch import Tensor

from bitlathe.contracts import GridLimits
from bitlathe.manifest import Activations
from bitlathe_compressed_tensors._types import E2M1, E4M3, SmallFloat, is_mx, small_float

_PREFIXES = {"input": "input", "key": "k", "value": "v"}
_TINIEST = 2.0**-60
_FLOAT32_EXPONENT = 0x7F800000
_FLOAT32_MANTISSA_BITS = 23
# An MX exponent goes up once the peak is within an eighth of the next power of two.
_MX_CARRY = 1 << (_FLOAT32_MANTISSA_BITS - 2)


def pack_range(
    low: Tensor, high: Tensor, role: str, scheme: Activations, limits: GridLimits
) -> dict[str, Tensor]:
    prefix, shape = _PREFIXES[role], (-1, 1, 1) if scheme.per == "head" else (1,)
    low, high = low.clamp(max=0).view(shape), high.clamp(min=0).view(shape)
    if scheme.number_type == "nvfp4":
        # A divisor, which takes the largest group's scale to the top of E4M3.
        peak = torch.maximum(-low, high).clamp(min=_TINIEST)
        return {f"{prefix}_global_scale": E4M3.largest * E2M1.largest / peak}
    scale = limits.round_scales(_scale(low, high, scheme))
    tensors = {f"{prefix}_scale": scale.to(limits.scale_dtype)}
    if not scheme.symmetric:
        tensors[f"{prefix}_zero_point"] = _zero_point(low, scale, scheme).to(torch.int8)
    return tensors


def round_activations(
    values: Tensor, role: str, scheme: Activations, stored: Mapping[str, Tensor]
) -> Tensor:
    groups = values.unflatten(-1, (-1, scheme.group_size)) if scheme.group_size else values
    scale, zero = _grid(groups, _PREFIXES[role], scheme, stored)
    steps = groups / scale
    if element := small_float(scheme.number_type):
        rounded = _round_to_float(steps, element)
    else:
        lowest, highest = _integer_range(scheme)
        rounded = steps.add_(zero).round_().clamp_(lowest, highest).sub_(zero)
    return rounded.mul_(scale).reshape(values.shape)


def _grid(
    groups: Tensor, prefix: str, scheme: Activations, stored: Mapping[str, Tensor]
) -> tuple[Tensor, Tensor | int]:
    """The scales and zero points, in a shape that broadcasts."""
    if f"{prefix}_scale" in stored:
        return stored[f"{prefix}_scale"].float(), stored.get(f"{prefix}_zero_point", 0)
    over = () if scheme.per == "tensor" else (-1,)
    if not scheme.symmetric:
        low = groups.amin(over, keepdim=True).clamp_(max=0)
        scale = _scale(low, groups.amax(over, keepdim=True).clamp_(min=0), scheme)
        return scale, _zero_point(low, scale, scheme)

    peak = groups.abs().amax(over, keepdim=True)
    if scheme.number_type == "nvfp4":
        divisor = stored[f"{prefix}_global_scale"].float()
        stored_scale = _round_to_float(peak / E2M1.largest * divisor, E4M3)
        return torch.where(stored_scale > 0, stored_scale, 0.125) / divisor, 0
    if is_mx(scheme.number_type):
        element = small_float(scheme.number_type)
        assert element
        power = _power_below((peak.view(torch.int32) + _MX_CARRY).view(torch.float32))
        return (power / 2 ** (int(element.largest).bit_length() - 1)).clamp_(min=_TINIEST), 0
    return _scale(-peak, peak, scheme), 0


def _scale(low: Tensor, high: Tensor, scheme: Activations) -> Tensor:
    span = 2 * torch.maximum(-low, high) if scheme.symmetric else high - low
    element = small_float(scheme.number_type)
    levels_span = 2 * element.largest if element else 2**scheme.bits - 1
    return (span / levels_span).clamp_(min=_TINIEST)


def _zero_point(low: Tensor, scale: Tensor, scheme: Activations) -> Tensor:
    lowest, highest = _integer_range(scheme)
    return (lowest - low / scale).clamp_(lowest, highest).round_()


def _integer_range(scheme: Activations) -> tuple[int, int]:
    half = 1 << (scheme.bits - 1)
    return -half, half - 1


def _power_below(values: Tensor) -> Tensor:
    """The largest power of two within each magnitude."""
    return (values.view(torch.int32) & _FLOAT32_EXPONENT).view(torch.float32)


def _round_to_float(values: Tensor, element: SmallFloat) -> Tensor:
    """To the nearest level, with ties to the even one, as hardware does. Changes `values`."""
    values = values.clamp_(-element.largest, element.largest)
    power = _power_below(values).clamp_(min=element.smallest_normal)
    # Beside a number this large, float32 has room for just the element's bits of mantissa.
    large = power.mul_(1.5 * 2 ** (_FLOAT32_MANTISSA_BITS - element.mantissa_bits))
    return values.add_(large).sub_(large)
