"""A model's shape in llama.cpp's keys, and back again as a transformers config."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import gguf

from bitlathe.contracts import Plan
from bitlathe.errors import ModelError, RecipeError
from bitlathe_gguf._architecture import (
    ARCHITECTURES,
    FULL,
    SLIDING,
    declared,
    decoder_of,
    gemma_query_scalar,
    head_size,
    language_config,
    place_of,
)
from bitlathe_gguf._rope import (
    DEFAULT_BASE,
    describe_rope,
    read_rope,
    rope_fault,
    rope_of,
    rope_remarks,
)
from bitlathe_gguf._rope import rope_tensors as rope_tensors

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
# Where a file is silent, llama.cpp has these.
_SLIDING_PERIODS = {"gemma2": 2, "gemma3": 6}


def require_supported(plan: Plan) -> None:
    if fault := _fault(plan):
        raise RecipeError(f"The format gguf cannot hold {fault}. Use another --format.")


def _fault(plan: Plan) -> str | None:
    layout, config = plan.layout, language_config(plan.layout)
    if config.model_type not in ARCHITECTURES:
        return f"the model type {config.model_type} (it has {', '.join(ARCHITECTURES)})"
    if layout.task or not getattr(config, "is_causal", True):
        return "a model without an output layer for the next token"
    if fault := _settings_fault(config) or rope_fault(config):
        return fault
    inside = (name for name in layout.layers if name.startswith(f"{decoder_of(layout)}."))
    unknown = [*layout.unloaded, *(name for name in inside if not place_of(name, layout))]
    return f"the extra tensor {unknown[0]}" if unknown else None


def _settings_fault(config: Any) -> str | None:
    architecture = ARCHITECTURES[config.model_type]
    for key, allowed in architecture.needs.items():
        if (value := getattr(config, key, None)) not in allowed:
            return f"a {config.model_type} model whose {key} is {value}"
    is_split_evenly = head_size(config) * config.num_attention_heads == config.hidden_size
    if not (architecture.reads_head_size or is_split_evenly):
        return f"a {config.model_type} model whose head_dim is not its width over its heads"
    if architecture.has_experts and not config.num_local_experts:
        return f"a {config.model_type} model without experts"
    if architecture.is_gemma:
        if set(config.layer_types) != {FULL, SLIDING}:  # llama.cpp would abort
            return f"a {config.model_type} model without both sliding and full attention"
        if config.layer_types != _layer_types(config, _period(config)):
            return "sliding windows that do not recur regularly"
    if architecture.name == "gemma2" and not (
        config.attn_logit_softcapping and config.final_logit_softcapping
    ):
        return "a gemma2 model without soft caps"
    return None


def remarks(config: Any) -> list[str]:
    """How llama.cpp runs this model unlike transformers."""
    found = rope_remarks(config)
    length, whole = context_length(config), config.max_position_embeddings
    if length < whole:
        found.append(
            f"its context is cut to the sliding window of {length} tokens, from {whole}, "
            "as it slides no window for this architecture"
        )
    return found


def ollama_fault(config: Any) -> str | None:
    """Ollama runs Gemma 3 with code of its own, which does not read llama.cpp's period."""
    period = _SLIDING_PERIODS["gemma3"]
    if config.model_type == "gemma3_text" and _period(config) != period:
        return f"it takes every {period}th layer for one of full attention, unlike this model"
    return None


def context_length(config: Any) -> int:
    """Apart from Gemma, llama.cpp slides no window, so it is exact only within the window."""
    window = getattr(config, "sliding_window", None)
    slides = SLIDING in (getattr(config, "layer_types", None) or [SLIDING])
    if not (window and slides) or ARCHITECTURES[config.model_type].is_gemma:
        return config.max_position_embeddings
    return min(window, config.max_position_embeddings)


def describe_model(writer: gguf.GGUFWriter, config: Any) -> None:
    is_dense = not declared(config, "num_local_experts")
    for keys, add in ((_COUNTS, writer.add_uint32), (_FLOATS, writer.add_float32)):
        for key, field in keys.items():
            if (value := declared(config, field)) and not (is_dense and "expert" in key):
                add(f"{writer.arch}.{key}", value)
    writer.add_context_length(context_length(config))
    shared = declared(config, "shared_intermediate_size")
    writer.add_feed_forward_length(shared or config.intermediate_size)
    writer.add_key_length(head_size(config))
    writer.add_value_length(head_size(config))
    describe_rope(writer, config)
    if writer.arch == "gptneox":
        writer.add_parallel_residual(config.use_parallel_residual)
    elif writer.arch == "phi3":
        writer.add_sliding_window(0)
    elif ARCHITECTURES[config.model_type].is_gemma:
        writer.add_sliding_window(config.sliding_window)
        writer.add_sliding_window_pattern(_period(config))
        sliding_base = rope_of(config, SLIDING)["rope_theta"]
        writer.add_rope_freq_base_swa(sliding_base)
        if writer.arch == "gemma3":  # Ollama has a key of its own
            writer.add_float32("gemma3.rope.local.freq_base", sliding_base)


def _period(config: Any) -> int:
    return [*config.layer_types, FULL].index(FULL) + 1


def _layer_types(config: Any, period: int) -> list[str]:
    return [SLIDING if (n + 1) % period else FULL for n in range(config.num_hidden_layers)]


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
    rope = read_rope(keys, tensors, fields["head_dim"])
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
        if architecture.name == name and architecture.has_experts == has_experts:
            return model_type
    known = ", ".join(dict.fromkeys(each.name for each in ARCHITECTURES.values()))
    raise ModelError(f"Its architecture is {name}, and only these are read: {known}.")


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
        base = keys.get("rope.freq_base_swa", DEFAULT_BASE)
        sliding = {"rope_type": "default", "rope_theta": base}
        fields["rope_parameters"] = {FULL: rope, SLIDING: sliding}
    return fields
