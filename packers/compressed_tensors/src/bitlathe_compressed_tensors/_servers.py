"""Which schemes vLLM and SGLang have kernels for. The cards were read from their source."""

from dataclasses import dataclass, replace

import torch

from bitlathe.contracts import Plan, PlannedLayer, Scheme
from bitlathe.manifest import ALL_ROWS, WHOLE_ROW
from bitlathe_compressed_tensors._types import FP8_SCALED, NUMBER_TYPES, PRESETS
from bitlathe_serving import rules

_TURING, _AMPERE, _BLACKWELL = "Turing (T4)", "Ampere (A100)", "Blackwell (B200)"
_ADA = "Ada (L4; also H100 and newer)"
_W4AFP8 = Scheme(4, 128, inputs=PRESETS["W4AFP8"].inputs)
_W4AFP8_AS_SERVED = replace(_W4AFP8, number_type=FP8_SCALED.name)


@dataclass(frozen=True)
class Kernel:
    natively: str | None
    """The cards that multiply in the low precision, with the inputs rounded too."""
    as_weights: str | None = None
    """The older cards, which keep the weights small and multiply in 16 bits."""
    serves_experts: bool = True

    def __str__(self) -> str:
        ways = {"natively": self.natively, "with 16-bit inputs": self.as_weights}
        return ", ".join(f"{way} {cards}" for way, cards in ways.items() if cards)


def _since(natively: str | None, as_weights: str | None = None, experts: bool = True) -> Kernel:
    return Kernel(natively and f"from {natively}", as_weights and f"from {as_weights}", experts)


VLLM = {
    "integers": _since(None, _TURING),
    "W8A8": _since(_TURING),
    "integers with integer inputs": _since(_TURING, experts=False),
    "W4AFP8": Kernel("on Hopper (H100) alone"),
    "FP8": _since(_ADA, _TURING),
    "FP8A16": _since(None, _TURING, experts=False),
    "FP8 in blocks": _since(_ADA, _TURING),
    "FP8A16 in blocks": _since(None, _TURING, experts=False),
    "NVFP4": _since(_BLACKWELL, _TURING),
    "NVFP4A16": _since(None, _TURING),
    "MXFP4": _since(_BLACKWELL, _AMPERE),
    "MXFP8": _since(_BLACKWELL, _TURING),
    # It pays no heed to the lack of input_activations.
    "MXFP4A16": Kernel(f"from {_BLACKWELL}, with the inputs rounded", f"from {_AMPERE}"),
    "MXFP8A16": Kernel(f"from {_BLACKWELL}, with the inputs rounded", f"from {_TURING}"),
    "MXFP4 with FP8 inputs": _since(_BLACKWELL),
}
SGLANG = {
    "integers": _since(None, _AMPERE),
    "W8A8": _since(_AMPERE, experts=False),
    "FP8": _since(_ADA, _AMPERE),
    "FP8A16": _since(None, _AMPERE, experts=False),
    "FP8 in blocks": _since(_ADA),
    "NVFP4": _since(_BLACKWELL, _AMPERE),
    "NVFP4A16": _since(None, _AMPERE),
    "MXFP4": _since(None, _AMPERE, experts=False),
    "MXFP4A16": _since(None, _AMPERE, experts=False),
    "MXFP8": _since(_BLACKWELL, experts=False),
}
# Each family has code of its own in a server. The tests have the server load these.
VLLM_PACKS_EMBEDDINGS = {
    *("apertus", "arcee", "exaone4", "gemma3_text", "gemma4_text", "glm4", "gpt_neox", "granite"),
    *("llama", "llama4_text", "ministral3", "mistral", "nemotron_h", "olmo2", "olmo3", "phi"),
    *("phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "seed_oss", "smollm3", "starcoder2"),
}
SGLANG_READS_CACHE_SCALES = {
    *("apertus", "arcee", "cohere2", "gemma3_text", "gemma4_text", "llama", "ministral3"),
    *("mistral", "phi3"),
}


def with_served_scales(layer: PlannedLayer) -> PlannedLayer:
    """Only the choice of scales differs: the layer is stored, and read back, as plain integers."""
    return replace(layer, scheme=_W4AFP8_AS_SERVED) if layer.scheme == _W4AFP8 else layer


def kernel_name(scheme: Scheme) -> str | None:
    """The key of the tables above, or None if no server has a kernel for the scheme."""
    weights, inputs = scheme.number_type, scheme.inputs
    if weights.startswith("int"):
        return _integer_kernel(scheme)
    if weights == "fp8_group":
        return None
    element = weights.partition("_")[0]
    blocks = " in blocks" if NUMBER_TYPES[weights].rows_per_scale > 1 else ""
    if inputs is None:
        return f"{element.upper()}A16{blocks}"
    if inputs.number_type == element:
        return f"{element.upper()}{blocks}"
    has_fp8_inputs = inputs.number_type.endswith("fp8") and not inputs.static
    return "MXFP4 with FP8 inputs" if element == "mxfp4" and has_fp8_inputs else None


def _integer_kernel(scheme: Scheme) -> str | None:
    inputs, rows = scheme.inputs, NUMBER_TYPES[scheme.number_type].rows_per_scale
    if inputs is None:
        return "integers" if rows == 1 else None
    if inputs.number_type != "int":
        return "W4AFP8" if scheme in (_W4AFP8, _W4AFP8_AS_SERVED) else None
    if scheme.bits == inputs.bits == 8 and scheme.group_size == WHOLE_ROW:
        is_known = inputs.per == ("tensor" if inputs.static else "token")
        return "W8A8" if is_known and scheme.symmetric and rows in (1, ALL_ROWS) else None
    is_known = inputs.per in ("token", "group") and inputs.symmetric and inputs.bits in (4, 8)
    return "integers with integer inputs" if is_known and rows == 1 else None


def server_fault(plan: Plan, kernels: dict[str, Kernel]) -> str | None:
    for scheme in plan.schemes:
        if kernel_name(scheme) not in kernels:
            return f"it has no kernel for {scheme}"
    for scheme in dict.fromkeys(scheme for spec, scheme in plan.quantized if spec.is_expert):
        if not (kernels[kernel_name(scheme) or ""].serves_experts and _scales_agree(scheme)):
            return f"it has no kernel for experts in {scheme}"
    for spec, scheme in plan.quantized:
        height = NUMBER_TYPES[scheme.number_type].rows_per_scale
        if spec.fused_into and height > 1 and spec.shape[0] % height:
            return (
                f"it fuses {spec.name}, whose {spec.shape[0]} rows do not fill blocks of {height}; "
                "use --scheme FP8_DYNAMIC"
            )
    integers = [scheme for scheme in plan.schemes if scheme.number_type in ("int", FP8_SCALED.name)]
    return rules.layer_fault(plan) or rules.group_size_fault(integers)


def _scales_agree(scheme: Scheme) -> bool:
    """Experts at 8 bits have one scale on both sides, or one for each row and each token."""
    kernel = kernel_name(scheme)
    if kernel not in ("FP8", "FP8 in blocks", "W8A8") or not scheme.inputs:
        return True
    if kernel == "W8A8" and scheme.inputs.static:
        return False
    rows = NUMBER_TYPES[scheme.number_type].rows_per_scale
    return scheme.inputs.per == {ALL_ROWS: "tensor", 1: "token"}.get(rows, "group")


def vllm_fault(plan: Plan) -> str | None:
    if fault := server_fault(plan, VLLM) or _embedding_fault(plan) or _w4afp8_fault(plan):
        return fault
    layers = (plan.layout.layers[rotation.layer] for rotation in plan.layout.rotations)
    return "it does not rotate beside a layer with a bias" if any(k.bias for k in layers) else None


def _embedding_fault(plan: Plan) -> str | None:
    if not (scheme := plan.embedding_scheme):
        return None
    if plan.layout.is_tied:
        return "it cannot take logits from packed embeddings, to which this output layer is tied"
    if _family(plan) not in VLLM_PACKS_EMBEDDINGS:
        return f"it is not known to load packed embeddings for {_family(plan)}"
    if scheme.number_type != "int" or not scheme.symmetric or scheme.bits not in (2, 4, 8):
        return "it takes packed embeddings only as symmetric integers of 2, 4 or 8 bits"
    return None


def _w4afp8_fault(plan: Plan) -> str | None:
    schemes = [scheme for scheme in plan.schemes if kernel_name(scheme) == "W4AFP8"]
    if fault := rules.marlin_fault(plan, schemes, tiles=[(128, 128)]):
        return fault
    for spec, scheme in plan.quantized:
        if spec.is_expert and scheme in schemes and any(side % 256 for side in spec.shape):
            return f"its W4AFP8 kernel needs experts in multiples of 256 x 256, unlike {spec.name}"
    # It serves a float32 model in bfloat16 by itself.
    if schemes and plan.limits.scale_dtype == torch.float16:
        return "its W4AFP8 kernel takes no float16, so serve this model with --dtype bfloat16"
    return None


def sglang_fault(plan: Plan) -> str | None:
    if fault := server_fault(plan, SGLANG):
        return fault
    if plan.embedding_scheme:
        return "it does not load packed embeddings"
    if plan.layout.rotations:
        return "it does not apply rotations at run time"
    if plan.recipe.kv_cache and _family(plan) not in SGLANG_READS_CACHE_SCALES:
        return f"it is not known to load a KV cache's scales for {_family(plan)}"
    if any(scheme.bits not in (4, 8) for scheme in plan.schemes):
        return "it loads this format only at 4 or 8 bits"
    if any(spec.is_expert and not scheme.symmetric for spec, scheme in plan.quantized):
        return "it needs symmetric experts"
    integers = [scheme for scheme in plan.schemes if kernel_name(scheme) == "integers"]
    # In this format it pads the outputs to a multiple of 64.
    shapes = rules.marlin_fault(plan, integers, tiles=[(1, 128), (128, 64)])
    return rules.sglang_expert_fault(plan, keeps_names=True) or shapes


def _family(plan: Plan) -> str:
    return plan.layout.model.config.get_text_config().model_type


def cards(plan: Plan, kernels: dict[str, Kernel]) -> tuple[str, ...]:
    names = dict.fromkeys(map(kernel_name, plan.schemes))
    return tuple(f"{name} {kernels[name]}" for name in names if name in kernels)
