"""Read a compressed-tensors config, or an llm-compressor recipe."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from bitlathe.contracts import Dialect, Method, Reading, Recipe, Rule, Scheme, Step
from bitlathe.errors import RecipeError
from bitlathe.manifest import INTEGERS
from bitlathe_compressed_tensors._arguments import OBSERVERS, ORDERS, Inputs, Weights
from bitlathe_compressed_tensors._modifiers import Modifier
from bitlathe_compressed_tensors._sections import Config
from bitlathe_compressed_tensors._stages import is_recipe, read_stages
from bitlathe_compressed_tensors._step_modifiers import rotating_step
from bitlathe_compressed_tensors._targets import as_rule, in_order

_WHERE = "in its compressed-tensors settings"
_UNSTATED = ""
"""As a method's algorithm: the planner's default."""


def read(document: Mapping[str, Any]) -> Reading | None:
    if (
        str(document.get("quant_method")).lower() == "compressed-tensors"
        or "config_groups" in document
    ):
        return _read_config(Config.parse(document, _WHERE))
    if is_recipe(document):
        stages = read_stages(document)
        return _reading(stages.roundings, stages.steps, stages.notes)
    return None


def has_group_index(config: Mapping[str, Any]) -> bool:
    groups = [g for g in config.get("config_groups", {}).values() if isinstance(g, dict)]
    orders = (str((group.get("weights") or {}).get("actorder")).lower() for group in groups)
    return any(ORDERS.get(order) == "dynamic" for order in orders)


def _read_config(config: Config) -> Reading:
    transforms = config.transform_config
    if not (transforms and transforms.config_groups):
        return _reading([config], [], [])
    # Ours are named by their side and size, and llm-compressor's as in the papers.
    names = [name.lower()[: 1 + name.lower().startswith("r")] for name in transforms.config_groups]
    sizes = {group.head_dim for group in transforms.config_groups.values() if group.online}
    step = rotating_step(names, sizes.pop() if len(sizes) == 1 else None)
    notes = ["Of transform_config, only the rotations R1, R2, R4, u and v are made again."]
    reading = _reading([config], [step] if step else [], notes)
    return replace(reading, rotations=transforms.rotations())


def _reading(configs: Sequence[Config], steps: Sequence[Step], notes: list[str]) -> Reading:
    notes = notes + _notes_on_keys(configs)
    fields = {"format": "compressed_tensors", "quantize_unmatched": False, "steps": steps}
    fields |= _activation_fields(configs)
    # A later modifier replaces what an earlier one gave a layer, and the first rule decides.
    rounding = [c for c in reversed(configs) if any(group.weights for group in c.groups())]
    if not rounding:
        if not (fields["kv_cache"] or steps):
            raise RecipeError("it gives no scheme for weights.")
        algorithm = "rtn" if fields["kv_cache"] else None
        return Reading(Recipe.parse(fields | {"algorithm": algorithm}, _WHERE), notes)

    schemes = [scheme for c in rounding for group in c.groups() if (scheme := group.scheme())]
    is_plain = all(s.number_type == INTEGERS.name and not s.inputs for s in schemes)
    rules, methods = _rules_and_methods(rounding, is_plain, notes)
    main = methods.pop(None)
    everything = [main, *methods.values()]
    if dynamic := any(method.options.get("actorder") == "dynamic" for method in everything):
        fields["format"] = "auto_gptq"
        notes.append(
            "compressed-tensors no longer loads dynamic act-order, so it is written as "
            "auto_gptq. With --actorder static the result is portable, in any format."
        )
    fields |= _scheme_fields(schemes[0], is_plain) | {
        "inputs": schemes[0].inputs,
        "algorithm": main.algorithm or None,
        "observer": main.observer,
        "options": main.options,
        "methods": methods,
        "signed_scales": is_plain and main.algorithm in (_UNSTATED, "autoround"),
        "rules": rules,
        "batch_size": next(filter(None, (getattr(c, "batch_size", None) for c in rounding)), None),
    }
    return Reading(Recipe.parse(fields, _WHERE), list(dict.fromkeys(notes)), regroups=dynamic)


def _rules_and_methods(
    configs: Sequence[Config], is_plain: bool, notes: list[str]
) -> tuple[list[Rule], dict[str | None, Method]]:
    """The first method, under None, is the recipe's own."""
    rules: list[Rule] = []
    methods: dict[str | None, Method] = {}
    for config in configs:
        ignored = [as_rule(entry, quantize=False) for entry in config.ignore]
        # What one modifier ignores, an earlier one may still round.
        is_last = config is configs[-1]
        targets = []
        for group in config.groups():
            own: dict[str, Any] = {"quantize": False}
            if group.weights and (scheme := group.scheme()):
                name = _name_of(_method(config, group.weights, is_plain, notes), methods)
                own = _scheme_fields(scheme, is_plain) | {"method": name}
            own["unless"] = () if is_last else ignored
            targets += [as_rule(entry, **own) for entry in group.targets]
        rules += (ignored if is_last else []) + in_order(targets)
    return rules, methods


def _name_of(method: Method, methods: dict[str | None, Method]) -> str | None:
    """Its key in `methods`, to which it is added if it is new."""
    for name, known in methods.items():
        # A config names no algorithm for its groups, so they all get the first one's.
        if known == method or _UNSTATED in (known.algorithm, method.algorithm):
            return name
    name = method.algorithm if methods else None
    if name and name in methods:
        name = f"{method.algorithm} {len(methods) + 1}"
    methods[name] = method
    return name


def _method(config: Config, weights: Weights, is_plain: bool, notes: list[str]) -> Method:
    algorithm, options = config.algorithm()
    order, stated = config.order(weights), (weights.observer or "minmax").lower()
    if algorithm is None and order != "none":
        algorithm = "gptq"
    if order == "dynamic" and isinstance(config, Modifier) and not is_plain:
        order = "static"
        notes.append("No reader loads dynamic act-order with this scheme, so it runs as static.")
    if algorithm == "gptq":
        options["actorder"] = order
    elif order != "none":
        notes.append("actorder has no effect outside a GPTQModifier.")
    if algorithm == "rtn" and "imatrix" in stated:
        algorithm = "imatrix"
    observer: str | None = OBSERVERS[stated]
    options |= _observer_options(OBSERVERS[stated], weights, notes)
    if algorithm is None and observer != "mse":
        observer = None
        if weights.observer:
            notes.append(
                "observer has no effect: a config that names no algorithm gets the default's."
            )
    return Method(algorithm=algorithm or _UNSTATED, observer=observer, options=options)


def _observer_options(observer: str, weights: Weights, notes: list[str]) -> dict[str, Any]:
    given = dict(weights.observer_kwargs)
    options: dict[str, Any] = {}
    if observer == "mse" and given.keys() & {"maxshrink", "grid"}:
        try:
            shrink, grid = float(given.pop("maxshrink", 0.2)), float(given.pop("grid", 100))
        except (TypeError, ValueError):
            raise RecipeError("maxshrink and grid in observer_kwargs must be numbers.") from None
        options = {"clip_min": 1 - shrink, "clip_steps": round(min(max(shrink * grid, 2), 1000))}
    if given:
        notes.append(f"These observer_kwargs have no effect here: {', '.join(given)}.")
    return options


def _inputs(config: Config) -> list[Inputs]:
    sections = [config.kv_cache_scheme, *(group.input_activations for group in config.groups())]
    return [section for section in sections if section]


def _activation_fields(configs: Sequence[Config]) -> dict[str, Any]:
    static = [each for config in configs for each in _inputs(config) if each.activations().static]
    observers = {OBSERVERS[(section.observer or "minmax").lower()] for section in static}
    caches = [config.kv_cache_scheme for config in configs if config.kv_cache_scheme]
    return {
        "kv_cache": caches[-1].activations() if caches else None,
        "range_observer": "mse" if "mse" in observers else None,
    }


def _notes_on_keys(configs: Sequence[Config]) -> list[str]:
    groups = [group for config in configs for group in config.groups()]
    weights = [group.weights for group in groups if group.weights]
    inputs = [section for config in configs for section in _inputs(config)]
    Dialect.settle([*configs, *groups, *weights, *inputs])  # refuses everything in one message
    # A key may work in one section and not in another, so notes say where it stands.
    notes = Dialect.settle(configs)
    notes += [f"In config_groups: {note}" for note in Dialect.settle(groups)]
    notes += [f"In weights: {note}" for note in Dialect.settle(weights)]
    notes += [f"In activations: {note}" for note in Dialect.settle(inputs)]
    if any(section.observer_kwargs for section in inputs):
        notes.append("The observer_kwargs of activations have no effect here.")
    modifiers = (config for config in configs if isinstance(config, Modifier))
    if any("targets" in m.model_fields_set and not m.uses_own_targets for m in modifiers):
        notes.append("The modifier's own targets have no effect, as each group has its own.")
    return notes


def _scheme_fields(scheme: Scheme, is_plain: bool) -> dict[str, Any]:
    """A recipe of plain integers names no type, so that release 0.1.0's runs of it resume."""
    fields = {"bits": scheme.bits, "group_size": scheme.group_size, "symmetric": scheme.symmetric}
    kinds = {"number_type": scheme.number_type, "inputs": scheme.inputs or "float"}
    return fields if is_plain else fields | kinds
