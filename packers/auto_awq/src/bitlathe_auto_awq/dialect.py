"""Read the configs that AutoAWQ, transformers and GPTQModel write for this format."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from bitlathe.contracts import Dialect, Reading, Recipe, Rule, Step

__all__ = ["read", "recognises"]

_WHERE = "in its AWQ settings"


class _Config(Dialect):
    quant_method: str = "awq"
    bits: int = 4
    w_bit: int | None = None
    group_size: int = 128
    q_group_size: int | None = None
    zero_point: bool = True
    version: Literal["gemm"] | None = None
    format: Literal["gemm"] | None = None
    checkpoint_format: Literal["gemm"] | None = None
    modules_to_not_convert: list[str] | None = None

    inert: ClassVar = {
        *("backend", "do_fuse", "fuse_max_seq_len", "modules_to_fuse", "meta"),
        *("exllama_config", "pack_dtype", "sym", "method"),
    }
    unsupported: ClassVar = {"desc_act": "act-order", "dynamic": "schemes for single layers"}


def recognises(document: Mapping[str, Any]) -> bool:
    if "quant_method" in document:
        return str(document["quant_method"]).lower() == "awq"
    return "w_bit" in document and "zero_point" in document


def read(document: Mapping[str, Any]) -> Reading:
    config = _Config.parse(document, _WHERE)
    notes = [
        *Dialect.settle([config]),
        "AWQ's scale search runs before the default algorithm. --algo awq runs it alone.",
    ]
    for key, older in (("bits", "w_bit"), ("group_size", "q_group_size")):
        differs = getattr(config, older) not in (None, getattr(config, key))
        if differs and key in config.model_fields_set:
            notes.append(f"{key} has no effect beside {older}.")
    # Readers take an entry as any part of a name, and newer ones respect the dots.
    spared = [rf"(?:^|\.){re.escape(name)}(?:\.|$)" for name in config.modules_to_not_convert or ()]
    fields = {
        "format": "auto_awq",
        "steps": [Step(name="awq")],
        "bits": config.w_bit or config.bits,
        "group_size": config.q_group_size or config.group_size,
        "symmetric": not config.zero_point,
        "rules": [Rule(pattern=pattern, match="regex", quantize=False) for pattern in spared],
    }
    return Reading(Recipe.parse(fields, _WHERE), notes)
