"""Read the GPTQ configs that AutoGPTQ, GPTQModel and optimum write."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import Field

from bitlathe.contracts import Dialect, Reading, Recipe, Rule

__all__ = ["read", "recognises", "zero_offset"]

_ALGORITHM_KEYS = ("damp_percent", "true_sequential", "static_groups", "act_group_aware", "mse")


class _Override(Dialect):
    bits: int | None = None
    group_size: int | None = None
    sym: bool | None = None
    unsupported: ClassVar = {"desc_act": "act-order for single layers", "adapter": "adapters"}


class _Config(Dialect):
    quant_method: str = "gptq"
    bits: int = 4
    group_size: int = 128
    sym: bool = True
    desc_act: bool = False
    static_groups: bool = False
    act_group_aware: bool = False
    damp_percent: float = 0.01
    true_sequential: bool = True
    mse: float = 0
    lm_head: bool = False
    checkpoint_format: Literal["gptq", "gptq_v2"] | None = None
    format: Literal["gptq", "gptq_v2"] | None = None
    pack_dtype: Literal["int32", "torch.int32"] = "int32"
    dynamic: dict[str, _Override] = Field(default_factory=dict)
    block_name_to_quantize: str | None = None
    modules_in_block_to_quantize: list[list[str] | str] | None = None

    inert: ClassVar = {
        *("model_name_or_path", "model_file_base_name", "meta", "method", "dataset", "tokenizer"),
        *("use_cuda_fp16", "model_seqlen", "module_name_preceding_first_block", "batch_size"),
        *("pad_token_id", "disable_exllama", "use_exllama", "exllama_config", "max_input_length"),
        *("cache_block_outputs", "backend", "damp_auto_increment", "autoround_version"),
    }
    unsupported: ClassVar = {
        "is_marlin_format": "the Marlin layout",
        "rotation": "a rotation",
        "adapter": "adapters",
    }


def recognises(document: Mapping[str, Any]) -> bool:
    if "quant_method" in document:
        return str(document["quant_method"]).lower() == "gptq"
    return "bits" in document and bool(document.keys() & {"desc_act", "damp_percent", "group_size"})


def zero_offset(config: Mapping[str, Any]) -> int:
    return 0 if (config.get("checkpoint_format") or config.get("format")) == "gptq_v2" else 1


def read(document: Mapping[str, Any]) -> Reading:
    settings, idle_meta = _lift_meta(document)
    config = _Config.parse(settings, "in its GPTQ settings")
    notes = _notes_on_keys(config)
    if idle_meta:
        notes.append(f"In meta: Keys with no effect here: {', '.join(idle_meta)}.")
    order = "none"
    if config.desc_act:
        order = "static" if config.static_groups else "dynamic"
    elif config.act_group_aware:
        order = "static"
        notes.append("act_group_aware runs as static act-order, which has the same layout.")
    if config.mse:
        notes.append("mse selects the mse observer, whatever its value.")
    scope = _scope(config)
    fields = {
        "algorithm": "gptq",
        "format": "auto_gptq",
        "observer": "mse" if config.mse else "minmax",
        "options": {
            "actorder": order,
            "damp": config.damp_percent,
            "true_sequential": config.true_sequential,
            "checkpoint_format": config.checkpoint_format or config.format or "gptq",
        },
        "bits": config.bits,
        "group_size": config.group_size,
        "symmetric": config.sym,
        "signed_scales": False,
        "rules": _dynamic_rules(config) + scope,
        "quantize_unmatched": not scope,
        "lm_head": config.lm_head,
    }
    return Reading(Recipe.parse(fields, "in its GPTQ settings"), notes, regroups=config.desc_act)


def _lift_meta(document: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """GPTQModel keeps the algorithm's settings in `meta`. Also returns its keys that go unused."""
    settings = dict(document)
    if not isinstance(settings.get("meta"), dict):
        return settings, []
    idle = []
    for key, value in settings.pop("meta").items():
        if key in _ALGORITHM_KEYS and settings.get(key) in (None, value):
            settings[key] = value
        else:
            idle.append(str(key))
    return settings, idle


def _notes_on_keys(config: _Config) -> list[str]:
    overrides = config.dynamic.values()
    Dialect.settle([config, *overrides])  # refuses everything in one message
    # A key may work for the whole model and not for one layer, so notes say where it stands.
    notes = Dialect.settle([config])
    notes += [f"In dynamic: {note}" for note in Dialect.settle(overrides)]
    if config.static_groups and not config.desc_act:
        notes.append("static_groups has no effect without desc_act.")
    if config.act_group_aware and config.desc_act:
        notes.append("act_group_aware has no effect beside desc_act.")
    if config.checkpoint_format and config.format not in (None, config.checkpoint_format):
        notes.append("format has no effect beside checkpoint_format.")
    return notes


def _dynamic_rules(config: _Config) -> list[Rule]:
    """Each key is matched from the start of a name, and exclusions go first."""
    rules = [
        Rule.parse(
            {
                "pattern": f"^(?:{re.sub('^[-+]:', '', key)})",
                "match": "regex",
                "quantize": not key.startswith("-:"),
                "bits": override.bits,
                "group_size": override.group_size,
                "symmetric": override.sym,
            },
            f"in dynamic[{key!r}]",
        )
        for key, override in config.dynamic.items()
    ]
    if not config.lm_head and any(rule.quantize for rule in rules):
        rules.insert(0, Rule(pattern="lm_head", match="name", quantize=False))
    return sorted(rules, key=lambda rule: rule.quantize)


def _scope(config: _Config) -> list[Rule]:
    lists = config.modules_in_block_to_quantize or []
    names = [name for entry in lists for name in ([entry] if isinstance(entry, str) else entry)]
    if not names and not config.block_name_to_quantize:
        return []
    blocks = f"^{re.escape(config.block_name_to_quantize)}" if config.block_name_to_quantize else ""
    # Experts make such a list long, and their numbers say nothing that `dynamic` does not.
    endings = dict.fromkeys(re.sub(r"(?<=\\\.)\d+(?=\\\.)", r"\\d+", re.escape(n)) for n in names)
    ending = rf"(?:.*\.)?(?:{'|'.join(endings)})$" if names else ""
    return [Rule(pattern=rf"{blocks}\.\d+\.{ending}", match="regex")]
