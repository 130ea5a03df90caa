"""Find a layer whose weights are too small or too large for the format's scales."""

from collections.abc import Mapping

import torch
from torch import Tensor

from bitlathe.contracts import GridLimits, LayerSpec, Plan, Scheme

# Rounding error is in proportion to the scale, so this bounds what the stored type may add.
_MOST_COARSENING = 1.5


def scale_fault(weight: Tensor, scheme: Scheme, limits: GridLimits) -> str | None:
    groups = scheme.grouped(weight)
    low, high = groups.amin(-1), groups.amax(-1)
    if not (low.any() or high.any()):
        return None
    unlimited = GridLimits(torch.float32, limits.signed_scales, limits.lowest_zero)
    needed = unlimited.cover(low, high, scheme).scales.abs().double()
    if needed.max() > limits.scale_range[1]:
        return "too large"
    stored = limits.cover(low, high, scheme).scales.double()
    return "too small" if stored.norm() > _MOST_COARSENING * needed.norm() else None


def ways_out(
    plan: Plan, spec: LayerSpec, scheme: Scheme, weight: Tensor, formats: Mapping[str, GridLimits]
) -> str:
    """`formats` are those that could hold the plan."""
    holding = [name for name, limits in formats.items() if not scale_fault(weight, scheme, limits)]
    # Runtimes need all of a fused set in float, or none.
    if spec.is_expert:
        patterns = [spec.fused_into]
    else:
        fused = [s.name for s, _ in plan.quantized if s.fused_into == spec.fused_into]
        patterns = [*fused] if spec.fused_into else [spec.name]
    options = [f"--format {name}, which holds it" for name in holding]
    options.append(" ".join(f"--ignore {pattern}" for pattern in patterns))
    return f"Start again with --overwrite and {'; or '.join(options)}. --force accepts the loss."
