"""The model types that GGUF can hold, and what llama.cpp calls their tensors."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from transformers import CONFIG_MAPPING

from bitlathe.contracts import Layout

EMBEDDINGS, HEAD = "token_embd", "output"
FULL, SLIDING = "full_attention", "sliding_attention"
_LLAMA = {
    "embed_tokens": EMBEDDINGS,
    "norm": "output_norm",
    "layers.#.input_layernorm": "attn_norm",
    "layers.#.self_attn.q_proj": "attn_q",
    "layers.#.self_attn.k_proj": "attn_k",
    "layers.#.self_attn.v_proj": "attn_v",
    "layers.#.self_attn.o_proj": "attn_output",
    "layers.#.self_attn.q_norm": "attn_q_norm",
    "layers.#.self_attn.k_norm": "attn_k_norm",
    "layers.#.post_attention_layernorm": "ffn_norm",
    "layers.#.mlp.gate_proj": "ffn_gate",
    "layers.#.mlp.up_proj": "ffn_up",
    "layers.#.mlp.down_proj": "ffn_down",
}
_GEMMA = _LLAMA | {
    "layers.#.post_attention_layernorm": "post_attention_norm",
    "layers.#.pre_feedforward_layernorm": "ffn_norm",
    "layers.#.post_feedforward_layernorm": "post_ffw_norm",
}
_PHI3 = _LLAMA | {"layers.#.self_attn.qkv_proj": "attn_qkv", "layers.#.mlp.gate_up_proj": "ffn_up"}
# Two names share the layer's rows, half each.
_GRANITE_4 = _LLAMA | {
    "layers.#.shared_mlp.input_linear": "ffn_gate ffn_up",
    "layers.#.shared_mlp.output_linear": "ffn_down",
}
_NEOX = {
    "embed_in": EMBEDDINGS,
    "final_layer_norm": "output_norm",
    "layers.#.input_layernorm": "attn_norm",
    "layers.#.attention.query_key_value": "attn_qkv",
    "layers.#.attention.dense": "attn_output",
    "layers.#.post_attention_layernorm": "ffn_norm",
    "layers.#.mlp.dense_h_to_4h": "ffn_up",
    "layers.#.mlp.dense_4h_to_h": "ffn_down",
}


def _with_experts(mixture: str, router: str) -> dict[str, str]:
    parts = ("gate", "up", "down")
    stacks = {f"layers.#.{mixture}.experts.*.{part}_proj": f"ffn_{part}_exps" for part in parts}
    return _LLAMA | stacks | {f"layers.#.{mixture}.{router}": "ffn_gate_inp"}


@dataclass(frozen=True)
class Architecture:
    name: str
    """llama.cpp's."""
    modules: Mapping[str, str] = field(default_factory=lambda: _LLAMA)
    """By their names within the decoder. `#` is a block's number, and `*` an expert's."""
    needs: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    """What llama.cpp takes for granted of the config."""
    rope_types: tuple[str, ...] = ("default", "linear")
    rotates_neighbours: bool = False
    """Whether its RoPE pairs neighbouring outputs, where transformers pairs two halves."""
    rotates_partly: bool = False
    """Whether transformers heeds `partial_rotary_factor`."""
    reads_head_size: bool = True
    """If not, llama.cpp divides the width by the number of heads."""
    decoder: str = "model"
    head: str = "lm_head"

    @property
    def is_gemma(self) -> bool:
        return self.name.startswith("gemma")

    @property
    def has_experts(self) -> bool:
        return "ffn_gate_inp" in self.modules.values()


_SILU = {"hidden_act": ("silu", "swish")}
_NO_BIAS = {"attention_bias": (False,)}
_GELU = {
    "hidden_activation": ("gelu_pytorch_tanh", "gelu", "gelu_new", "gelu_fast"),
    "use_bidirectional_attention": (False, None),
}
# Not for Qwen3, which Ollama runs with code of its own that drops YaRN's attention factor.
_WITH_YARN = ("default", "linear", "yarn")
_LLAMA_ROPES = (*_WITH_YARN, "llama3")
_ALL_SPARSE: dict[str, tuple[Any, ...]] = {
    "norm_topk_prob": (True,),
    "decoder_sparse_step": (1,),
    "mlp_only_layers": ([], None),
}
_DENSE = {"num_local_experts": (0, None), "position_embedding_type": ("rope",)}
# By model type. Of those with one name, a file is read as the first that has its tensors.
ARCHITECTURES = {
    "llama": Architecture("llama", _LLAMA, _SILU, _LLAMA_ROPES, rotates_neighbours=True),
    "mistral": Architecture("llama", _LLAMA, _SILU, _LLAMA_ROPES, rotates_neighbours=True),
    "mixtral": Architecture(
        "llama", _with_experts("mlp", "gate"), _SILU, _LLAMA_ROPES, rotates_neighbours=True
    ),
    "qwen2": Architecture("qwen2", _LLAMA, _SILU, _WITH_YARN, reads_head_size=False),
    "qwen3": Architecture("qwen3", needs=_SILU | _NO_BIAS),
    "qwen3_moe": Architecture(
        "qwen3moe", _with_experts("mlp", "gate"), {**_SILU, **_NO_BIAS, **_ALL_SPARSE}
    ),
    "gemma2": Architecture("gemma2", _GEMMA, {**_GELU, **_NO_BIAS, "tie_word_embeddings": (True,)}),
    "gemma3_text": Architecture("gemma3", _GEMMA, {**_GELU, **_NO_BIAS}),
    "phi3": Architecture(
        "phi3", _PHI3, _SILU, ("default", "longrope"), rotates_partly=True, reads_head_size=False
    ),
    "granite": Architecture("granite", _LLAMA, _SILU, _WITH_YARN, rotates_neighbours=True),
    "granitemoehybrid": Architecture(
        "granite", _GRANITE_4, {**_SILU, **_DENSE}, _WITH_YARN, rotates_neighbours=True
    ),
    "granitemoe": Architecture(
        "granitemoe",
        _with_experts("block_sparse_moe", "router"),
        _SILU,
        _WITH_YARN,
        rotates_neighbours=True,
    ),
    "gpt_neox": Architecture(
        "gptneox",
        _NEOX,
        {
            "hidden_act": ("gelu", "gelu_fast", "gelu_new", "gelu_pytorch_tanh"),
            "attention_bias": (True,),
            "tie_word_embeddings": (False,),
        },
        rotates_partly=True,
        reads_head_size=False,
        decoder="gpt_neox",
        head="embed_out",
    ),
}


@dataclass(frozen=True)
class Place:
    """Where a module's weight goes in the file."""

    roles: tuple[str, ...]
    """Such as `attn_q`."""
    block: int | None = None
    expert: int | None = None

    @property
    def names(self) -> list[str]:
        return [role if self.block is None else f"blk.{self.block}.{role}" for role in self.roles]


def language_config(layout: Layout) -> Any:
    return layout.model.config.get_text_config()


def decoder_of(layout: Layout) -> str:
    """The module that holds the language model, apart from its head."""
    return layout.blocks[0].removesuffix(".layers.0")


def place_of(module: str, layout: Layout) -> Place | None:
    """None for a module that llama.cpp has no name for."""
    if module == layout.head:
        return Place((HEAD,))
    if not module.startswith(prefix := f"{decoder_of(layout)}."):
        return None
    inner = module.removeprefix(prefix)
    numbers = [int(number) for number in re.findall(r"\.(\d+)\.", inner)]
    pattern = re.sub(r"\.\d+\.", ".*.", re.sub(r"\.\d+\.", ".#.", inner, count=1))
    roles = ARCHITECTURES[language_config(layout).model_type].modules.get(pattern)
    return Place(tuple(roles.split()), *numbers) if roles else None


def module_of(name: str, architecture: Architecture) -> tuple[str, Place] | None:
    """The inverse, for a model that is only a language model. A stack's module has a `*`."""
    if name == HEAD:
        return architecture.head, Place((HEAD,))
    found = re.fullmatch(r"blk\.(\d+)\.(.*)", name)
    block, role = (int(found[1]), found[2]) if found else (None, name)
    # A family's own modules come after those that it inherits.
    for pattern, roles in reversed(list(architecture.modules.items())):
        if role in roles.split() and ("#" in pattern) == bool(found):
            module = f"{architecture.decoder}.{pattern.replace('#', str(block))}"
            return module, Place(tuple(roles.split()), block)
    return None


def declared(config: Any, name: str) -> Any:
    """None for a key that the family's config lacks: it is a leftover, which the model ignores."""
    family = CONFIG_MAPPING[config.model_type]
    is_declared = hasattr(family, name) or name in family.attribute_map.values()
    return getattr(config, name, None) if is_declared else None


def head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def gemma_query_scalar(config: Any) -> int:
    """llama.cpp knows the 27B models by their depth, and stores no scale for attention."""
    is_27b = config.num_hidden_layers == {"gemma2": 46, "gemma3_text": 62}[config.model_type]
    return config.hidden_size // config.num_attention_heads if is_27b else head_size(config)


def transform(tensor: Tensor, role: str, config: Any, to_gguf: bool) -> Tensor:
    """A weight or bias between transformers' conventions and llama.cpp's. Packed rows only move."""
    architecture = ARCHITECTURES[config.model_type]
    if architecture.rotates_neighbours and role in ("attn_q", "attn_k"):
        pairs = (2, head_size(config) // 2)[:: 1 if to_gguf else -1]
        return tensor.unflatten(0, (-1, *pairs)).transpose(1, 2).flatten(0, 2)
    if architecture.name == "gptneox" and role == "attn_qkv":
        # transformers has each head's query, key and value together.
        pairs = (config.num_attention_heads, 3)[:: 1 if to_gguf else -1]
        return tensor.unflatten(0, (*pairs, -1)).transpose(0, 1).flatten(0, 2)
    if architecture.is_gemma and role.endswith("norm"):
        gain = _gemma_gain(role, config)
        return (tensor.float() + 1) * gain if to_gguf else tensor.float() / gain - 1
    return tensor


def _gemma_gain(role: str, config: Any) -> float:
    """Where llama.cpp assumes another scale for attention, a norm makes up for that."""
    ratio = (gemma_query_scalar(config) / config.query_pre_attn_scalar) ** 0.5
    if config.model_type == "gemma2":
        # This scales the queries, keys and values. The norm after attention undoes the last.
        return ratio**0.5 if role == "attn_norm" else 1.0
    return ratio if role == "attn_q_norm" else 1.0
