"""The model's config.json, in the keys that mlx-lm knows. To transformers it is the same model."""

from collections.abc import Mapping
from typing import Any

from transformers import CONFIG_MAPPING

from bitlathe.contracts import Plan
from bitlathe_mlx._families import FAMILIES, head_size
from bitlathe_mlx._names import splits_mlp
from bitlathe_mlx._rope import FULL, rope_keys, rope_of, yarn_keys

# A config.json may leave these to defaults, which mlx-lm lacks or has otherwise.
_NEEDED = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "vocab_size", "rms_norm_eps"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "max_position_embeddings"),
    *("attention_bias", "mlp_bias", "tie_word_embeddings", "sliding_window"),
    *("num_experts", "num_local_experts", "num_experts_per_tok", "norm_topk_prob"),
    *("moe_intermediate_size", "shared_intermediate_size", "decoder_sparse_step"),
    *("mlp_only_layers", "query_pre_attn_scalar", "original_max_position_embeddings"),
    *("logits_scaling", "attention_multiplier", "embedding_multiplier", "residual_multiplier"),
)
# mlx-lm obeys these even in families for which transformers does not declare them.
_MISLEADING = ("rope_traditional", "attention_bias", "mlp_bias", "layer_types")


def for_mlx_lm(
    plan: Plan, source: Mapping[str, Any], quantization: Mapping[str, Any]
) -> dict[str, Any]:
    config = plan.layout.model.config
    needed = {key: getattr(config, key, None) for key in _NEEDED}
    document = dict(source) | {key: value for key, value in needed.items() if value is not None}
    document |= rope_keys(config)
    document["quantization"] = {k: own for k, own in quantization.items() if k != "quant_method"}
    if config.model_type not in FAMILIES:
        return document
    leftovers = [key for key in _MISLEADING if not hasattr(CONFIG_MAPPING[config.model_type], key)]
    document = {key: value for key, value in document.items() if key not in leftovers}
    rope_type = rope_of(config)["rope_type"]
    if rope_type == "default":
        document.pop("rope_scaling", None)
    elif rope_type == "yarn":
        document["rope_scaling"] |= yarn_keys(config)
    return document | _family_keys(config)


def _family_keys(config: Any) -> dict[str, Any]:
    if config.model_type == "qwen3_moe":
        return {"head_dim": head_size(config)}
    if config.model_type != "granitemoehybrid":
        return {}
    keys: dict[str, Any] = {
        "layer_types": ["attention" if kind == FULL else "mamba" for kind in config.layer_types],
        # transformers rotates only for "rope", and mlx-lm for all but "nope".
        "position_embedding_type": "rope" if config.position_embedding_type == "rope" else "nope",
    }
    if splits_mlp(config):
        keys["intermediate_size"] = config.shared_intermediate_size
    return keys
