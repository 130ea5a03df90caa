"""Lay the user's flags over a recipe file and the defaults, and select the plugins."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from bitlathe._model.files import Access, Location, ModelFiles
from bitlathe._plugins.discovery import PASSING_KINDS, Catalog, Plugin
from bitlathe._plugins.selection import always_on
from bitlathe._recipe.files import locate_recipe, read_recipe
from bitlathe._recipe.places import public_name, recall
from bitlathe._recipe.record import PYTHON_DATA, Provenance
from bitlathe._recipe.settings import (
    BEST_EFFORT_ALGORITHM,
    DEFAULT_ALGORITHM,
    DEFAULT_ALLOCATOR,
    DEFAULT_FORMAT,
    PREFERRED_ALGORITHMS,
    Settings,
)
from bitlathe._support.text import flag
from bitlathe.contracts import DataSource, Reading, Recipe, Rule
from bitlathe.contracts._recipe import SCHEME_FIELDS
from bitlathe.errors import DataError, RecipeError
from bitlathe.manifest import Capabilities, Options

_STREAMS = {"none": 0, "inputs": 1, "reference": 2}
_DATASET_FIELDS = ("dataset", "dataset_config", "dataset_split", "dataset_column")
_CALIBRATION_FIELDS = (*_DATASET_FIELDS, "nsamples", "seqlen", "batch_size", "offload_activations")
_SHARED_FIELDS = [name for name in Settings.model_fields if name in Recipe.model_fields]


@dataclass(frozen=True)
class Request:
    """All that the user asked for, with the plugins that it selects."""

    catalog: Catalog
    settings: Settings
    recipe: Recipe
    algorithm: Plugin
    packers: list[Plugin]
    helpers: list[Plugin]
    """The observer, the adapters, the listeners, and the allocator if there is a budget."""
    options: dict[str, Any]
    """All plugins' options. The recipe keeps those that decide the weights."""
    notes: list[str]
    repeats: Provenance | None
    """The earlier run whose record is the recipe."""
    recipe_file: Path | None

    @property
    def streams(self) -> int:
        """How many copies of the calibration data go through the model: quantized, then float."""
        return _STREAMS[self.algorithm.manifest.calibration]

    @property
    def needs_data(self) -> bool:
        return self.streams > 0 or self.settings.has_budget

    def files(self, model: Location) -> ModelFiles:
        settings, revision = self.settings, self.settings.revision
        # A record that is repeated pins the commit of its own Hub model.
        if self.repeats and self.repeats.source == str(model) and not os.path.exists(model):
            revision = revision or self.repeats.revision
        return ModelFiles(model, Access(settings.trust_remote_code, settings.disable), revision)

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

    def _recorded_data(self) -> str | None:
        name = self.recipe.dataset
        if name == PYTHON_DATA:
            raise DataError("The recipe's data was given in Python: pass it again as the dataset.")
        if self.repeats and name and name.startswith(("./", "/")) and not os.path.exists(name):
            raise DataError(f"The recipe's data, {name}, is not here: pass it as --dataset.")
        return name

    @property
    def formats(self) -> list[Capabilities]:
        return [packer.capabilities(self.options) for packer in self.packers]


def make_request(keywords: Mapping[str, Any], catalog: Catalog) -> Request:
    given = {name: value for name, value in keywords.items() if value is not None}
    options = {name: given.pop(name) for name in list(given) if name not in Settings.model_fields}
    for name in ("ignore", "layer", "disable", "runtime"):
        if isinstance(given.get(name), str):
            given[name] = [given[name]]
    settings = _expand_preset(Settings.parse(given, "Option"))
    reading, repeats, recipe_file = Reading(Recipe()), None, None
    if isinstance(settings.recipe, str | os.PathLike):
        recipe_file = locate_recipe(str(settings.recipe), catalog)
    if settings.recipe is not None:
        reading, repeats = read_recipe(recipe_file or settings.recipe, catalog)
    stored, notes = reading.recipe, list(reading.notes)
    if repeats and stored.dataset and (places := recall(stored.dataset, repeats.data_digest)):
        stored = stored.model_copy(update={"dataset": describe_dataset(places[0])})

    name = settings.algo or stored.algorithm or _default_algorithm(settings, options, catalog)
    algorithm = catalog.get("algorithm", name)
    packers = catalog.packers(settings.format or stored.format or DEFAULT_FORMAT)
    if algorithm.manifest.calibration == "none" and not settings.has_budget:
        _refuse_calibration_flags(settings, algorithm)
    preset = algorithm.manifest.efforts.get(settings.effort, {})
    resolved = _resolve_options(algorithm, stored, {**preset, **options})

    own_observer = algorithm.manifest.observer
    if callable(own_observer):
        own_observer = own_observer(algorithm.options(resolved))
    observer = catalog.get("observer", settings.observer or stored.observer or own_observer)
    helpers = [observer, *always_on(catalog, ("adapter", "listener"), settings.disable)]
    if settings.has_budget:
        helpers.append(catalog.get("allocator", settings.allocator or DEFAULT_ALLOCATOR))
    passing: dict[str, Any] = {}
    for plugin in [*packers, *helpers]:
        owner = passing if plugin.kind in PASSING_KINDS else resolved
        owner |= _resolve_options(plugin, stored, options)
    refuse_stray_options(options, catalog, [algorithm, *packers, *helpers])
    taken = {name for p in [algorithm, *packers, *helpers] for name in _written_for(p, stored)}
    if dropped := sorted(stored.options.keys() - taken):
        notes.append(f"These options of the recipe are for other plugins: {', '.join(dropped)}.")

    names = {"algorithm": algorithm.name, "observer": observer.name}
    names["format"] = ",".join(packer.name for packer in packers)
    recipe = Recipe.parse(_override(stored, settings) | names | {"options": resolved}, "Option")
    everything = passing | resolved
    return Request(
        catalog,
        settings,
        recipe,
        algorithm,
        packers,
        helpers,
        everything,
        notes,
        repeats,
        recipe_file,
    )


def _default_algorithm(settings: Settings, options: Mapping[str, Any], catalog: Catalog) -> str:
    """The default, unless the options given, such as --iters, belong to another algorithm."""
    default = BEST_EFFORT_ALGORITHM if settings.effort == "best" else DEFAULT_ALGORITHM
    algorithms = {plugin.name: plugin.option_names for plugin in catalog.working("algorithm")}
    preferred = [name for name in (default, *PREFERRED_ALGORITHMS) if name in algorithms]
    # Installing an algorithm must not change what a command means that worked without it.
    asked = {option for name in preferred for option in algorithms[name] if option in options}
    for option in options:
        owners = {p.kind for p in catalog.plugins if not p.fault and option in p.option_names}
        if owners == {"algorithm"}:
            asked.add(option)
    if not asked:
        return default
    fitting = [name for name, own in algorithms.items() if asked <= own]
    only = fitting[0] if len(fitting) == 1 else default
    return next((name for name in preferred if name in fitting), only)


def _expand_preset(settings: Settings) -> Settings:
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


def _override(stored: Recipe, settings: Settings) -> dict[str, Any]:
    flags = {name: getattr(settings, name) for name in _SHARED_FIELDS}
    flags["symmetric"] = None if settings.asym is None else not settings.asym
    flags = {name: value for name, value in flags.items() if value is not None}
    fields = dict(stored)
    if "dataset" in flags:
        flags["dataset"] = describe_dataset(flags["dataset"])
        # The recipe's own file, from another place, keeps its column and split.
        if public_name(flags["dataset"]) != public_name(stored.dataset or ""):
            fields |= dict.fromkeys(_DATASET_FIELDS)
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


def describe_dataset(dataset: Any) -> str:
    if not isinstance(dataset, str | os.PathLike):
        return PYTHON_DATA
    path = Path(dataset).expanduser()
    return str(path.resolve() if os.path.exists(path) else dataset)


def _own_rule(pattern: str, origin: str, **fields: Any) -> Rule:
    return Rule.parse({"pattern": pattern, **fields}, f"{origin} {pattern!r}")


def _layer_rule(text: str) -> Rule:
    pattern, _, scheme = text.rpartition(":")
    pairs = [part.partition("=") for part in scheme.split(",")]
    if not pattern or not all(equals for _, equals, _ in pairs):
        raise RecipeError(f"--layer {text!r} should look like self_attn:bits=8,group_size=32.")
    fields: dict[str, Any] = {
        key.strip().lower().replace("-", "_"): value for key, _, value in pairs
    }
    if "asym" in fields:
        asym = Settings.parse({"asym": fields.pop("asym")}, f"--layer {text!r}").asym
        fields["symmetric"] = not asym
    if unknown := fields.keys() - SCHEME_FIELDS:
        raise RecipeError(f"--layer {text!r}: {min(unknown)} is no field of a scheme.")
    return _own_rule(pattern, "--layer", **fields)


def _resolve_options(plugin: Plugin, stored: Recipe, given: Mapping[str, Any]) -> dict[str, Any]:
    model: type[Options] = plugin.manifest.options
    own = {name: value for name, value in given.items() if name in plugin.option_names}
    merged = model.override(_written_for(plugin, stored), own)
    return model.parse(merged, f"The {plugin}").model_dump(mode="json")


def _written_for(plugin: Plugin, recipe: Recipe) -> dict[str, Any]:
    """The recipe's options for `plugin`. Those for a rival of its kind mean something else."""
    chosen = {"algorithm": recipe.algorithm, "observer": recipe.observer, "packer": recipe.format}
    names = chosen.get(plugin.kind)
    if names and plugin.name.lower() not in names.lower().split(","):
        return {}
    return {name: value for name, value in recipe.options.items() if name in plugin.option_names}


def _refuse_calibration_flags(settings: Settings, algorithm: Plugin) -> None:
    for name in (*_CALIBRATION_FIELDS, "effort", "max_memory"):
        if getattr(settings, name) is not None:
            raise RecipeError(f"The {algorithm} uses no data, so {flag(name)} has no effect.")


def refuse_stray_options(
    given: Mapping[str, Any], catalog: Catalog, selected: list[Plugin]
) -> None:
    for name in given:
        if not any(name in plugin.manifest.options.model_fields for plugin in selected):
            raise RecipeError(_explain_stray_option(name, catalog, selected))


def _explain_stray_option(name: str, catalog: Catalog, selected: list[Plugin]) -> str:
    working = [plugin for plugin in catalog.plugins if not plugin.fault]
    owners = [str(plugin) for plugin in working if name in plugin.manifest.options.model_fields]
    if owners:
        chosen = ", ".join(str(p) for p in selected if p.kind not in ("adapter", "listener"))
        return f"{flag(name)} belongs to the {' and the '.join(owners)}; this run has {chosen}."
    known = [*Settings.model_fields, *(f for p in working for f in p.manifest.options.model_fields)]
    near = get_close_matches(name, known, n=1)
    return f"There is no option '{name}'." + (f" Did you mean '{near[0]}'?" if near else "")
