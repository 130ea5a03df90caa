"""Say who will load a planned checkpoint, and how they will run it."""

from dataclasses import replace

import torch

from bitlathe.contracts import Plan, Runtime, Scheme
from bitlathe_compressed_tensors._config import IN_WORDS, expert_schemes, storage_format
from bitlathe_compressed_tensors._servers import SGLANG, VLLM, cards, kernel_name, server_fault
from bitlathe_compressed_tensors._types import NUMBER_TYPES, is_mx
from bitlathe_serving import rules

# compressed-tensors finds the attention modules by these children.
_CACHE_PROJECTIONS = ("k_proj", "v_proj", "qkv_proj", "kv_b_proj")


def check_runtimes(plan: Plan) -> list[Runtime]:
    everyone = None
    if any(spec.kind == "Conv1D" for spec, _ in plan.quantized):
        everyone = f"compressed-tensors does not handle Conv1D layers{_use_auto_round(plan)}"
    elif plan.regroups:
        everyone = "compressed-tensors no longer accepts dynamic act-order"
    vllm = rules.vllm(everyone or server_fault(plan, VLLM) or _vllm_fault(plan))
    sglang = rules.sglang(everyone or server_fault(plan, SGLANG) or _sglang_fault(plan))
    return [
        _transformers(plan, everyone or _transformers_fault(plan)),
        replace(vllm, remarks=cards(plan, VLLM)),
        replace(sglang, remarks=cards(plan, SGLANG) + _sglang_remarks(plan)),
    ]


def _vllm_fault(plan: Plan) -> str | None:
    if (scheme := plan.embedding_scheme) and plan.layout.is_tied:
        return "it cannot take logits from packed embeddings, to which this output layer is tied"
    if scheme and scheme.number_type != "int":
        return "it takes packed embeddings only as integers"
    layers = (plan.layout.layers[rotation.layer] for rotation in plan.layout.rotations)
    return "it does not rotate beside a layer with a bias" if any(k.bias for k in layers) else None


def _sglang_fault(plan: Plan) -> str | None:
    if plan.embedding_scheme:
        return "it does not load packed embeddings"
    if plan.layout.rotations:
        return "it does not apply rotations at run time"
    if any(scheme.bits not in (4, 8) for scheme in plan.schemes):
        return "it loads this format only at 4 or 8 bits"
    if any(scheme and not scheme.symmetric for scheme in expert_schemes(plan)):
        return "it needs symmetric experts"
    integers = [scheme for scheme in plan.schemes if kernel_name(scheme) == "integers"]
    # In this format it pads the outputs to a multiple of 64.
    shapes = rules.marlin_fault(plan, integers, tiles=[(1, 128), (128, 64)])
    return rules.sglang_expert_fault(plan, keeps_names=True) or shapes


def _sglang_remarks(plan: Plan) -> tuple[str, ...]:
    cached = plan.recipe.kv_cache
    return ("it does not use a KV cache's scales by head",) * bool(cached and cached.per == "head")


def _use_auto_round(plan: Plan) -> str:
    if plan.recipe.activations or any(scheme.number_type != "int" for scheme in plan.schemes):
        return ""
    fits = all(scheme.bits in (2, 3, 4, 8) for scheme in plan.schemes)
    return "; use --format auto_round" + ("" if fits else " with --bits 2, 3, 4 or 8")


def _transformers(plan: Plan, refusal: str | None) -> Runtime:
    # `device_map` needs accelerate, which compressed-tensors does not bring with it.
    runtime = Runtime.transformers(plan, refusal, "compressed-tensors accelerate")
    remarks = []
    if plan.layout.task and not plan.layout.head:
        remarks.append(f"sentence-transformers cannot run this format{_use_auto_round(plan)}")
    if plan.recipe.activations:
        remarks.append("it multiplies in 16 bits, and only simulates the rounding of activations")
    if any(spec.is_expert and scheme.inputs for spec, scheme in plan.quantized):
        remarks.append("it leaves the experts' inputs in float")
    attentions = map(plan.layout.model.get_submodule, plan.layout.attentions)
    if plan.recipe.kv_cache and not all(map(_is_known_attention, attentions)):
        remarks.append("it does not find this model's attention, and leaves the KV cache in float")
    kinds = {scheme.number_type for scheme in plan.schemes}
    if any(is_mx(k) or k == "nvfp4" for k in kinds) and plan.limits.scale_dtype != torch.bfloat16:
        remarks.append("it decodes these weights to bfloat16, so load the model in that type")
        usage = runtime.usage.replace("device_map=", "dtype='bfloat16', device_map=")
        runtime = replace(runtime, usage=usage)
    return replace(runtime, remarks=tuple(remarks))


def _is_known_attention(module: torch.nn.Module) -> bool:
    return any(hasattr(module, name) for name in _CACHE_PROJECTIONS)


def _transformers_fault(plan: Plan) -> str | None:
    schemes = expert_schemes(plan)
    if plan.layout.rotations:
        return "it ignores rotations at run time, and silently gives wrong logits"
    if plan.embedding_scheme:
        return "it fails on packed embeddings"
    if fault := rules.setup_fault(plan):
        return fault + _use_auto_round(plan)
    if any(spec.float_reason and spec.kind != "Linear" for spec, _ in plan.quantized):
        return "it does not load a packed router"
    if not any(schemes):
        merged = any(layer.spec.is_expert and layer.spec.source_name for layer in plan.layers)
        return "it cannot merge float experts in this format" if merged and plan.quantized else None
    if fault := rules.own_experts_fault(plan):
        return fault
    if any(spec.is_expert and not spec.source_name for spec, _ in plan.quantized):
        return (
            "it cannot merge packed experts of a model stored fused, and leaves them random"
            + _use_auto_round(plan)
        )
    scheme = schemes.pop()
    if schemes or not (scheme and scheme.symmetric):
        return "it needs one symmetric scheme for all experts"
    if scheme.number_type == "nvfp4":
        return "it drops the global scale of NVFP4 experts, and silently gives wrong logits"
    if scheme.number_type == "mxfp8":
        return "it cannot decode MXFP8 experts"
    if scheme.number_type.startswith("fp8") and not _scales_broadcast(plan, scheme):
        return "it cannot decode FP8 experts in groups or blocks"
    if scheme.number_type.startswith("int") and storage_format(scheme) != IN_WORDS:
        return "it cannot decode int8 experts"
    return None


def _scales_broadcast(plan: Plan, scheme: Scheme) -> bool:
    """transformers simply multiplies an FP8 expert by its scales."""
    height = NUMBER_TYPES[scheme.number_type].rows_per_scale
    shapes = {spec.shape for spec, _ in plan.quantized if spec.is_expert}
    return all(scheme.groups(columns) == 1 and not 1 < height < rows for rows, columns in shapes)
