"""What config.json tells mlx-lm: each module's bits, and the model in the keys that it knows."""

import re
from collections.abc import Mapping
from typing import Any

from pydantic import Field

from bitlathe.contracts import Dialect, Plan, Reading, Recipe
from bitlathe_mlx import AFFINE
from bitlathe_mlx._names import from_mlx, splits_mlp, to_mlx

_WHERE = "in its MLX settings"
_FULL, _SLIDING = "full_attention", "sliding_attention"
# A config.json may leave these to defaults, which mlx-lm lacks or has otherwise.
_NEEDED = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "vocab_size", "rms_norm_eps"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "max_position_embeddings"),
    *("attention_bias", "mlp_bias", "tie_word_embeddings", "sliding_window"),
    *("num_experts", "num_experts_per_tok", "norm_topk_prob", "moe_intermediate_size"),
    *("decoder_sparse_step", "mlp_only_layers", "query_pre_attn_scalar"),
    *("logits_scaling", "attention_multiplier", "embedding_multiplier", "residual_multiplier"),
)


class _Settings(Dialect):
    bits: int
    group_size: int
    mode: str = AFFINE.name

    def refusals(self) -> list[str]:
        return [] if self.mode == AFFINE.name else [f"MLX's mode {self.mode}"]


class _Config(_Settings):
    quant_method: str = "mlx"
    modules: dict[str, _Settings | bool] = Field(default_factory=dict)


def write_config(plan: Plan) -> dict[str, Any]:
    main = plan.main_scheme
    config: dict[str, Any] = {"quant_method": "mlx", "mode": AFFINE.name}
    config |= {"group_size": main.group_size, "bits": main.bits}
    for layer in plan.layers:
        scheme, spec = layer.scheme, layer.spec
        if scheme == main or (scheme is None and spec.float_reason):
            continue
        own = {"group_size": scheme.group_size, "bits": scheme.bits} if scheme else False
        config |= dict.fromkeys(
            to_mlx(spec.disk_name, splits_mlp(plan.layout.model.config))[0], own
        )
    return config


def read_config(document: Mapping[str, Any]) -> Reading | None:
    """mlx-lm's own names no method, so it is known by having nothing but these keys and modules."""
    settings = {key: document[key] for key in _Config.model_fields if key in document}
    modules = {key: value for key, value in document.items() if key not in settings}
    is_module = ("." in key or key == "lm_head" for key in modules)
    is_unnamed = {"bits", "group_size"} <= settings.keys() and all(is_module)
    if document.get("quant_method") != "mlx" and ("quant_method" in document or not is_unnamed):
        return None
    config = _Config.parse(settings | {"modules": modules}, _WHERE)
    sections = [own for own in config.modules.values() if isinstance(own, _Settings)]
    notes = Dialect.settle([config, *sections])
    rules = []
    for name, own in config.modules.items():
        fields = _fields(own) if isinstance(own, _Settings) else {"quantize": own}
        # Whether a Granite 4 model is meant is not known here, so both names are given.
        names = dict.fromkeys(from_mlx(name, splits)[0] for splits in (False, True))
        pattern = "|".join(re.escape(each).replace(r"\*", r"\d+") for each in names)
        rules.append({"pattern": f"^(?:{pattern})$", "match": "regex", **fields})
    fields = {"format": "mlx", "number_type": AFFINE.name, "symmetric": False, "rules": rules}
    return Reading(Recipe.parse(fields | _fields(config), _WHERE), notes, lists_floats=False)


def _fields(settings: _Settings) -> dict[str, Any]:
    return {"bits": settings.bits, "group_size": settings.group_size}


def model_config(
    plan: Plan, source: Mapping[str, Any], config: Mapping[str, Any]
) -> dict[str, Any]:
    resolved = plan.layout.model.config
    needed = {key: getattr(resolved, key, None) for key in _NEEDED}
    document = dict(source) | {key: value for key, value in needed.items() if value is not None}
    document["quantization"] = {key: own for key, own in config.items() if key != "quant_method"}
    if resolved.model_type == "granitemoehybrid":
        kinds = resolved.layer_types
        document["layer_types"] = ["attention" if kind == _FULL else "mamba" for kind in kinds]
    return document | _old_rope_keys(resolved)


def rope_of(config: Any) -> dict[str, Any]:
    parameters = getattr(config, "rope_parameters", None) or {}
    return dict(parameters.get(_FULL, parameters))


def sliding_period(config: Any) -> int:
    return [*config.layer_types, _FULL].index(_FULL) + 1


def _old_rope_keys(config: Any) -> dict[str, Any]:
    """transformers 5 saves `rope_parameters`. Without these, mlx-lm silently takes a default."""
    if not (rope := rope_of(config)):
        return {}
    keys = {"rope_theta": rope.pop("rope_theta")}
    if "partial_rotary_factor" in rope:
        keys["partial_rotary_factor"] = rope.pop("partial_rotary_factor")
    if rope["rope_type"] != "default":
        keys["rope_scaling"] = rope | {"type": rope["rope_type"]}
    if _SLIDING in config.rope_parameters:
        keys["rope_local_base_freq"] = config.rope_parameters[_SLIDING]["rope_theta"]
        keys["sliding_window_pattern"] = sliding_period(config)
    return keys
