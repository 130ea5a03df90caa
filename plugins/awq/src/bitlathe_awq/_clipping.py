"""Clip each group of weights to the range whose rounding changes its part of the output least."""

from collections.abc import Sequence

import torch
from torch import Tensor

from bitlathe.contracts import GridLimits, Layer, Sample, Statistics
from bitlathe_awq._scaling import rounded

_SHARES = torch.linspace(1, 0.55, 10).tolist()


class GroupMoments(Statistics):
    """The blocks on the diagonal of H: [groups, width, width], for each width of group."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        weight = layers[0].weight
        self.totals = {
            str(width): weight.new_zeros(weight.shape[1] // width, width, width)
            for width in map(_width, layers)
        }

    @staticmethod
    def size(layers: Sequence[Layer]) -> int:
        return layers[0].weight.shape[1] * sum(set(map(_width, layers)))

    def add(self, sample: Sample) -> None:
        for total in self.totals.values():
            groups = sample.inputs.float().unflatten(1, total.shape[:2]).transpose(0, 1)
            total.baddbmm_(groups.mT, groups)


def clip(layer: Layer, moments: GroupMoments, limits: GridLimits) -> Tensor:
    scheme, hessians = layer.scheme, moments.totals[str(_width(layer))]
    groups = scheme.grouped(layer.weight)
    peaks = limits.share(groups.abs().amax(-1), scheme, "amax")
    best, least = peaks, torch.full_like(peaks, torch.inf)
    for share in _SHARES:
        tried = rounded(_clamped(groups, share * peaks), scheme, limits)
        errors = (scheme.grouped(tried) - groups).transpose(0, 1)
        losses = limits.share((errors.bmm(hessians) * errors).sum(-1).T, scheme, "sum")
        best = torch.where(losses < least, share * peaks, best)
        least = torch.minimum(losses, least)
    return _clamped(groups, best)


def _clamped(groups: Tensor, bounds: Tensor) -> Tensor:
    return groups.clamp(-bounds[..., None], bounds[..., None]).flatten(1)


def _width(layer: Layer) -> int:
    return layer.scheme.group_width(layer.weight.shape[1])
