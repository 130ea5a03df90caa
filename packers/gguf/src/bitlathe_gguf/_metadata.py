"""A model's shape in llama.cpp's keys, and back again as a transformers config."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import gguf
import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from bitlathe.contracts import Plan
from bitlathe.errors import ModelError, RecipeError
from bitlathe_gguf._architecture import (
    ARCHITECTURES,
    decoder_of,
    gemma_query_scalar,
    head_size,
    language_config,
    place_of,
)

# Each key, and the config's field for it. A model has those of them that its config has.
_COUNTS = {
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "vocab_size": "vocab_size",
}
_FLOATS = {
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_eps",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_FULL, _SLIDING = "full_attention", "sliding_attention"
# Where a file is silent, llama.cpp has these.
_ROPE_BASE = 10_000.0
_SLIDING_PERIODS = {"gemma2": 2, "gemma3": 6}


def require_supported(plan: Plan) -> None:
    if fault := _fault(plan):
        raise RecipeError(f"The format gguf cannot hold {fault}. Use another --format.")


def _fault(plan: Plan) -> str | None:
    layout, config = plan.layout, language_config(plan.layout)
    if not (architecture := ARCHITECTURES.get(config.model_type)):
        return f"the model type {config.model_type} (it has {', '.join(ARCHITECTURES)})"
    if layout.task:
        return "a model without an output layer for the next token"
    for key, allowed in architecture.needs.items():
        if (value := getattr(config, key, None)) not in allowed:
            return f"a {config.model_type} model whose {key} is {value}"
    if (rope := _rope(config)["rope_type"]) not in architecture.rope_types:
        return f"the RoPE scaling {rope}"
    if architecture.is_gemma and config.layer_types != _layer_types(config, _period(config)):
        return "sliding windows that do not recur regularly"
    if architecture.name == "gemma2" and not (
        config.attn_logit_softcapping and config.final_logit_softcapping
    ):
        return "a gemma2 model without soft caps"
    inside = (name for name in layout.layers if name.startswith(f"{decoder_of(layout)}."))
    unknown = [*layout.unloaded, *(name for name in inside if not place_of(name, layout))]
    return f"the extra tensor {unknown[0]}" if unknown else None


def remarks(config: Any) -> list[str]:
    """How llama.cpp runs this model unlike transformers."""
    if (length := context_length(config)) < config.max_position_embeddings:
        return [f"its context is cut to the sliding window of {length} tokens"]
    return []


def context_length(config: Any) -> int:
    """Apart from Gemma, llama.cpp slides no window, so it is exact only within the window."""
    window = getattr(config, "sliding_window", None)
    if not window or ARCHITECTURES[config.model_type].is_gemma:
        return config.max_position_embeddings
    return min(window, config.max_position_embeddings)


def describe_model(writer: gguf.GGUFWriter, config: Any) -> None:
    is_dense = not getattr(config, "num_local_experts", 0)
    for keys, add in ((_COUNTS, writer.add_uint32), (_FLOATS, writer.add_float32)):
        for key, field in keys.items():
            if (value := getattr(config, field, None)) and not (is_dense and "expert" in key):
                add(f"{writer.arch}.{key}", value)
    writer.add_context_length(context_length(config))
    shared = getattr(config, "shared_intermediate_size", None)
    writer.add_feed_forward_length(shared or config.intermediate_size)
    writer.add_key_length(head_size(config))
    writer.add_value_length(head_size(config))
    _describe_rope(writer, config)
    if writer.arch == "gptneox":
        writer.add_parallel_residual(config.use_parallel_residual)
    elif writer.arch == "phi3":
        writer.add_sliding_window(0)
    elif ARCHITECTURES[config.model_type].is_gemma:
        writer.add_sliding_window(config.sliding_window)
        writer.add_sliding_window_pattern(_period(config))
        writer.add_rope_freq_base_swa(_rope(config, _SLIDING)["rope_theta"])


def _describe_rope(writer: gguf.GGUFWriter, config: Any) -> None:
    rope = _rope(config)
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(int(head_size(config) * rope.get("partial_rotary_factor", 1)))
    if rope["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])
    elif rope["rope_type"] == "longrope":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
        writer.add_rope_scaling_attn_factors(ROPE_INIT_FUNCTIONS["longrope"](config, "cpu")[1])


def rope_tensors(config: Any) -> dict[str, Tensor]:
    """What a scaling divides each rotary frequency by."""
    rope = _rope(config)
    if rope["rope_type"] == "longrope":
        factors = {f"rope_factors_{kind}": rope[f"{kind}_factor"] for kind in ("long", "short")}
        return {name: torch.tensor(values).float() for name, values in factors.items()}
    if rope["rope_type"] != "llama3":
        return {}
    scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](config, "cpu")
    exponents = scaled.new_tensor(range(len(scaled))) / len(scaled)
    return {"rope_freqs": rope["rope_theta"] ** -exponents / scaled}


def _rope(config: Any, layer_type: str = _FULL) -> dict[str, Any]:
    return config.rope_parameters.get(layer_type, config.rope_parameters)


def _period(config: Any) -> int:
    return [*config.layer_types, _FULL].index(_FULL) + 1


def _layer_types(config: Any, period: int) -> list[str]:
    return [_SLIDING if (n + 1) % period else _FULL for n in range(config.num_hidden_layers)]


def read_config(reader: gguf.GGUFReader) -> dict[str, Any]:
    """The config.json of the model that llama.cpp would make of the file."""
    name = reader.fields["general.architecture"].contents()
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    keys = {
        key.removeprefix(f"{name}."): _uniform(key, field.contents())
        for key, field in reader.fields.items()
        if key.startswith(f"{name}.")
    }
    fields = {field: keys[key] for key, field in (_COUNTS | _FLOATS).items() if keys.get(key)}
    hidden, heads = fields["hidden_size"], fields["num_attention_heads"]
    fields |= {
        "model_type": _model_type(name, has_experts="num_local_experts" in fields),
        "vocab_size": int(tensors["token_embd.weight"].shape[1]),
        "intermediate_size": keys["feed_forward_length"],
        "num_key_value_heads": fields.get("num_key_value_heads", heads),
        "head_dim": keys.get("attention.key_length", hidden // heads),
        "max_position_embeddings": keys["context_length"],
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
        "use_parallel_residual": keys.get("use_parallel_residual", True),
        "norm_topk_prob": True,
        "dtype": "bfloat16",
    }
    for role in ("bos", "eos", "pad"):
        field = reader.fields.get(f"tokenizer.ggml.{role}_token_id")
        fields[f"{role}_token_id"] = field and field.contents()
    rope = _read_rope(keys, tensors, fields["head_dim"])
    fields["rope_parameters"] = rope
    if name in _SLIDING_PERIODS:
        fields |= _read_gemma(name, keys, SimpleNamespace(**fields), rope)
    elif name == "phi3":
        original = rope.get("original_max_position_embeddings", keys["context_length"])
        fields["original_max_position_embeddings"] = original
    return fields


def _uniform(key: str, value: Any) -> Any:
    """Some keys may list a value for each block."""
    if not isinstance(value, list):
        return value
    if len(set(value)) != 1:
        raise ModelError(f"Its {key} differs between blocks, which is not read.")
    return value[0]


def _model_type(name: str, has_experts: bool) -> str:
    for model_type, architecture in ARCHITECTURES.items():
        is_routed = "ffn_gate_inp" in architecture.modules.values()
        if architecture.name == name and is_routed == has_experts:
            return model_type
    known = ", ".join(dict.fromkeys(each.name for each in ARCHITECTURES.values()))
    raise ModelError(f"Its architecture is {name}, and only these are read: {known}.")


def _read_rope(keys: Mapping[str, Any], tensors: Mapping[str, Any], size: int) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base", _ROPE_BASE)}
    if (
        rotated := keys.get("rope.dimension_count", size)
    ) != size or "use_parallel_residual" in keys:
        rope["partial_rotary_factor"] = rotated / size
    original = keys.get("rope.scaling.original_context_length", keys["context_length"])
    scaled = {"original_max_position_embeddings": original}
    # transformers' LongRoPE takes any divisors, so it serves for Llama 3's as well.
    divisors = {
        f"{kind}_factor": tensors.get(
            f"rope_factors_{kind}.weight", tensors.get("rope_freqs.weight")
        )
        for kind in ("long", "short")
    }
    if all(tensor is not None for tensor in divisors.values()):
        scaled |= {key: tensor.data.tolist() for key, tensor in divisors.items()}
        scaled["attention_factor"] = keys.get("rope.scaling.attn_factor", 1.0)
        return (
            rope | scaled | {"rope_type": "longrope", "factor": keys["context_length"] / original}
        )
    kind, factor = keys.get("rope.scaling.type", "linear"), keys.get("rope.scaling.factor")
    if factor and kind != "none":
        return rope | {"rope_type": kind, "factor": factor} | (scaled if kind == "yarn" else {})
    return rope


def _read_gemma(
    name: str, keys: Mapping[str, Any], config: Any, rope: dict[str, Any]
) -> dict[str, Any]:
    period = keys.get("attention.sliding_window_pattern", _SLIDING_PERIODS[name])
    fields = {
        "sliding_window": keys["attention.sliding_window"],
        "layer_types": _layer_types(config, period),
        "query_pre_attn_scalar": gemma_query_scalar(config),
    }
    if name == "gemma3":
        sliding = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa", _ROPE_BASE)}
        fields["rope_parameters"] = {_FULL: rope, _SLIDING: sliding}
    return fields
