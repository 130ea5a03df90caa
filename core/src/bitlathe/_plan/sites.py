"""List the places where a plan rounds activations, with the tensors that store their ranges."""

import re
from collections import defaultdict
from collections.abc import Mapping
from functools import cache

import torch

from bitlathe import hooks
from bitlathe._model.activations import Role, Site
from bitlathe._plugins.selection import Plugins
from bitlathe.contracts import LayerSpec, Plan, TensorSpec
from bitlathe.errors import RecipeError
from bitlathe.manifest import Activations


def list_sites(
    plan: Plan, stored_names: Mapping[LayerSpec, str], packer: Plugins
) -> dict[str, list[Site]]:
    """By block, or under the head's name. `stored_names` has the packed layers."""

    @cache
    def describe(role: Role, scheme: Activations, heads: int) -> dict[str, TensorSpec]:
        if not scheme.static:
            return {}
        ends = {"low": -torch.ones(heads), "high": torch.ones(heads)}
        tensors = packer.call(
            hooks.bitlathe_pack_range, **ends, role=role, scheme=scheme, limits=plan.limits
        )
        return {suffix: TensorSpec(tuple(t.shape), t.dtype) for suffix, t in tensors.items()}

    sites = defaultdict(list)
    for spec, scheme in plan.quantized:
        if scheme.inputs and spec in stored_names:
            tensors = describe("input", scheme.inputs, 1)
            pool = f"{_pool(spec)} as {scheme.inputs}"
            site = Site(spec.name, "input", scheme.inputs, pool, 1, stored_names[spec], tensors)
            sites[spec.block or spec.name].append(site)

    layout, cached = plan.layout, plan.recipe.kv_cache
    if cached is None:
        return dict(sites)
    if not layout.attentions:
        raise RecipeError(f"{plan.model} has no attention with a KV cache: leave --kv-cache out.")
    heads = _cached_heads(plan) if cached.per == "head" else 1
    roles: list[Role] = ["key", "value"]
    for module in layout.attentions:
        block = next(block for block in layout.blocks if module.startswith(f"{block}."))
        for role in roles:
            name, tensors = layout.disk_spelling(module), describe(role, cached, heads)
            pool = f"the {role}s of {module}"
            sites[block].append(Site(module, role, cached, pool, heads, name, tensors))
    return dict(sites)


def _pool(spec: LayerSpec) -> str:
    """Fused layers read one input, and a block's experts share one scale for each projection."""
    if spec.fused_into and spec.name.startswith(f"{spec.fused_into}."):
        return re.sub(r"\.\d+\.", ".", spec.name)
    return spec.fused_into or spec.name


def _cached_heads(plan: Plan) -> int:
    config = plan.layout.model.config.get_text_config()
    return getattr(config, "num_key_value_heads", None) or config.num_attention_heads
