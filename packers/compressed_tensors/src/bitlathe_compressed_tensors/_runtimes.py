"""Say who will load a planned checkpoint, and how they will run it."""

from dataclasses import replace

import torch

from bitlathe.contracts import Plan, Runtime, Scheme
from bitlathe_compressed_tensors._config import (
    IN_WORDS,
    QUANT_METHOD,
    expert_schemes,
    storage_format,
)
from bitlathe_compressed_tensors._servers import SGLANG, VLLM, cards, sglang_fault, vllm_fault
from bitlathe_compressed_tensors._types import NUMBER_TYPES, is_mx
from bitlathe_serving import loading, rules
from bitlathe_serving.loading import Fault, loud, silent, use_auto_round

# compressed-tensors finds the attention modules by these children.
_CACHE_PROJECTIONS = ("k_proj", "v_proj", "qkv_proj", "kv_b_proj")
_FAILS_TO_SPLIT = {"hrm_text"}


def check_runtimes(plan: Plan) -> list[Runtime]:
    fault = _format_fault(plan)
    everyone = fault.reason if fault else None
    vllm = rules.vllm(everyone or vllm_fault(plan))
    sglang = rules.sglang(everyone or sglang_fault(plan))
    vllm_remarks, sglang_remarks = cards(plan, VLLM), cards(plan, SGLANG)
    if plan.recipe.kv_cache and plan.recipe.kv_cache.per == "head":
        vllm_remarks += ("a KV cache's scales by head need FlashAttention 3, as on Hopper (H100)",)
        sglang_remarks += ("it does not use a KV cache's scales by head",)
    return [
        _transformers(plan),
        replace(vllm, remarks=vllm_remarks),
        replace(sglang, remarks=sglang_remarks),
    ]


def _format_fault(plan: Plan) -> Fault | None:
    """What no runtime takes."""
    if any(spec.kind == "Conv1D" for spec, _ in plan.quantized):
        return silent(f"compressed-tensors does not handle Conv1D layers{use_auto_round(plan)}")
    return loud("compressed-tensors no longer accepts dynamic act-order") if plan.regroups else None


def _transformers(plan: Plan) -> Runtime:
    remarks, arguments = [], []
    if plan.layout.task and not plan.layout.head:
        remarks.append(f"sentence-transformers cannot run this format{use_auto_round(plan)}")
    if plan.recipe.activations:
        remarks.append("it multiplies in 16 bits, and only simulates the rounding of activations")
    rounds_experts = any(spec.is_expert and scheme.inputs for spec, scheme in plan.quantized)
    if rounds_experts and not loading.has_plain_experts(plan, QUANT_METHOD):
        remarks.append("it leaves the experts' inputs in float")
    attentions = map(plan.layout.model.get_submodule, plan.layout.attentions)
    if plan.recipe.kv_cache and not all(map(_is_known_attention, attentions)):
        remarks.append("it does not find this model's attention, and leaves the KV cache in float")
    kinds = {scheme.number_type for scheme in plan.schemes}
    if any(is_mx(k) or k == "nvfp4" for k in kinds) and plan.limits.scale_dtype != torch.bfloat16:
        remarks.append("it decodes these weights to bfloat16, so load the model in that type")
        arguments.append("dtype='bfloat16'")
    # `device_map` needs accelerate, which compressed-tensors does not bring with it.
    packages, fault = "compressed-tensors accelerate", transformers_fault(plan)
    runtime = loading.runtime(plan, fault, packages, *arguments)
    return runtime if fault else replace(runtime, remarks=tuple(remarks))


def _is_known_attention(module: torch.nn.Module) -> bool:
    return any(hasattr(module, name) for name in _CACHE_PROJECTIONS)


def transformers_fault(plan: Plan) -> Fault | None:
    if fault := _format_fault(plan):
        return fault
    if plan.layout.rotations:
        return silent("it ignores rotations at run time")
    if any(spec.float_reason and spec.kind != "Linear" for spec, _ in plan.quantized):
        return silent("it does not load a packed router")
    if plan.embedding_scheme:
        return loud("it fails on packed embeddings")
    # The other storages keep their codes under the name `weight`.
    packed = [spec for spec, scheme in plan.quantized if storage_format(scheme).endswith(IN_WORDS)]
    if reason := rules.setup_fault(plan, packed):
        return loud(reason + use_auto_round(plan))
    if fault := _expert_fault(plan):
        return fault
    return _conversion_fault(plan)


def _conversion_fault(plan: Plan) -> Fault | None:
    """It takes any tensors that it joins for packed ones. Splitting one mostly works."""
    if not (plan.quantized and (name := loading.converted_parameter(plan))):
        return None
    if plan.layout.sources[name][1:] or plan.layout.model.config.model_type in _FAILS_TO_SPLIT:
        return loud(f"in this format it cannot build {name} from the stored tensors")
    return None


def _expert_fault(plan: Plan) -> Fault | None:
    schemes = expert_schemes(plan)
    if loading.has_plain_experts(plan, QUANT_METHOD):
        return silent("it finds these experts only if they are packed") if None in schemes else None
    if not any(schemes):
        merged = any(layer.spec.is_expert and layer.spec.source_name for layer in plan.layers)
        is_lost = merged and plan.quantized
        # transformers 5.21 only warns of them.
        return silent("it cannot merge float experts in this format") if is_lost else None
    if reason := rules.own_experts_fault(plan):
        return silent(reason)
    if any(spec.is_expert and not spec.source_name for spec, _ in plan.quantized):
        reason = "it cannot merge packed experts of a model stored fused"
        return silent(reason + use_auto_round(plan))
    scheme = schemes.pop()
    if schemes or not (scheme and scheme.symmetric):
        return silent("it needs one symmetric scheme for all experts")
    if scheme.number_type == "nvfp4":
        return silent("it drops the global scale of NVFP4 experts")
    if scheme.number_type == "mxfp8":
        return silent("it cannot decode MXFP8 experts")
    if scheme.number_type.startswith("fp8") and not _scales_broadcast(plan, scheme):
        return silent("it cannot decode FP8 experts in groups or blocks")
    if scheme.number_type.startswith("int") and storage_format(scheme) != IN_WORDS:
        return silent("it cannot decode int8 experts")
    return None


def _scales_broadcast(plan: Plan, scheme: Scheme) -> bool:
    """transformers simply multiplies an FP8 expert by its scales."""
    height = NUMBER_TYPES[scheme.number_type].rows_per_scale
    shapes = {spec.shape for spec, _ in plan.quantized if spec.is_expert}
    return all(scheme.groups(columns) == 1 and not 1 < height < rows for rows, columns in shapes)
