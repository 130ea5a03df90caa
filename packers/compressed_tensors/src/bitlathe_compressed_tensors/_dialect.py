"""Read a compressed-tensors config, or an llm-compressor recipe."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from bitlathe.contracts import Dialect, Reading, Recipe, Rule, Scheme
from bitlathe.errors import RecipeError
from bitlathe.manifest import INTEGERS
from bitlathe_compressed_tensors._arguments import OBSERVERS, ORDERS, Inputs, Weights
from bitlathe_compressed_tensors._sections import MODIFIERS, Config, GptqModifier, Group, Modifier

_WHERE = "in its compressed-tensors settings"
T = TypeVar("T")


def read(document: Mapping[str, Any]) -> Reading | None:
    if (
        str(document.get("quant_method")).lower() == "compressed-tensors"
        or "config_groups" in document
    ):
        return _reading(Config.parse(document, _WHERE), [])
    if any(key.endswith("_stage") for key in document):
        return _reading(*_only_modifier(document))
    return None


def has_group_index(config: Mapping[str, Any]) -> bool:
    groups = [g for g in config.get("config_groups", {}).values() if isinstance(g, dict)]
    orders = (str((group.get("weights") or {}).get("actorder")).lower() for group in groups)
    return any(ORDERS.get(order) == "dynamic" for order in orders)


def _only_modifier(document: Mapping[str, Any]) -> tuple[Modifier, list[str]]:
    skipped: list[str] = []

    def children(section: Any, ending: str) -> list[tuple[str, Any]]:
        if not isinstance(section, Mapping):
            raise RecipeError("its stages and modifier lists must be mappings.")
        skipped.extend(str(key) for key in section if not str(key).lower().endswith(ending))
        return [(str(k), v) for k, v in section.items() if str(k).lower().endswith(ending)]

    lists = [
        m for _, stage in children(document, "_stage") for _, m in children(stage, "_modifiers")
    ]
    found = [entry for modifiers in lists for entry in children(modifiers, "")]
    if unknown := [name for name, _ in found if name.lower() not in MODIFIERS]:
        raise RecipeError(f"no installed plugin provides {', '.join(unknown)}.")
    if len(found) != 1:
        names = ", ".join(name for name, _ in found) or "none"
        raise RecipeError(f"a run has exactly one algorithm, and its modifiers are: {names}.")
    name, fields = found[0]
    notes = [f"Keys with no effect here: {', '.join(skipped)}."] if skipped else []
    return MODIFIERS[name.lower()].parse(fields or {}, f"in {name}"), notes


def _reading(config: Config, notes: list[str]) -> Reading:
    groups = config.groups()
    weights = [group.weights for group in groups if group.weights]
    sections = [config.kv_cache_scheme, *(group.input_activations for group in groups)]
    inputs = [section for section in sections if section]
    notes = notes + _notes_on_keys(config, groups, weights, inputs)
    activations = _activation_fields(config, inputs)
    if not (weights or config.kv_cache_scheme):
        raise RecipeError("it gives no scheme for weights.")
    if not weights:
        alone = {"algorithm": "rtn", "format": "compressed_tensors", "quantize_unmatched": False}
        return Reading(Recipe.parse(alone | activations, _WHERE), notes)
    schemes = [scheme for group in groups if (scheme := group.scheme())]
    is_plain = all(s.number_type == INTEGERS.name and not s.inputs for s in schemes)

    order = _order(config, weights)
    # A checkpoint's config does not say what made it, unless it mentions act-order.
    algorithm: str | None = None if order == "none" else "gptq"
    options: dict[str, Any] = {}
    if isinstance(config, Modifier):
        algorithm, options = config.algorithm()
    if algorithm == "gptq":
        options["actorder"] = order
    elif order != "none":
        notes.append("actorder has no effect outside a GPTQModifier.")
    if dynamic := algorithm == "gptq" and order == "dynamic":
        notes.append(
            "compressed-tensors no longer loads dynamic act-order, so the recipe's format is "
            "auto_gptq. With --actorder static the result is portable, in any format."
        )
    observer = _agreed("observer", (OBSERVERS[(w.observer or "minmax").lower()] for w in weights))
    options |= _observer_options(observer, weights, notes)
    keeps_observer = algorithm or observer == "mse"
    if not keeps_observer and any(w.observer for w in weights):
        notes.append("observer has no effect: a config that names no algorithm gets the default's.")
    fields = {
        "algorithm": algorithm,
        "format": "auto_gptq" if dynamic else "compressed_tensors",
        "observer": observer if keeps_observer else None,
        "options": options,
        **_scheme_fields(schemes[0], is_plain),
        **activations,
        "inputs": schemes[0].inputs,
        "signed_scales": is_plain and algorithm not in ("gptq", "rtn"),
        "rules": _rules(config, groups, is_plain),
        "quantize_unmatched": False,
    }
    return Reading(Recipe.parse(fields, _WHERE), notes, regroups=dynamic)


def _activation_fields(config: Config, inputs: list[Inputs]) -> dict[str, Any]:
    static = [section for section in inputs if section.activations().static]
    observers = {OBSERVERS[(section.observer or "minmax").lower()] for section in static}
    return {
        "kv_cache": config.kv_cache_scheme and config.kv_cache_scheme.activations(),
        "range_observer": "mse" if "mse" in observers else None,
    }


def _notes_on_keys(
    config: Config, groups: list[Group], weights: list[Weights], inputs: list[Inputs]
) -> list[str]:
    Dialect.settle([config, *groups, *weights, *inputs])  # refuses everything in one message
    # A key may work in one section and not in another, so notes say where it stands.
    notes = Dialect.settle([config])
    notes += [f"In config_groups: {note}" for note in Dialect.settle(groups)]
    notes += [f"In weights: {note}" for note in Dialect.settle(weights)]
    notes += [f"In activations: {note}" for note in Dialect.settle(inputs)]
    if any(section.observer_kwargs for section in inputs):
        notes.append("The observer_kwargs of activations have no effect here.")
    ignores_targets = isinstance(config, Modifier) and not isinstance(config.scheme, str)
    if ignores_targets and "targets" in config.model_fields_set:
        notes.append("The modifier's own targets have no effect, as each group has its own.")
    return notes


def _order(config: Config, weights: list[Weights]) -> str:
    own = [w.actorder for w in weights]
    if not isinstance(config, GptqModifier):
        return _agreed("actorder", (order or "none" for order in own))
    fallback = config.actorder or "none"
    stated = [fallback] if config.actorder and "actorder" in config.model_fields_set else []
    return _agreed("actorder", [*stated, *(order or fallback for order in own)])


def _agreed(key: str, values: Iterable[T]) -> T:
    first, *others = dict.fromkeys(values)
    if others:
        raise RecipeError(f"it gives {key} as both {first} and {others[0]}; a run has one.")
    return first


def _observer_options(observer: str, weights: list[Weights], notes: list[str]) -> dict[str, Any]:
    given = dict(_agreed("observer_kwargs", (tuple(w.observer_kwargs.items()) for w in weights)))
    options: dict[str, Any] = {}
    if observer == "mse" and given.keys() & {"maxshrink", "grid"}:
        shrink, grid = given.pop("maxshrink", 0.2), given.pop("grid", 100)
        options = {"clip_min": 1 - shrink, "clip_steps": round(min(max(shrink * grid, 2), 1000))}
    if given:
        notes.append(f"These observer_kwargs have no effect here: {', '.join(given)}.")
    return options


def _scheme_fields(scheme: Scheme, is_plain: bool) -> dict[str, Any]:
    """A recipe of plain integers names no type, so that release 0.1.0's runs of it resume."""
    fields = {"bits": scheme.bits, "group_size": scheme.group_size, "symmetric": scheme.symmetric}
    kinds = {"number_type": scheme.number_type, "inputs": scheme.inputs or "float"}
    return fields if is_plain else fields | kinds


def _rules(config: Config, groups: list[Group], is_plain: bool) -> list[Rule]:
    """`ignore` wins; then whole names, regexes in alphabetical order, and classes."""
    targets = [_rule(t, g.scheme(), is_plain) for g in groups for t in g.targets]
    ranks = {"name": 0, "regex": 1, "class": 2}
    targets.sort(key=lambda rule: (ranks[rule.match], rule.pattern[4:-1] * (rule.match == "regex")))
    return [_rule(entry, None, is_plain) for entry in config.ignore] + targets


def _rule(entry: str, scheme: Scheme | None, is_plain: bool) -> Rule:
    pattern, match = entry, "class" if entry[:1].isupper() and "." not in entry else "name"
    if entry.startswith("re:"):
        pattern, match = f"^(?:{entry[3:]})", "regex"
    fields = _scheme_fields(scheme, is_plain) if scheme else {"quantize": False}
    return Rule.parse({"pattern": pattern, "match": match, **fields}, f"for {entry!r}")
