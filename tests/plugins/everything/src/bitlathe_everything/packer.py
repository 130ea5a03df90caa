"""Stores each value once and in its real type, so only a storable grid unpacks."""

import math
from dataclasses import asdict

import torch

from bitlathe.contracts import Grid, QuantizedWeight, Reading, Recipe, TensorSpec, nearest_level
from bitlathe.hooks import hookimpl
from bitlathe_everything import MANIFEST

KINDS = {kind.name: kind for kind in MANIFEST.capabilities.number_types}


def fields(shape, scheme):
    """For each of a grid's tensors: the (rows, groups) that share a value, and its levels."""
    kind, (rows, columns) = KINDS[scheme.number_type], shape
    inner = rows if kind.rows_per_scale < 0 else kind.rows_per_scale, 1
    found = {"zeros": (inner, range(256)), "scales": (inner, kind.scale_levels)}
    if kind.offsets:
        found["offsets"] = inner, kind.offset_levels
    if kind.outer_block:
        height, width = (
            n if n > 0 else all for n, all in zip(kind.outer_block, shape, strict=True)
        )
        outer = height, width // scheme.group_width(columns)
        found |= {f"outer_{name}": (outer, None) for name in ("scales", "offsets") if name in found}
    return found


class Everything:
    def __init__(self, options):
        pass

    @hookimpl
    def bitlathe_write_config(self, plan):
        layers = {spec.name: asdict(scheme) for spec, scheme in plan.quantized}
        return {"quant_method": "everything", "layers": layers}

    @hookimpl
    def bitlathe_read_config(self, document):
        if document.get("quant_method") != "everything":
            return None
        rules = [{"pattern": k, "match": "name", **v} for k, v in document["layers"].items()]
        return Reading(Recipe(format="everything", rules=rules, quantize_unmatched=False))

    @hookimpl
    def bitlathe_describe_tensors(self, shape, scheme):
        specs = {"codes": TensorSpec(shape, torch.uint8)}
        for name, ((rows, groups), levels) in fields(shape, scheme).items():
            size = math.ceil(shape[0] / rows), math.ceil(scheme.groups(shape[1]) / groups)
            specs[name] = TensorSpec(size, torch.uint8 if levels else torch.float16)
        return specs

    @hookimpl
    def bitlathe_pack(self, weight):
        tensors = {"codes": weight.codes}
        for name, ((rows, groups), levels) in fields(weight.codes.shape, weight.scheme).items():
            values = getattr(weight.grid, name).float()
            if (outer := getattr(weight.grid, f"outer_{name}", None)) is not None:
                values = values / outer
            values = values[::rows, ::groups]
            table = torch.tensor(levels or (), dtype=torch.float32)
            tensors[name] = nearest_level(values, table).byte() if levels else values.half()
        return tensors

    @hookimpl
    def bitlathe_unpack(self, tensors, shape, scheme):
        grid = {}
        for name, ((rows, groups), levels) in fields(shape, scheme).items():
            values = torch.tensor(levels)[tensors[name].int()] if levels else tensors[name]
            values = values.float().repeat_interleave(rows, 0).repeat_interleave(groups, 1)
            grid[name] = values[: shape[0], : scheme.groups(shape[1])]
        for name in ("scales", "offsets"):
            if f"outer_{name}" in grid:
                grid[name] = grid[name] * grid[f"outer_{name}"]
        grid["zeros"] = grid["zeros"].byte()
        if levels := KINDS[scheme.number_type].levels:
            grid["levels"] = torch.tensor(levels)
        return QuantizedWeight(tensors["codes"], Grid(**grid), scheme)
