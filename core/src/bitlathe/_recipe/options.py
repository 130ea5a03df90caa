"""Give each option to the plugin that it belongs to."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from bitlathe._plugins.discovery import Catalog, Plugin
from bitlathe._recipe.settings import PREFERRED_ALGORITHMS, Settings
from bitlathe._support.text import flag
from bitlathe.contracts import Recipe, Step
from bitlathe.errors import RecipeError
from bitlathe.manifest import Options


def parse_pairs(text: str, where: str) -> dict[str, Any]:
    """`a=1,b-c=2` as a dict."""
    pairs = {}
    for pair in text.split(","):
        key, equals, value = pair.partition("=")
        key = key.strip().lower().replace("-", "_")
        if not equals or key in pairs:
            raise RecipeError(f"{where} needs settings such as a=1,b=2 after its colon, each once.")
        pairs[key] = value
    return pairs


def resolve_step(given: Any, catalog: Catalog) -> Step:
    """Takes `name:a=1`, a `Step`, or a dict of a name and options. Fills in the defaults."""
    if isinstance(given, str):
        name, colon, pairs = given.partition(":")
        given = {"name": name, "options": parse_pairs(pairs, f"--step {given!r}") if colon else {}}
    step = Step.parse(given, "A step")
    plugin = catalog.get("step", step.name)
    if unknown := {str(key).strip().lower() for key in step.options} - plugin.option_names:
        known = ", ".join(sorted(plugin.option_names)) or "none"
        raise RecipeError(f"The {plugin} has no option {min(unknown)}. It has: {known}.")
    options = plugin.manifest.options.parse(step.options, f"The {plugin}")
    return step.model_copy(update={"name": plugin.name, "options": options.model_dump(mode="json")})


def default_algorithm(default: str, options: Mapping[str, Any], catalog: Catalog) -> str:
    """The default, unless the options given, such as --iters, belong to another algorithm."""
    algorithms = {plugin.name: plugin.option_names for plugin in catalog.working("algorithm")}
    preferred = [name for name in (default, *PREFERRED_ALGORITHMS) if name in algorithms]
    # Installing an algorithm must not change what a command means that worked without it.
    asked = {option for name in preferred for option in algorithms[name] if option in options}
    for option in options:
        owners = {p.kind for p in catalog.with_flags() if option in p.option_names}
        if owners == {"algorithm"}:
            asked.add(option)
    if not asked:
        return default
    fitting = [name for name, own in algorithms.items() if asked <= own]
    only = fitting[0] if len(fitting) == 1 else default
    return next((name for name in preferred if name in fitting), only)


def resolve_options(plugin: Plugin, stored: Recipe, given: Mapping[str, Any]) -> dict[str, Any]:
    model: type[Options] = plugin.manifest.options
    own = {name: value for name, value in given.items() if name in plugin.option_names}
    merged = model.override(written_for(plugin, stored), own)
    return model.parse(merged, f"The {plugin}").model_dump(mode="json")


def written_for(plugin: Plugin, recipe: Recipe) -> dict[str, Any]:
    """The recipe's options for `plugin`. Those for a rival of its kind mean something else."""
    algorithms = recipe.algorithm and f"{recipe.algorithm},{recipe.start}"
    observers = recipe.observer and f"{recipe.observer},{recipe.range_observer}"
    chosen = {"algorithm": algorithms, "observer": observers, "packer": recipe.format}
    names = chosen.get(plugin.kind)
    if names and plugin.name.lower() not in names.lower().split(","):
        return {}
    return {name: value for name, value in recipe.options.items() if name in plugin.option_names}


def refuse_stray_options(
    given: Mapping[str, Any], catalog: Catalog, selected: list[Plugin]
) -> None:
    for name in given:
        if not any(name in plugin.manifest.options.model_fields for plugin in selected):
            raise RecipeError(_explain_stray_option(name, catalog, selected))


def _explain_stray_option(name: str, catalog: Catalog, selected: list[Plugin]) -> str:
    working = catalog.with_flags()
    owners = [str(plugin) for plugin in working if name in plugin.manifest.options.model_fields]
    if owners:
        chosen = ", ".join(str(p) for p in selected if p.kind not in ("adapter", "listener"))
        return f"{flag(name)} belongs to the {' and the '.join(owners)}; this run has {chosen}."
    known = [*Settings.model_fields, *(f for p in working for f in p.manifest.options.model_fields)]
    near = get_close_matches(name, known, n=1)
    return f"There is no option '{name}'." + (f" Did you mean '{near[0]}'?" if near else "")
