"""Lay the user's flags over a recipe's fields."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bitlathe._recipe.options import parse_pairs
from bitlathe._recipe.places import public_name
from bitlathe._recipe.presets import Presets, preset_fields
from bitlathe._recipe.record import PYTHON_DATA
from bitlathe._recipe.settings import Settings
from bitlathe.contracts import Method, Recipe, Rule
from bitlathe.contracts._recipe import SCHEME_FIELDS
from bitlathe.errors import RecipeError
from bitlathe.manifest import FLOAT_BITS, INTEGERS, Activations, Capabilities, Preset

DATASET_FIELDS = ("dataset", "dataset_config", "dataset_split", "dataset_column")
_SHARED_FIELDS = [name for name in Settings.model_fields if name in Recipe.model_fields]


def override(stored: Recipe, settings: Settings, presets: Presets) -> dict[str, Any]:
    flags = {name: getattr(settings, name) for name in _SHARED_FIELDS}
    flags["symmetric"] = None if settings.asym is None else not settings.asym
    flags = {name: value for name, value in flags.items() if value is not None}
    fields = dict(stored)
    if settings.scheme:
        named = _scheme_flags(presets.scheme(settings.scheme), stored)
        if "bits" not in named and flags.keys() & SCHEME_FIELDS and not settings.layer:
            raise RecipeError(f"{settings.scheme} is float: it takes no bits, groups or symmetry.")
        # As in auto-round, a flag beside the preset wins.
        flags = named | flags
    has_targets = stored.quantize_unmatched or any(rule.quantize for rule in stored.rules)
    if not has_targets and (flags.keys() & SCHEME_FIELDS or settings.has_budget):
        flags.setdefault("quantize_unmatched", True)  # the recipe was for the cache, or for steps
    if settings.kv_cache:
        flags["kv_cache"] = presets.kv_cache(settings.kv_cache)
    if "dataset" in flags:
        flags["dataset"] = describe_dataset(flags["dataset"])
        # The recipe's own file, from another place, keeps its column and split.
        if public_name(flags["dataset"]) != public_name(stored.dataset or ""):
            fields |= dict.fromkeys(DATASET_FIELDS)
    if settings.effort:
        fields["nsamples"] = None

    rules = [_own_rule(pattern, "--ignore", quantize=False) for pattern in settings.ignore]
    if settings.lm_head is False:
        rules.append(Rule(pattern="lm_head", match="name", quantize=False))
    rules += [_layer_rule(text, presets) for text in settings.layer]
    if flags.get("inputs") or any(isinstance(rule.inputs, Activations) for rule in rules):
        # The kernels that round inputs too are known to take only positive scales.
        flags.setdefault("signed_scales", False)
    methods = {rule.method: Method(algorithm=rule.method) for rule in rules if rule.method}
    inherited = [_overridden(rule, flags) for rule in stored.rules]
    if settings.algo:  # which holds for every layer
        inherited = [rule.model_copy(update={"method": None}) for rule in inherited]
    else:
        methods |= stored.methods
    if flags.get("quantize_unmatched", True):
        rules += inherited
    return fields | flags | {"rules": rules, "methods": methods}


def _scheme_flags(preset: Preset | None, stored: Recipe) -> dict[str, Any]:
    if preset is None or preset.bits == FLOAT_BITS:
        return {"quantize_unmatched": False, "inputs": None, "mix": preset and preset.mix}
    flags = preset_fields(preset) | {"inputs": preset.inputs, "mix": preset.mix}
    if preset.number_type == INTEGERS.name:
        flags["number_type"] = None  # as release 0.1.0 recorded it
    if preset.symmetric is None and stored.mix:
        flags["symmetric"] = True  # the recipe's came with its number type
    if preset.group_size is None and (stored.number_type or stored.inputs):
        flags["group_size"] = None  # the recipe's was chosen for another kind of scheme
    return flags


def _overridden(rule: Rule, flags: Mapping[str, Any]) -> Rule:
    """A flag such as --group-size holds for every layer, also where the file says otherwise."""
    changes = dict.fromkeys(flags.keys() & SCHEME_FIELDS)
    if (rule.number_type or rule.inputs) and "group_size" in changes:
        changes["group_size"] = flags["group_size"]  # which such a rule would not inherit
    return rule.model_copy(update=changes)


def type_defaults(settings: Settings, recipe: Recipe, able: Capabilities) -> dict[str, Any]:
    """The fields that follow from the number type, where the user has left them open."""
    name = recipe.number_type
    if name is None and INTEGERS not in able.number_types:
        name = able.number_types[0].name
    own = able.narrowed_to(name.strip().lower()) if name else None
    if own is None:
        return {}
    fields: dict[str, Any] = {"number_type": own.number_types[0].name}
    if not (settings.bits or settings.scheme) and len(own.bits) == 1:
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


def _layer_rule(text: str, presets: Presets) -> Rule:
    pattern, _, pairs = text.rpartition(":")
    where = f"--layer {text!r}"
    if not pattern or "=" not in pairs:
        raise RecipeError(f"{where} should look like self_attn:bits=8,group_size=32.")
    fields = parse_pairs(pairs, where)
    if "asym" in fields:
        fields["symmetric"] = not Settings.parse({"asym": fields.pop("asym")}, where).asym
    method = fields.pop("algo", "").strip().lower() or None
    if "scheme" in fields:
        preset = presets.scheme(fields.pop("scheme"))
        if preset is None or preset.bits == FLOAT_BITS:
            return _own_rule(pattern, "--layer", quantize=False)
        fields = {"inputs": "float"} | preset_fields(preset) | fields
    if unknown := fields.keys() - SCHEME_FIELDS:
        raise RecipeError(f"{where}: {min(unknown)} is no field of a scheme.")
    return _own_rule(pattern, "--layer", method=method, **fields)
