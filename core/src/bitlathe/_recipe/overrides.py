"""Lay the user's flags over a recipe's fields."""

import os
import re
from pathlib import Path
from typing import Any

from bitlathe._recipe.options import parse_pairs
from bitlathe._recipe.places import public_name
from bitlathe._recipe.record import PYTHON_DATA
from bitlathe._recipe.settings import Settings
from bitlathe.contracts import Recipe, Rule
from bitlathe.contracts._recipe import SCHEME_FIELDS
from bitlathe.errors import RecipeError
from bitlathe.manifest import INTEGERS, Capabilities

DATASET_FIELDS = ("dataset", "dataset_config", "dataset_split", "dataset_column")
_SHARED_FIELDS = [name for name in Settings.model_fields if name in Recipe.model_fields]


def expand_preset(settings: Settings) -> Settings:
    if settings.scheme is None:
        return settings
    parts = re.fullmatch(r"W(\d)A16(?:G(\d{1,5}))?(_ASYM)?", settings.scheme.strip().upper())
    if not parts:
        raise RecipeError(
            f"--scheme {settings.scheme} is not a weight-only integer preset such as W4A16, "
            "W2A16G64 or W4A16_ASYM."
        )
    named = {
        "bits": int(parts[1]),
        "group_size": parts[2] and int(parts[2]),
        "asym": parts[3] and True,
    }
    # As in auto-round, a flag beside the preset wins.
    filled = {name: value for name, value in named.items() if getattr(settings, name) is None}
    return settings.model_copy(update=filled)


def override(stored: Recipe, settings: Settings) -> dict[str, Any]:
    flags = {name: getattr(settings, name) for name in _SHARED_FIELDS}
    flags["symmetric"] = None if settings.asym is None else not settings.asym
    flags = {name: value for name, value in flags.items() if value is not None}
    fields = dict(stored)
    if "dataset" in flags:
        flags["dataset"] = describe_dataset(flags["dataset"])
        # The recipe's own file, from another place, keeps its column and split.
        if public_name(flags["dataset"]) != public_name(stored.dataset or ""):
            fields |= dict.fromkeys(DATASET_FIELDS)
    if settings.effort:
        fields["nsamples"] = None
    # A flag such as --group-size holds for every layer, also where the file says otherwise.
    cleared = dict.fromkeys(flags.keys() & SCHEME_FIELDS)
    rules = [_own_rule(pattern, "--ignore", quantize=False) for pattern in settings.ignore]
    if settings.lm_head is False:
        rules.append(Rule(pattern="lm_head", match="name", quantize=False))
    rules += [_layer_rule(text) for text in settings.layer]
    rules += [rule.model_copy(update=cleared) for rule in stored.rules]
    return fields | flags | {"rules": rules}


def type_defaults(settings: Settings, stored: Recipe, able: Capabilities) -> dict[str, Any]:
    """The fields that follow from the number type, where the user has left them open."""
    name = settings.number_type or stored.number_type
    if name is None and INTEGERS not in able.number_types:
        name = able.number_types[0].name
    own = able.narrowed_to(name.strip().lower()) if name else None
    if own is None:
        return {}
    fields: dict[str, Any] = {"number_type": own.number_types[0].name}
    if settings.bits is None and len(own.bits) == 1:
        fields["bits"] = own.bits[0]
    if settings.asym is None and not own.symmetric:
        fields["symmetric"] = False
    return fields


def describe_dataset(dataset: Any) -> str:
    if not isinstance(dataset, str | os.PathLike):
        return PYTHON_DATA
    path = Path(dataset).expanduser()
    return str(path.resolve() if os.path.exists(path) else dataset)


def _own_rule(pattern: str, origin: str, **fields: Any) -> Rule:
    return Rule.parse({"pattern": pattern, **fields}, f"{origin} {pattern!r}")


def _layer_rule(text: str) -> Rule:
    pattern, _, pairs = text.rpartition(":")
    where = f"--layer {text!r}"
    if not pattern or "=" not in pairs:
        raise RecipeError(f"{where} should look like self_attn:bits=8,group_size=32.")
    fields = parse_pairs(pairs, where)
    if "asym" in fields:
        fields["symmetric"] = not Settings.parse({"asym": fields.pop("asym")}, where).asym
    if unknown := fields.keys() - SCHEME_FIELDS:
        raise RecipeError(f"{where}: {min(unknown)} is no field of a scheme.")
    return _own_rule(pattern, "--layer", **fields)
