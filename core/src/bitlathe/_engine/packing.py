"""Pack an algorithm's result, and prove that it unpacks to the same weight."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from bitlathe._model.model import is_finite
from bitlathe._plan.contents import PackedLayer
from bitlathe._plan.job import Job
from bitlathe.contracts import Grid, Plan, QuantizedWeight, TensorSpec
from bitlathe.errors import PluginError


def pack_layer(job: Job, layer: PackedLayer, result: Any) -> dict[str, Tensor]:
    """The layer's tensors, by their full names."""
    name, request = layer.spec.name, job.request
    if fault := _fault(result, layer, job.plan):
        raise PluginError(f"The {request.algorithm} failed: its result for {name} {fault}.")
    index = None if result.group_index is None else result.group_index.cpu()
    grid = Grid(result.grid.scales.cpu(), result.grid.zeros.cpu())
    weight = QuantizedWeight(result.codes.cpu(), grid, layer.scheme, index)

    tensors = job.plugins.call("pack", weight=weight, limits=job.plan.limits, config=job.config)
    if {k: TensorSpec(tuple(t.shape), t.dtype) for k, t in tensors.items()} != layer.tensors:
        raise PluginError(f"The {request.packer} failed: {name} is not packed as it described.")
    back = unpack_layer(job, layer, tensors)
    pairs = [
        (back.codes, weight.codes),
        (back.grid.scales, grid.scales),
        (back.grid.zeros, grid.zeros),
        (back.column_groups(), weight.column_groups()),
    ]
    if not all(torch.equal(*pair) for pair in pairs):
        raise PluginError(
            f"The {request.packer} failed: {name} does not unpack to what was packed."
        )
    return {f"{layer.stored_name}.{suffix}": tensor for suffix, tensor in tensors.items()}


def unpack_layer(job: Job, layer: PackedLayer, tensors: Mapping[str, Tensor]) -> QuantizedWeight:
    weight: QuantizedWeight = job.plugins.call(
        "unpack", tensors=tensors, shape=layer.spec.shape, scheme=layer.scheme, config=job.config
    )
    return weight


def _fault(result: Any, layer: PackedLayer, plan: Plan) -> str | None:
    if not isinstance(result, QuantizedWeight):
        return "is missing"
    scheme, limits, (rows, columns) = layer.scheme, plan.limits, layer.spec.shape
    scales, zeros = result.grid.scales, result.grid.zeros
    if result.scheme != scheme or result.codes.shape != (rows, columns):
        return "has another scheme or shape than planned"
    if not scales.shape == zeros.shape == (rows, scheme.groups(columns)):
        return "has a grid of the wrong shape"
    if result.codes.dtype != torch.uint8 or int(result.codes.max()) > scheme.max_code:
        return f"has codes that are not uint8 values up to {scheme.max_code}"
    if not is_finite(scales):
        return "has a scale that is NaN or infinite"
    if not torch.equal(scales, scales.to(limits.scale_dtype).to(scales.dtype)):
        return f"has scales that are not rounded to {limits.scale_dtype}"
    if not limits.signed_scales and bool((scales < 0).any()):
        return "has negative scales, which this run rules out"
    span = [scheme.midpoint] * 2 if scheme.symmetric else [limits.lowest_zero, scheme.max_code]
    if int(zeros.min()) < span[0] or int(zeros.max()) > span[1]:
        return f"has zero points outside {span}"
    if result.group_index is not None and not plan.regroups:
        return "has a group index, which its manifest does not declare"
    return None
