"""How llama.cpp names a model's tensors and describes its shape."""

import re
from typing import Any

import gguf
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from bitlathe.contracts import Plan
from bitlathe.errors import RecipeError

ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
EMBEDDINGS, HEAD = "model.embed_tokens", "lm_head"
_MODULES = {
    EMBEDDINGS: "token_embd",
    "model.norm": "output_norm",
    HEAD: "output",
    "model.layers.#.input_layernorm": "blk.#.attn_norm",
    "model.layers.#.self_attn.q_proj": "blk.#.attn_q",
    "model.layers.#.self_attn.k_proj": "blk.#.attn_k",
    "model.layers.#.self_attn.v_proj": "blk.#.attn_v",
    "model.layers.#.self_attn.o_proj": "blk.#.attn_output",
    "model.layers.#.self_attn.q_norm": "blk.#.attn_q_norm",
    "model.layers.#.self_attn.k_norm": "blk.#.attn_k_norm",
    "model.layers.#.post_attention_layernorm": "blk.#.ffn_norm",
    "model.layers.#.mlp.gate_proj": "blk.#.ffn_gate",
    "model.layers.#.mlp.up_proj": "blk.#.ffn_up",
    "model.layers.#.mlp.down_proj": "blk.#.ffn_down",
}


def translate(module: str, to_gguf: bool) -> str | None:
    table = _MODULES if to_gguf else {theirs: ours for ours, theirs in _MODULES.items()}
    number = re.search(r"(?<=\.)\d+(?=\.)", module)
    found = table.get(module.replace(f".{number[0]}.", ".#.") if number else module)
    return found.replace("#", number[0]) if found and number else found


def reorder_rows(
    tensor: Tensor, module: str, architecture: str, head_size: int, to_gguf: bool
) -> Tensor:
    """llama.cpp's Llama rotates neighbouring outputs, where transformers rotates two halves."""
    if architecture != "llama" or not module.endswith(("q_proj", "k_proj")):
        return tensor
    pairs = (2, head_size // 2) if to_gguf else (head_size // 2, 2)
    return tensor.unflatten(0, (-1, *pairs)).transpose(1, 2).flatten(0, 2)


def head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def require_supported(plan: Plan) -> None:
    config = plan.layout.model.config
    fault = None
    if config.model_type not in ARCHITECTURES:
        fault = f"the model type {config.model_type} (it has {', '.join(ARCHITECTURES)})"
    elif config.hidden_act != "silu":
        fault = f"the activation {config.hidden_act}"
    elif (rope := config.rope_parameters["rope_type"]) not in ("default", "linear", "llama3") or (
        rope == "llama3" and ARCHITECTURES[config.model_type] != "llama"
    ):
        fault = f"the RoPE scaling {rope}"
    elif plan.layout.unloaded:
        fault = f"the extra tensor {plan.layout.unloaded[0]}"
    if fault:
        raise RecipeError(f"The format gguf cannot hold {fault}. Use another --format.")


def context_length(config: Any) -> int:
    """llama.cpp has no sliding window for these models, so it is exact only within the window."""
    window = getattr(config, "sliding_window", None) or config.max_position_embeddings
    return min(window, config.max_position_embeddings)


def describe_model(writer: gguf.GGUFWriter, config: Any) -> None:
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(context_length(config))
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        add(head_size(config))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    if config.rope_parameters["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(config.rope_parameters["factor"])


def rope_divisors(config: Any) -> Tensor | None:
    """What Llama 3's scaling divides each rotary frequency by."""
    if config.rope_parameters["rope_type"] != "llama3":
        return None
    scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](config, "cpu")
    exponents = scaled.new_tensor(range(len(scaled))) / len(scaled)
    return config.rope_parameters["rope_theta"] ** -exponents / scaled
