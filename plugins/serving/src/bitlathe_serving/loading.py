"""How transformers loads a quantized checkpoint, and how to stop a load that would be wrong."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

from bitlathe.contracts import Plan, Runtime
from bitlathe_serving import rules

__all__ = [
    "INSTALL",
    "Fault",
    "auto_round_fault",
    "converted_parameter",
    "has_plain_experts",
    "loud",
    "runtime",
    "silent",
    "through_auto_round",
    "use_auto_round",
    "weight_reading_fault",
    "with_stop",
]

INSTALL = "  # pip install "
"""In a usage line, it stands between the call and the packages."""
# It names the weights' file. Only transformers reads it, and quotes any other text in an error.
_STOP_KEY = "transformers_weights"
# auto-round swaps in its own blocks of experts for these families, with a Linear as the router.
_ROUTERS_MADE_LINEAR = {"Qwen3MoeTopKRouter", "Qwen3NextTopKRouter"}
# The layers whose `weight` a family's own forward pass reads.
_WEIGHTS_READ = {"ergo": ("self_attn.o_proj",), "rwkv": ("attention.output", "feed_forward.value")}
_OVERFLOWS_FLOAT16 = {"gemma3_text", "gemma3n_text"}
_NEEDS_FLOAT32 = {"xlstm"}


@dataclass(frozen=True)
class Fault:
    """Why transformers does not run a checkpoint."""

    reason: str
    is_silent: bool
    """Whether the load may succeed all the same, with wrong or random weights."""


def loud(reason: str | None) -> Fault | None:
    return Fault(reason, is_silent=False) if reason else None


def silent(reason: str | None) -> Fault | None:
    return Fault(reason, is_silent=True) if reason else None


def with_stop(model_config: Mapping[str, Any], fault: Fault | None) -> dict[str, Any]:
    """The contents of config.json, on which transformers raises if it would be wrong in silence."""
    config = {key: value for key, value in model_config.items() if key != _STOP_KEY}
    if fault and fault.is_silent:
        config[_STOP_KEY] = (
            f"transformers would load this checkpoint wrongly, so {_STOP_KEY} in config.json "
            f"stops it: {fault.reason}."
        )
    return config


def runtime(plan: Plan, fault: Fault | None, packages: str, *arguments: str) -> Runtime:
    """`arguments` are further keyword arguments of `from_pretrained`, as code."""
    listed = ", ".join(["{folder}", "device_map='auto'", *arguments])
    usage = f"{_auto_class(plan)}.from_pretrained({listed}){INSTALL}{packages}"
    return Runtime("transformers", fault.reason if fault else None, usage)


def through_auto_round(plan: Plan, fault: Fault | None, packages: str, *arguments: str) -> Runtime:
    """auto-round turns a float32 model into float16, which some families overflow."""
    if plan.layout.model.config.get_text_config().model_type in _OVERFLOWS_FLOAT16:
        arguments = ("dtype='bfloat16'", *arguments)
    return runtime(plan, fault, packages, *arguments)


def _auto_class(plan: Plan) -> str:
    if plan.layout.task:
        return plan.layout.task.auto_class
    config, with_images = plan.layout.model.config, "AutoModelForImageTextToText"
    is_known = config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    is_offered = is_known or with_images in getattr(config, "auto_map", ())
    has_tower = hasattr(config, "vision_config")
    return with_images if has_tower and is_offered else "AutoModelForCausalLM"


def has_plain_experts(plan: Plan, quant_method: str) -> bool:
    """Whether, for this format, transformers rebuilds the experts from ordinary Linear layers."""
    holders = {layer.spec.fused_into or "" for layer in plan.layers if layer.spec.is_expert}
    kinds = {type(plan.layout.model.get_submodule(name)).__name__ for name in holders}
    patches = [MODULES_TO_PATCH_FOR_QUANTIZATION.get(kind, {}) for kind in kinds]
    return any(quant_method in patch.get("quantization_methods", ()) for patch in patches)


def converted_parameter(plan: Plan) -> str | None:
    """One in the blocks, and no expert, that transformers builds from other stored tensors."""
    layout = plan.layout
    uses = Counter(key for keys in layout.sources.values() for key in keys)
    blocks = tuple(f"{block}." for block in layout.blocks)
    for name, keys in layout.sources.items():
        if not name.startswith(blocks) or ".experts." in name:
            continue
        layer = layout.layers.get(name.removesuffix(".weight"))
        is_reshaped = layer and layer.kind == "Linear" and not layer.source_name
        if keys[1:] or uses[keys[0]] > 1 or is_reshaped:
            return name
    return None


def weight_reading_fault(plan: Plan) -> Fault | None:
    """For the libraries whose packed layers have no `weight`."""
    endings = _WEIGHTS_READ.get(plan.layout.model.config.model_type, ())
    if any(spec.name.endswith(endings) for spec, _ in plan.quantized):
        flags = " ".join(f"--ignore {ending}" for ending in endings)
        return loud(f"this model's code reads the weight of a packed layer; use {flags}")
    return None


def auto_round_fault(plan: Plan) -> Fault | None:
    """What auto-round gets wrong in any packing."""
    kinds = {spec.kind for spec, _ in plan.quantized}
    if odd := kinds - {"Linear", "Conv1D", *_ROUTERS_MADE_LINEAR}:
        return silent(f"auto-round does not replace layers of class {min(odd)}")
    if fault := rules.own_experts_fault(plan):
        return silent(fault)
    if name := converted_parameter(plan):
        return silent(f"auto-round does not build {name} from the stored tensors")
    if name := _unset_buffer(plan):
        advice = "" if "Conv1D" in kinds else "; use --format compressed_tensors"
        return silent(f"auto-round leaves the buffer {name} unset{advice}")
    if plan.layout.model.config.model_type in _NEEDS_FLOAT32:
        return loud("auto-round forces 16 bits, in which this model fails; use --format auto_gptq")
    return weight_reading_fault(plan)


def _unset_buffer(plan: Plan) -> str | None:
    """auto-round marks each packed layer's parent as set up, though its buffers are not yet."""
    parents = (spec.name.rpartition(".")[0] for spec, _ in plan.quantized if not spec.is_expert)
    for parent in dict.fromkeys(parents):
        module = plan.layout.model.get_submodule(parent)
        for name, _ in module.named_buffers(recurse=False):
            if name in module._non_persistent_buffers_set:
                return f"{parent}.{name}"
    return None


def use_auto_round(plan: Plan) -> str:
    """The advice to end a reason with, if that format would load."""
    is_plain = all(scheme.number_type == "int" for scheme in plan.schemes)
    if plan.recipe.activations or not is_plain or auto_round_fault(plan):
        return ""
    fits = all(scheme.bits in (2, 3, 4, 8) for scheme in plan.schemes)
    return "; use --format auto_round" + ("" if fits else " with --bits 2, 3, 4 or 8")
