"""Declare a plan's layers so that every reader of the format sees the same thing."""

import re
from collections.abc import Iterable
from typing import Any

from bitlathe.contracts import LayerSpec, Plan, Scheme
from bitlathe.errors import RecipeError
from bitlathe_serving import rules

_OR_WITHIN = r"(?:\..*)?"


def write_config(plan: Plan, checkpoint_format: str) -> dict[str, Any]:
    if len({block.rpartition(".")[0] for block in plan.layout.blocks}) > 1:
        raise RecipeError(
            "The format auto_gptq declares one list of blocks, and this model has an encoder and "
            "a decoder: use --format auto_round."
        )
    # vLLM goes by the stored names, and transformers by its own.
    names = (
        name for spec, _ in plan.quantized if spec.block for name in (spec.name, spec.disk_name)
    )
    inside = [re.sub(r"^.*?\.\d+\.", "", name) for name in names]
    head = [plan.layout.head] if plan.quantizes_head else []
    config = {
        "quant_method": "gptq",
        **scheme_fields(plan.main_scheme),
        # Static act-order leaves no trace in the tensors, and vLLM refuses `true`.
        "desc_act": plan.regroups,
        "checkpoint_format": checkpoint_format,
        "lm_head": plan.quantizes_head,
        "block_name_to_quantize": plan.layout.block_lists[0],
        "modules_in_block_to_quantize": [[*dict.fromkeys(inside), *head]],
    }
    return config | {"dynamic": dynamic} if (dynamic := _dynamic_rules(plan)) else config


def scheme_fields(scheme: Scheme) -> dict[str, Any]:
    return {"bits": scheme.bits, "group_size": scheme.group_size, "sym": scheme.symmetric}


def relative_name(spec: LayerSpec) -> str:
    return spec.name.removeprefix(f"{spec.block}.")


def _dynamic_rules(plan: Plan) -> dict[str, Any]:
    main, conflicts, blocks = plan.main_scheme, plan.fused_conflicts, plan.layout.block_lists[0]
    floats: dict[str, Any] = {
        f"-:{_exactly([name], _OR_WITHIN)}": {} for name in plan.layout.unloaded_modules
    }
    overrides = {}
    for layer in plan.layers:
        spec = layer.spec
        if spec.name == plan.layout.head:
            if layer.scheme:
                overrides[f"+:{_exactly(spec.spellings)}"] = scheme_fields(layer.scheme)
        elif not spec.block:
            floats[f"-:{_component(spec.name, blocks)}"] = {}
        elif layer.scheme != main:
            pattern = _pattern(
                spec, whole_set=bool(spec.fused_into) and spec.fused_into not in conflicts
            )
            if layer.scheme:
                overrides[f"+:{pattern}"] = scheme_fields(layer.scheme)
            else:
                floats[f"-:{pattern}"] = {}
    return floats | overrides


def _pattern(spec: LayerSpec, whole_set: bool) -> str:
    """vLLM matches its own names, in which a fused set is one module."""
    if not (whole_set and spec.fused_into):
        return _exactly(spec.spellings)
    if spec.name.startswith(f"{spec.fused_into}."):
        depth = spec.name.count(".") - spec.fused_into.count(".")
        return _exactly((name.rsplit(".", depth)[0] for name in spec.spellings), _OR_WITHIN)
    return _exactly([*spec.spellings, *rules.fused_names(spec)])


def _exactly(names: Iterable[str], tail: str = "") -> str:
    # Anchored at both ends, a search, a match and a full match all agree.
    choices = "|".join(re.escape(name) for name in dict.fromkeys(names))
    return rf"^(?:language_model\.)?(?:{choices}){tail}$"


def _component(name: str, blocks: str) -> str:
    """The whole tower or projector that a layer is in, under whatever prefix."""
    parts = name.split(".")
    own = next(n for n in range(1, len(parts) + 1) if parts[:n] != blocks.split(".")[:n])
    if parts[own - 1] in blocks.split("."):
        return _exactly([".".join(parts[:own])], _OR_WITHIN)
    return rf"^(?:.*\.)?{re.escape(parts[own - 1])}(?:\..*)?$"
