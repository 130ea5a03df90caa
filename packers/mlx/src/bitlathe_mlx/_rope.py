"""RoPE in the keys of transformers 4, which are the ones that mlx-lm reads.

transformers reads them too, in preference to `rope_parameters`, so they must mean the same to both.
"""

import math
from typing import Any

from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

FULL, SLIDING = "full_attention", "sliding_attention"


def rope_of(config: Any, layer_type: str = FULL) -> dict[str, Any]:
    parameters = getattr(config, "rope_parameters", None) or {}
    own = parameters.get(layer_type, parameters)
    return {key: value for key, value in own.items() if value is not None}


def rope_keys(config: Any) -> dict[str, Any]:
    """Without these, mlx-lm silently takes a default."""
    if not (rope := rope_of(config)):
        return {}
    keys = {"rope_theta": rope["rope_theta"]}
    if "partial_rotary_factor" in rope:
        keys["partial_rotary_factor"] = rope["partial_rotary_factor"]
    if rope["rope_type"] != "default":
        keys["rope_scaling"] = rope | {"type": rope["rope_type"]}
    if SLIDING in config.rope_parameters:
        keys["rope_local_base_freq"] = rope_of(config, SLIDING)["rope_theta"]
        keys["sliding_window_pattern"] = sliding_period(config)
    return keys


def yarn_keys(config: Any) -> dict[str, Any]:
    """mlx-lm ignores `attention_factor`, so this is the `mscale` from which it derives the same."""
    factor, attention_factor = _yarn_factor(config), _attention_factor(config, "yarn")
    mscale = (attention_factor - 1) / (0.1 * math.log(factor)) if factor > 1 else 1.0
    return {
        "factor": factor,
        "attention_factor": attention_factor,
        "mscale": mscale,
        "mscale_all_dim": 0.0,
    }


def sliding_period(config: Any) -> int:
    return [*config.layer_types, FULL].index(FULL) + 1


def rope_fault(config: Any, rope_types: tuple[str, ...]) -> str | None:
    """`rope_types` are those that mlx-lm reads for this family."""
    rope = rope_of(config)
    kind = rope.get("rope_type", "default")
    if kind not in rope_types:
        return f"it ignores the RoPE scaling {kind} of a {config.model_type} model"
    if SLIDING in config.rope_parameters and rope_of(config, SLIDING)["rope_type"] != "default":
        return "it ignores the RoPE scaling of layers with a sliding window"
    if kind == "yarn":
        return _yarn_fault(config)
    return _longrope_fault(config, rope) if kind == "longrope" else None


def _yarn_fault(config: Any) -> str | None:
    if not config.rope_parameters.get("truncate", True):
        return "it ignores that YaRN's truncate is false"
    if _yarn_factor(config) <= 1 and _attention_factor(config, "yarn") != 1:
        return "it ignores YaRN's attention_factor where the factor is 1"
    return None


def _longrope_fault(config: Any, rope: dict[str, Any]) -> str | None:
    original = rope["original_max_position_embeddings"]
    if rope["short_factor"] != rope["long_factor"]:
        return f"it ignores LongRoPE's short_factor, which serves texts of up to {original} tokens"
    stretch = max(config.max_position_embeddings / original, 1)
    assumed = math.sqrt(1 + math.log(stretch) / math.log(original))
    if not math.isclose(assumed, _attention_factor(config, "longrope"), rel_tol=1e-3):
        return "it ignores LongRoPE's factor and attention_factor"
    return None


def _yarn_factor(config: Any) -> float:
    rope = rope_of(config)
    stretch = config.max_position_embeddings / rope["original_max_position_embeddings"]
    return rope.get("factor", stretch)


def _attention_factor(config: Any, rope_type: str) -> float:
    """What transformers multiplies the rotated queries and keys by."""
    layer_type = FULL if FULL in config.rope_parameters else None
    return float(ROPE_INIT_FUNCTIONS[rope_type](config, "cpu", layer_type=layer_type)[1])
