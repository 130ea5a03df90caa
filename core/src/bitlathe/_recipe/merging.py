"""Merge the user's flags, a recipe file and the defaults, and select the plugins."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from bitlathe._plugins.discovery import PASSING_KINDS, RESERVED_OPTIONS, Catalog, Plugin
from bitlathe._plugins.selection import always_on
from bitlathe._recipe.defaults import Defaults
from bitlathe._recipe.files import locate_recipe, read_recipe
from bitlathe._recipe.methods import (
    choose_algorithm,
    choose_steps,
    default_observer,
    plugins_of,
    resolve_method,
)
from bitlathe._recipe.options import (
    refuse_stray_options,
    resolve_options,
    written_for,
)
from bitlathe._recipe.overrides import (
    DATASET_FIELDS,
    describe_dataset,
    override,
    type_defaults,
)
from bitlathe._recipe.places import recall
from bitlathe._recipe.presets import FLOAT_SCHEME, Presets, preset_fields
from bitlathe._recipe.record import Provenance
from bitlathe._recipe.request import Request
from bitlathe._recipe.settings import (
    DEFAULT_ALLOCATOR,
    DEFAULT_FORMAT,
    DEFAULT_RANGE_OBSERVER,
    NO_WEIGHTS_ALGORITHM,
    Settings,
)
from bitlathe._support.text import flag
from bitlathe.contracts import Reading, Recipe, Scheme
from bitlathe.errors import RecipeError

_CALIBRATION_FLAGS = (
    *DATASET_FIELDS,
    *("blend", "nsamples", "seqlen", "batch_size", "offload_activations", "effort", "max_memory"),
)
_WEIGHT_FLAGS = {
    *("recipe", "algo", "observer", "start", "step", "steps", "effort", "scheme", "bits"),
    *("group_size", "number_type", "asym", "signed_scales", "ignore", "layer", "lm_head"),
    *("embedding_bits", "target_bits", "target_size"),
}
_IDENTIFYING_FIELDS = {"algorithm", "format", "options", "bits", "group_size", "nsamples", "seqlen"}
# `steps` is Python's word for the repeated flag.
_KEYWORDS = {*Settings.model_fields, "steps"}


def make_request(
    keywords: Mapping[str, Any], catalog: Catalog, begun: Recipe | None = None
) -> Request:
    """`begun` is the recipe of another release's unfinished run, if this one is to resume it."""
    given = {name: value for name, value in keywords.items() if value is not None}
    # A flag that the core gained after a plugin was written gives way to that plugin's option.
    installed = {name for plugin in catalog.with_flags() for name in plugin.option_names}
    if disputed := (_KEYWORDS - RESERVED_OPTIONS) & installed & given.keys():
        undisputed = {name: given[name] for name in given.keys() - disputed}
        plain = _request(undisputed, _KEYWORDS, catalog, begun)
        selected = [plain.algorithm, *plain.packers, *plain.helpers]
        disputed &= {name for plugin in selected for name in plugin.option_names}
    request = _request(given, _KEYWORDS - disputed, catalog, begun)
    for name in () if request.needs_data else _CALIBRATION_FLAGS:
        if getattr(request.settings, name) is not None:
            algorithm = request.algorithm
            raise RecipeError(f"The {algorithm} uses no data, so {flag(name)} has no effect.")
    return request


def resuming(request: Request, keywords: Mapping[str, Any], begun: Recipe) -> Request:
    """With the defaults of the release that began a run, if the keywords are that run's."""
    earlier = make_request(keywords, request.catalog, begun)
    asked, stored = (
        own.model_dump(include=_IDENTIFYING_FIELDS, exclude_none=True)
        for own in (earlier.recipe, begun)
    )
    for own in (asked, stored):
        own |= {name: value for name, value in own.pop("options").items() if value is not None}
    if any(stored.get(name) != value for name, value in asked.items()):
        return request
    if earlier.recipe == request.recipe:
        return earlier
    note = (
        "The unfinished run is another release's, so that one's algorithm, steps and blend hold. "
        "For today's, choose another folder."
    )
    return replace(earlier, notes=[*earlier.notes, note])


def _request(
    given: Mapping[str, Any], own: set[str], catalog: Catalog, begun: Recipe | None
) -> Request:
    options = {name: value for name, value in given.items() if name not in own}
    settings = _settings({name: value for name, value in given.items() if name in own})
    reading, repeats, recipe_file = _read(settings.recipe, catalog)
    stored, notes = reading.recipe, list(reading.notes)
    presets = Presets(catalog, settings.format)
    tuning = {name for plugin in catalog.working("algorithm") for name in plugin.option_names}
    weight_flags = _WEIGHT_FLAGS | tuning
    has_cache = settings.kv_cache and presets.kv_cache(settings.kv_cache)
    if has_cache and not given.keys() & weight_flags:
        notes.append("Only the KV cache is quantized: add --scheme or --bits for the weights.")
        alone = {"scheme": FLOAT_SCHEME, "algo": NO_WEIGHTS_ALGORITHM}
        settings = settings.model_copy(update=alone)
    if presets.is_float_mix(settings.scheme) and given.keys() & weight_flags == {"scheme"}:
        settings = settings.model_copy(update={"algo": NO_WEIGHTS_ALGORITHM})
    if repeats and stored.dataset and (places := recall(stored.dataset, repeats.data_digest)):
        stored = stored.model_copy(update={"dataset": describe_dataset(places[0])})

    recipe = Recipe.parse(override(stored, settings, presets), "Option")
    defaults = Defaults(settings, begun)
    algorithm = choose_algorithm(defaults, recipe, options, catalog)
    resolved = resolve_options(algorithm, stored, defaults.options(algorithm) | options)
    is_recipes_own = algorithm.name == stored.algorithm
    start = settings.start or (stored.start if is_recipes_own else None)
    starter = _starter(algorithm, start, resolved, catalog)
    if starter:
        if is_recipes_own and not stored.start:
            implied = algorithm.manifest.starts_from(algorithm.options(stored.options))
            stored = stored.model_copy(update={"start": implied})
        resolved = _starter_options(starter, stored, options) | resolved

    packers = catalog.packers(recipe.format or DEFAULT_FORMAT)
    if not settings.format and len(packers) == 1:
        packers = [presets.format_for(recipe, packers[0])]
    helpers = _helpers(settings, stored, starter or algorithm, resolved, catalog)
    range_observer = _range_observer(recipe, settings, catalog)
    passing: dict[str, Any] = {}
    for plugin in filter(None, [*packers, *helpers, range_observer]):
        owner = passing if plugin.kind in PASSING_KINDS else resolved
        owner |= resolve_options(plugin, stored, options)
    selected = [algorithm, *filter(None, [starter, range_observer]), *packers, *helpers]
    methods = {k: resolve_method(m, settings, options, catalog) for k, m in recipe.methods.items()}
    partial_users = [p for method in methods.values() for p in plugins_of(method, catalog)]
    refuse_stray_options(options, catalog, [*selected, *partial_users])
    taken = {name for plugin in selected for name in written_for(plugin, stored)}
    if dropped := sorted(stored.options.keys() - taken):
        notes.append(f"These options of the recipe are for other plugins: {', '.join(dropped)}.")

    fields = dict(recipe) | {
        "algorithm": algorithm.name,
        "start": start,
        "observer": helpers[0].name,
        "range_observer": range_observer and range_observer.name,
        "format": ",".join(packer.name for packer in packers),
        "mix": recipe.mix if recipe.mix in packers[0].manifest.presets else None,
        "options": resolved,
        "steps": choose_steps(defaults, recipe, algorithm, presets, catalog),
        "blend": defaults.blend(stored),
        "methods": methods,
        **type_defaults(settings, recipe, packers[0].capabilities(resolved)),
    }
    return Request(
        catalog=catalog,
        settings=settings,
        recipe=Recipe.parse(fields, "Option"),
        algorithm=algorithm,
        starter=starter,
        range_observer=range_observer,
        packers=packers,
        helpers=helpers,
        options=passing | resolved,
        notes=notes,
        repeats=repeats,
        recipe_file=recipe_file,
        alternatives=_alternatives(settings, presets, packers),
        leaves_bits_open=defaults.leaves_bits_open,
    )


def _settings(given: dict[str, Any]) -> Settings:
    if "steps" in given and "step" not in given:
        given["step"] = given.pop("steps")
    for name in ("ignore", "layer", "disable", "runtime", "step"):
        if isinstance(given.get(name), str):
            given[name] = [given[name]]
    return Settings.parse(given, "Option")


def _read(source: Any, catalog: Catalog) -> tuple[Reading, Provenance | None, Path | None]:
    if source is None:
        return Reading(Recipe()), None, None
    path = locate_recipe(str(source), catalog) if isinstance(source, str | os.PathLike) else None
    return *read_recipe(path or source, catalog), path


def _starter(
    algorithm: Plugin, start: str | None, options: Mapping[str, Any], catalog: Catalog
) -> Plugin | None:
    if not (name := start or algorithm.manifest.starts_from(algorithm.options(options))):
        return None
    if "start" not in algorithm.manifest.features:
        raise RecipeError(f"The {algorithm} refines no other's result, so --start has no effect.")
    return catalog.get("algorithm", name)


def _starter_options(starter: Plugin, stored: Recipe, given: Mapping[str, Any]) -> dict[str, Any]:
    """Only those that are not defaults, so that a warm start of release 0.1.0 resumes."""
    options = starter.options(resolve_options(starter, stored, given))
    if starter.manifest.starts_from(options) or starter.manifest.regroups(options):
        raise RecipeError(f"With these options, the {starter} cannot be started from.")
    return options.model_dump(mode="json", exclude_defaults=True)


def _helpers(
    settings: Settings, stored: Recipe, first: Plugin, options: Mapping[str, Any], catalog: Catalog
) -> list[Plugin]:
    """`first` is the algorithm that chooses the grids."""
    name = settings.observer or stored.observer or default_observer(first, options)
    observer = catalog.get("observer", name)
    helpers = [observer, *always_on(catalog, ("adapter", "listener"), settings.disable)]
    if settings.has_budget:
        helpers.append(catalog.get("allocator", settings.allocator or DEFAULT_ALLOCATOR))
    return helpers


def _range_observer(recipe: Recipe, settings: Settings, catalog: Catalog) -> Plugin | None:
    if not any(each.static for each in recipe.activations):
        if settings.range_observer:
            raise RecipeError(
                "No activation has a static range, so --range-observer has no effect."
            )
        return None
    observer = catalog.get("observer", recipe.range_observer or DEFAULT_RANGE_OBSERVER)
    if "ranges" not in observer.manifest.features:
        able = [p.name for p in catalog.working("observer") if "ranges" in p.manifest.features]
        raise RecipeError(f"The {observer} chooses no ranges. These do: {', '.join(able)}.")
    return observer


def _alternatives(settings: Settings, presets: Presets, packers: list[Plugin]) -> list[Scheme]:
    if not settings.has_budget:
        return []
    names: tuple[str, ...] = ()
    if settings.scheme:
        preset = presets.scheme(settings.scheme)
        if not (preset and preset.alternatives):
            raise RecipeError(
                f"--scheme {settings.scheme} fixes the size, so give only one of it and a budget."
            )
        names = preset.alternatives
    elif len(packers) == 1 and not (settings.number_type or settings.group_size):
        names = packers[0].manifest.budget_presets
    return [Scheme(**preset_fields(other)) for other in filter(None, map(presets.scheme, names))]
