"""Merge the user's flags, a recipe file and the defaults, and select the plugins."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from pathlib import Path
from typing import Any

from bitlathe._model.files import Access, Location, ModelFiles
from bitlathe._plugins.discovery import PASSING_KINDS, RESERVED_OPTIONS, Catalog, Plugin
from bitlathe._plugins.selection import Plugins, always_on
from bitlathe._recipe.files import locate_recipe, read_recipe
from bitlathe._recipe.methods import (
    choose_steps,
    default_observer,
    plugins_of,
    resolve_method,
    step_named_as_algorithm,
)
from bitlathe._recipe.options import (
    default_algorithm,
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
from bitlathe._recipe.record import PYTHON_DATA, Provenance
from bitlathe._recipe.settings import (
    CACHE_ONLY_ALGORITHM,
    DEFAULT_ALLOCATOR,
    DEFAULT_FORMAT,
    DEFAULT_RANGE_OBSERVER,
    Settings,
)
from bitlathe._support.text import flag
from bitlathe.contracts import DataSource, Reading, Recipe, Scheme
from bitlathe.errors import DataError, RecipeError
from bitlathe.manifest import Capabilities

_STREAMS = {"none": 0, "inputs": 1, "reference": 2}
_CALIBRATION_FLAGS = (
    *DATASET_FIELDS,
    *("nsamples", "seqlen", "batch_size", "offload_activations", "effort", "max_memory"),
)
_WEIGHT_FLAGS = {
    *("recipe", "algo", "observer", "start", "step", "steps", "effort", "scheme", "bits"),
    *("group_size", "number_type", "asym", "signed_scales", "ignore", "layer", "lm_head"),
    *("target_bits", "target_size"),
}
# `steps` is Python's word for the repeated flag.
_KEYWORDS = {*Settings.model_fields, "steps"}


@dataclass(frozen=True)
class Request:
    """All that the user asked for, with the plugins that it selects."""

    catalog: Catalog
    settings: Settings
    recipe: Recipe
    algorithm: Plugin
    starter: Plugin | None
    """The algorithm whose results `algorithm` refines."""
    range_observer: Plugin | None
    """Only where activations have static ranges."""
    packers: list[Plugin]
    helpers: list[Plugin]
    """The observer, the adapters, the listeners, and the allocator if there is a budget."""
    options: dict[str, Any]
    """The options of all but the steps. The recipe keeps those that decide the weights."""
    notes: list[str]
    repeats: Provenance | None
    """The earlier run whose record is the recipe."""
    recipe_file: Path | None
    alternatives: list[Scheme]
    """What a budget may choose in place of a preset."""

    @property
    def companions(self) -> list[Plugin]:
        steps = [self.catalog.get("step", step.name) for step in self.recipe.steps]
        return [*steps, *filter(None, [self.starter, self.range_observer])]

    @property
    def method_plugins(self) -> list[Plugin]:
        return [
            p for method in self.recipe.methods.values() for p in plugins_of(method, self.catalog)
        ]

    @property
    def regroups(self) -> bool:
        algorithms = [(self.algorithm, self.options)]
        for method in self.recipe.methods.values():
            algorithms.append((self.catalog.get("algorithm", method.algorithm), method.options))
        return any(algorithm.regroups(options) for algorithm, options in algorithms)

    @property
    def streams(self) -> int:
        """How many copies of the calibration data go through the model: quantized, then float."""
        plugins = self.algorithm, *self.companions, *self.method_plugins
        users = (plugin for plugin in plugins if plugin.kind != "observer")
        return max(bool(self.range_observer), *(_STREAMS[p.manifest.calibration] for p in users))

    @property
    def needs_data(self) -> bool:
        return self.streams > 0 or self.settings.has_budget

    @property
    def grid_plugins(self) -> list[Plugin]:
        """Those that may make or judge a grid. A step without data only rewrites floats."""
        helpers = [p for p in self.helpers if p.kind in ("observer", "allocator")]
        steps = [p for p in self.companions if p.kind == "step"]
        calibrated = [step for step in steps if step.manifest.calibration != "none"]
        starters = filter(None, [self.starter])
        return [self.algorithm, *calibrated, *starters, *self.method_plugins, *helpers]

    @property
    def formats(self) -> list[Capabilities]:
        return [packer.capabilities(self.options) for packer in self.packers]

    @property
    def data(self) -> DataSource:
        recipe, source = self.recipe, self.settings.dataset
        if source is None:
            source = self._recorded_data()
        return DataSource(
            source, recipe.dataset_config, recipe.dataset_split, recipe.dataset_column
        )

    @property
    def inputs(self) -> list[Path]:
        """The user's own files that the run reads."""
        dataset = self.recipe.dataset
        return [Path(path) for path in (self.recipe_file, dataset) if path and os.path.exists(path)]

    def files(self, model: Location) -> ModelFiles:
        settings, revision = self.settings, self.settings.revision
        # A record that is repeated pins the commit of its own Hub model.
        if self.repeats and self.repeats.source == str(model) and not os.path.exists(model):
            revision = revision or self.repeats.revision
        return ModelFiles(model, Access(settings.trust_remote_code, settings.disable), revision)

    def load_plugins(self, listeners: Sequence[object] | None) -> Plugins:
        """With None, no listener takes part, since one process speaks for a run."""
        helpers = [p for p in self.helpers if listeners is not None or p.kind != "listener"]
        options = chain((step.options for step in self.recipe.steps), repeat(self.options))
        companions = [Plugins([p], own) for p, own in zip(self.companions, options, strict=False)]
        selected = [self.algorithm, self.packers[0], *helpers]
        methods = {
            name: Plugins(plugins_of(method, self.catalog), method.options)
            for name, method in self.recipe.methods.items()
        }
        return Plugins(selected, self.options, listeners or (), companions, methods)

    def _recorded_data(self) -> str | None:
        name = self.recipe.dataset
        if name == PYTHON_DATA:
            raise DataError("The recipe's data was given in Python: pass it again as the dataset.")
        if self.repeats and name and name.startswith(("./", "/")) and not os.path.exists(name):
            raise DataError(f"The recipe's data, {name}, is not here: pass it as --dataset.")
        return name


def make_request(keywords: Mapping[str, Any], catalog: Catalog) -> Request:
    given = {name: value for name, value in keywords.items() if value is not None}
    # A flag that the core gained after a plugin was written gives way to that plugin's option.
    installed = {name for plugin in catalog.with_flags() for name in plugin.option_names}
    if disputed := (_KEYWORDS - RESERVED_OPTIONS) & installed & given.keys():
        undisputed = {name: given[name] for name in given.keys() - disputed}
        plain = _request(undisputed, _KEYWORDS, catalog)
        selected = [plain.algorithm, *plain.packers, *plain.helpers]
        disputed &= {name for plugin in selected for name in plugin.option_names}
    request = _request(given, _KEYWORDS - disputed, catalog)
    for name in () if request.needs_data else _CALIBRATION_FLAGS:
        if getattr(request.settings, name) is not None:
            algorithm = request.algorithm
            raise RecipeError(f"The {algorithm} uses no data, so {flag(name)} has no effect.")
    return request


def _request(given: Mapping[str, Any], own: set[str], catalog: Catalog) -> Request:
    options = {name: value for name, value in given.items() if name not in own}
    settings = _settings({name: value for name, value in given.items() if name in own})
    reading, repeats, recipe_file = _read(settings.recipe, catalog)
    stored, notes = reading.recipe, list(reading.notes)
    presets = Presets(catalog, settings.format)
    tuning = {name for plugin in catalog.working("algorithm") for name in plugin.option_names}
    has_cache = settings.kv_cache and presets.kv_cache(settings.kv_cache)
    if has_cache and not given.keys() & (_WEIGHT_FLAGS | tuning):
        notes.append("Only the KV cache is quantized: add --scheme or --bits for the weights.")
        alone = {"scheme": FLOAT_SCHEME, "algo": CACHE_ONLY_ALGORITHM}
        settings = settings.model_copy(update=alone)
    if repeats and stored.dataset and (places := recall(stored.dataset, repeats.data_digest)):
        stored = stored.model_copy(update={"dataset": describe_dataset(places[0])})

    name = settings.algo or stored.algorithm or default_algorithm(settings, options, catalog)
    if shorthand := step_named_as_algorithm(settings.algo, catalog):
        name = shorthand.manifest.as_algorithm
    algorithm = catalog.get("algorithm", name)
    preset = algorithm.manifest.efforts.get(settings.effort, {})
    resolved = resolve_options(algorithm, stored, {**preset, **options})
    is_recipes_own = algorithm.name == stored.algorithm
    start = settings.start or (stored.start if is_recipes_own else None)
    starter = _starter(algorithm, start, resolved, catalog)
    if starter:
        if is_recipes_own and not stored.start:
            implied = algorithm.manifest.starts_from(algorithm.options(stored.options))
            stored = stored.model_copy(update={"start": implied})
        resolved = _starter_options(starter, stored, options) | resolved

    recipe = Recipe.parse(override(stored, settings, presets), "Option")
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
        "options": resolved,
        "steps": choose_steps(settings, stored, algorithm, presets, catalog),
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
        alternatives=_alternatives(settings, presets),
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


def _alternatives(settings: Settings, presets: Presets) -> list[Scheme]:
    if not (settings.scheme and settings.has_budget):
        return []
    preset = presets.scheme(settings.scheme)
    if not (preset and preset.alternatives):
        raise RecipeError(
            f"--scheme {settings.scheme} fixes the size, so give only one of it and a budget."
        )
    others = filter(None, map(presets.scheme, preset.alternatives))
    return [Scheme(**preset_fields(other)) for other in others]
