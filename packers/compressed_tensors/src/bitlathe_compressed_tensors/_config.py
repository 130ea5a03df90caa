"""Declare a plan's layers."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import nn

from bitlathe.contracts import Plan, Scheme
from bitlathe.errors import RecipeError
from bitlathe.manifest import WHOLE_ROW, Activations
from bitlathe_compressed_tensors._arguments import (
    activation_arguments,
    is_declarable,
    weight_arguments,
)
from bitlathe_compressed_tensors._rotations import write_transforms
from bitlathe_compressed_tensors._types import KV_CACHES, small_float
from bitlathe_serving import rules

QUANT_METHOD = "compressed-tensors"
IN_WORDS = "pack-quantized"
MIXED = "mixed-precision"
_OWN_FORMATS = {
    "nvfp4": "nvfp4-pack-quantized",
    "mxfp4": "mxfp4-pack-quantized",
    "mxfp8": "mxfp8-quantized",
}


def write_config(plan: Plan) -> dict[str, Any]:
    _require_declarable(plan)
    targets, ignore = _targets(plan)
    formats = {storage_format(scheme) for scheme in targets} or {"dense"}
    groups = [_group(scheme, names) for scheme, names in targets.items()]
    # Where a group names no format, transformers guesses one from its activations.
    if formats != {IN_WORDS} or any(scheme.inputs for scheme in targets):
        for group, scheme in zip(groups, targets, strict=True):
            group["format"] = storage_format(scheme)
    config = {
        "quant_method": QUANT_METHOD,
        "format": formats.pop() if len(formats) == 1 else MIXED,
        "quantization_status": "compressed",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": ignore,
    }
    if cached := plan.recipe.kv_cache:
        config["kv_cache_scheme"] = activation_arguments(cached)
    if plan.layout.rotations:
        config["transform_config"] = write_transforms(plan.layout)
    return config


def storage_format(scheme: Scheme) -> str:
    if small_float(scheme.number_type):
        return _OWN_FORMATS.get(scheme.number_type, "float-quantized")
    # Servers' int8 kernels take a byte for each weight. All their other kernels take words.
    has_int8_kernel = scheme.bits == 8 and scheme.group_size == WHOLE_ROW
    inputs = scheme.inputs and (scheme.inputs.number_type, scheme.inputs.bits)
    return "int-quantized" if has_int8_kernel and inputs == ("int", 8) else IN_WORDS


def is_in_words(scheme: Scheme, config: Mapping[str, Any]) -> bool:
    """Whether a checkpoint packs this scheme's integers. Other tools leave some a byte each."""
    if small_float(scheme.number_type):
        return False
    # A budget also asks about schemes that no group has yet.
    groups = (g for g in config.get("config_groups", {}).values() if _is_group_of(scheme, g))
    declared = next((group.get("format") or config.get("format") for group in groups), None)
    return (
        str(storage_format(scheme) if declared in (None, MIXED) else declared).lower() == IN_WORDS
    )


def _is_group_of(scheme: Scheme, group: Any) -> bool:
    def traits(arguments: Mapping[str, Any] | None) -> tuple[Any, ...]:
        own = arguments or {}
        return own.get("num_bits"), own.get("type"), max(own.get("group_size") or 0, 0)

    ours = _group(scheme, [])
    sections = "weights", "input_activations"
    return isinstance(group, dict) and all(
        traits(group.get(section)) == traits(ours.get(section)) for section in sections
    )


def expert_schemes(plan: Plan) -> set[Scheme | None]:
    return {layer.scheme for layer in plan.layers if layer.spec.is_expert}


def _targets(plan: Plan) -> tuple[dict[Scheme, list[str]], list[str]]:
    """Each scheme's targets, and the float layers. They are disjoint by name, because readers
    disagree about precedence."""
    main = plan.main_scheme if plan.quantized else None
    experts, conflicts = expert_schemes(plan), plan.fused_conflicts
    # transformers gives all experts the scheme of the first group that has a regex for them.
    by_regex = len(experts) == 1 and None not in experts
    targets: dict[Scheme, list[str]] = defaultdict(list)
    ignore = list(plan.layout.unloaded)
    if main is None:
        return {}, []
    for layer in plan.layers:
        if layer.scheme is None:
            ignore += layer.spec.spellings
        elif layer.spec.is_expert and by_regex:
            targets[layer.scheme].append(r"re:.*\.experts\.\d+\..*")
        elif layer.scheme != main or layer.spec.kind != "Linear" or not layer.spec.block:
            targets[layer.scheme] += layer.spec.spellings
            if layer.spec.fused_into not in conflicts:
                targets[layer.scheme] += rules.fused_names(layer.spec)
    if scheme := plan.embedding_scheme:
        # In some of vLLM's models the table has no name, so only its class can select it.
        targets[scheme].append("Embedding")
        ignore += _other_embeddings(plan)
    targets[main] = ["Linear", *targets.pop(main, [])]
    return targets, ignore


def _other_embeddings(plan: Plan) -> list[str]:
    layout = plan.layout
    tables = (name for name, own in layout.model.named_modules() if isinstance(own, nn.Embedding))
    others = [name for name in tables if name not in layout.layers]
    return list(dict.fromkeys([*others, *map(layout.disk_spelling, others)]))


def _group(scheme: Scheme, names: list[str]) -> dict[str, Any]:
    group = {"targets": list(dict.fromkeys(names)), "weights": weight_arguments(scheme)}
    if scheme.inputs:
        group["input_activations"] = activation_arguments(scheme.inputs)
    return group


def _require_declarable(plan: Plan) -> None:
    inputs: set[Activations] = {scheme.inputs for scheme in plan.schemes if scheme.inputs}
    for each in inputs:
        if each.per == "head" or not is_declarable(each):
            raise RecipeError(f"The format compressed_tensors cannot hold inputs as {each}.")
    cached = plan.recipe.kv_cache
    if cached and cached not in KV_CACHES.values():
        raise RecipeError(f"No server keeps a KV cache as {cached}: use --kv-cache fp8.")
    attentions = map(plan.layout.model.get_submodule, plan.layout.attentions)
    if cached and cached.per == "head" and any(hasattr(m, "kv_b_proj") for m in attentions):
        raise RecipeError("Latent attention caches no separate heads: use --kv-cache fp8.")
