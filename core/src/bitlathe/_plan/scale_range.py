"""Find a layer whose weights are too small or too large for the format's scales."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bitlathe.contracts import GridLimits, Layer, Panel, Plan, Scheme
from bitlathe.errors import RecipeError

# Rounding error is in proportion to the scale, so this bounds what the stored type may add.
_MOST_COARSENING = 1.5
_MOST_TABLE_COARSENING = 3.0  # powers of two alone may double every scale
_MOST_CLIPPING = 1.05


@dataclass(frozen=True)
class ScaleRange:
    plan: Plan
    alternatives: Mapping[str, GridLimits]
    """The limits of each format that could hold the plan."""
    force: bool

    def check(self, layers: Mapping[str, Layer], panel: Panel) -> dict[str, str]:
        """Stop at a layer that cannot be stored. In a forced run, return a note on each such."""
        weight = panel.join({name: layers[name].weight for name in panel.names})
        faults = _faults(weight, panel.scheme, panel.limits, len(panel.names))
        named = zip(panel.names, faults, strict=True)
        return {name: self._refuse_or_note(layers[name], fault) for name, fault in named if fault}

    def _refuse_or_note(self, layer: Layer, fault: str) -> str:
        cause = f"its weights are {fault} for the scales of {self.plan.recipe.format}"
        if self.force:
            return f"{cause}, so it is badly rounded"
        ways = [
            f"--format {name}, which holds it"
            for name, limits in self.alternatives.items()
            if not any(_faults(layer.weight, layer.scheme, limits))
        ]
        ways.append(" ".join(f"--ignore {name}" for name in self._fused_set(layer.name)))
        raise RecipeError(
            f"{layer.name} cannot be stored: {cause}. Start again with --overwrite and "
            f"{'; or '.join(ways)}. --force accepts the loss."
        )

    def _fused_set(self, name: str) -> list[str]:
        """Runtimes need all of it in float, or none."""
        spec = self.plan.layout.layers[name]
        fused_set = self.plan.fused_set(spec)
        if spec.is_expert or fused_set == name:
            return [fused_set]
        return [own.name for own, _ in self.plan.quantized if own.fused_into == fused_set]


def _faults(weight: Tensor, scheme: Scheme, limits: GridLimits, count: int = 1) -> list[str | None]:
    """For each of `count` layers that lie side by side."""
    groups = scheme.grouped(weight)
    low, high = groups.amin(-1), groups.amax(-1)
    # With no table for the scales, and float32 for them.
    kind = limits.type_of(scheme)
    free = replace(kind, scale_levels=None, offset_levels=None, outer_block=None)
    unlimited = replace(limits, scale_dtype=torch.float32, also_float16=False, number_types=(free,))
    needed = unlimited.cover(low, high, scheme).scales.abs()
    stored = limits.cover(low, high, scheme).scales.abs()
    peaks, _ = _sizes(torch.maximum(-low, high), count)
    # One transfer from the device brings all that is needed.
    figures = torch.stack([peaks, *_sizes(needed, count), *_sizes(stored, count)], 1).tolist()
    most = _MOST_TABLE_COARSENING if kind.scale_levels else _MOST_COARSENING
    return [_fault(most, *own) if peak else None for peak, *own in figures]


def _fault(
    most: float, needed_peak: float, needed_size: float, stored_peak: float, stored_size: float
) -> str | None:
    if needed_peak > _MOST_CLIPPING * stored_peak:
        return "too large"
    return "too small" if stored_peak * stored_size > most * needed_peak * needed_size else None


def _sizes(scales: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each layer's peak, and its norm in units of that, whose squares stay within float32."""
    by_layer = scales.unflatten(1, (count, -1))
    peaks = by_layer.amax((0, 2))
    return peaks, torch.linalg.vector_norm(by_layer / peaks[:, None], dim=(0, 2))
