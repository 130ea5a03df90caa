"""RoPE in llama.cpp's keys and tensors, and back again as transformers' parameters."""

import math
from collections.abc import Mapping
from typing import Any

import gguf
import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from bitlathe_gguf._architecture import ARCHITECTURES, FULL, SLIDING, head_size

DEFAULT_BASE = 10_000.0
"""What llama.cpp takes where a file is silent."""
# For these architectures it reads no key for them.
_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True}


def rope_of(config: Any, layer_type: str = FULL) -> dict[str, Any]:
    own = config.rope_parameters.get(layer_type, config.rope_parameters)
    return {key: value for key, value in own.items() if value is not None}


def rope_fault(config: Any) -> str | None:
    rope = rope_of(config)
    if rope["rope_type"] not in ARCHITECTURES[config.model_type].rope_types:
        return f"the RoPE scaling {rope['rope_type']} of a {config.model_type} model"
    if SLIDING in config.rope_parameters and rope_of(config, SLIDING)["rope_type"] != "default":
        return "RoPE scaling in the layers with a sliding window"
    if rope["rope_type"] == "yarn":
        for key, assumed in _YARN_DEFAULTS.items():
            if rope.get(key, assumed) != assumed:
                return f"a YaRN scaling whose {key} is {rope[key]}"
    return None


def rope_remarks(config: Any) -> list[str]:
    rope = rope_of(config)
    if rope["rope_type"] != "longrope" or rope["short_factor"] == rope["long_factor"]:
        return []
    original = rope["original_max_position_embeddings"]
    return [f"with a context above {original} tokens, short texts get LongRoPE's long factors too"]


def describe_rope(writer: gguf.GGUFWriter, config: Any) -> None:
    rope, size = rope_of(config), head_size(config)
    if ARCHITECTURES[config.model_type].rotates_partly:
        size = int(size * rope.get("partial_rotary_factor", 1))
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(size)
    if rope["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])
    elif rope["rope_type"] == "longrope":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
        writer.add_rope_scaling_attn_factors(ROPE_INIT_FUNCTIONS["longrope"](config, "cpu")[1])
    elif rope["rope_type"] == "yarn":
        original = rope["original_max_position_embeddings"]
        factor = rope.get("factor", config.max_position_embeddings / original)
        _, attention_factor = ROPE_INIT_FUNCTIONS["yarn"](config, "cpu")
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(factor)
        writer.add_rope_scaling_orig_ctx_len(original)
        writer.add_rope_scaling_attn_factors(attention_factor / _yarn_gain(factor))


def _yarn_gain(factor: float) -> float:
    """The attention factor that llama.cpp applies by itself, before the file's."""
    return 1 + 0.1 * math.log(max(factor, 1))


def rope_tensors(config: Any) -> dict[str, Tensor]:
    """What a scaling divides each rotary frequency by."""
    rope = rope_of(config)
    if rope["rope_type"] == "longrope":
        factors = {f"rope_factors_{kind}": rope[f"{kind}_factor"] for kind in ("long", "short")}
        return {name: torch.tensor(values).float() for name, values in factors.items()}
    if rope["rope_type"] != "llama3":
        return {}
    scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](config, "cpu")
    exponents = scaled.new_tensor(range(len(scaled))) / len(scaled)
    return {"rope_freqs": rope["rope_theta"] ** -exponents / scaled}


def read_rope(keys: Mapping[str, Any], tensors: Mapping[str, Any], size: int) -> dict[str, Any]:
    """`size` is that of a head."""
    rope = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base", DEFAULT_BASE)}
    rotated = keys.get("rope.dimension_count", size)
    if rotated != size or "use_parallel_residual" in keys:
        rope["partial_rotary_factor"] = rotated / size
    original = keys.get("rope.scaling.original_context_length", keys["context_length"])
    attention_factor = keys.get("rope.scaling.attn_factor", 1.0)
    scaled = {"original_max_position_embeddings": original, "attention_factor": attention_factor}
    # transformers' LongRoPE takes any divisors, so it serves for Llama 3's as well.
    divisors = {
        f"{kind}_factor": tensors.get(
            f"rope_factors_{kind}.weight", tensors.get("rope_freqs.weight")
        )
        for kind in ("long", "short")
    }
    if all(tensor is not None for tensor in divisors.values()):
        scaled |= {key: tensor.data.tolist() for key, tensor in divisors.items()}
        stretch = keys["context_length"] / original
        return rope | scaled | {"rope_type": "longrope", "factor": stretch}
    kind, factor = keys.get("rope.scaling.type", "linear"), keys.get("rope.scaling.factor")
    if not factor or kind == "none":
        return rope
    if kind == "yarn":
        rope |= scaled | {"attention_factor": attention_factor * _yarn_gain(factor)}
    return rope | {"rope_type": kind, "factor": factor}
