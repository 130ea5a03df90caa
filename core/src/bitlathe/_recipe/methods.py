"""Resolve which steps run, and which algorithms serve only some of the layers."""

from collections.abc import Mapping
from typing import Any

from bitlathe._plugins.discovery import Catalog, Plugin
from bitlathe._recipe.defaults import Defaults
from bitlathe._recipe.options import default_algorithm, resolve_options, resolve_step
from bitlathe._recipe.presets import Presets
from bitlathe._recipe.settings import Settings
from bitlathe.contracts import Method, Recipe, Step
from bitlathe.errors import RecipeError

_NO_STEPS = "none"


def step_named_as_algorithm(name: str | None, catalog: Catalog) -> Plugin | None:
    key = (name or "").strip().lower()
    if any(plugin.name.lower() == key for plugin in catalog.of_kind("algorithm")):
        return None
    steps = (step for step in catalog.working("step") if step.manifest.as_algorithm)
    return next((step for step in steps if step.name.lower() == key), None)


def choose_steps(
    defaults: Defaults, recipe: Recipe, algorithm: Plugin, presets: Presets, catalog: Catalog
) -> list[Step]:
    settings = defaults.settings
    given: list[Any] = list(recipe.steps if settings.step is None else settings.step)
    if defaults.begun and settings.step is None:
        given = list(defaults.begun.steps)
    preset = presets.scheme(settings.scheme) if settings.scheme else None
    shorthand = step_named_as_algorithm(settings.algo, catalog)
    is_open = settings.step is None and not (given or shorthand)
    if preset and is_open and algorithm.manifest.calibration != "none":
        given = list(preset.steps)
    if is_open:
        given += defaults.steps(recipe, algorithm)
    if [str(step).strip().lower() for step in given] == [_NO_STEPS]:
        given = []
    steps = [resolve_step(step, catalog) for step in given]
    if shorthand and all(step.name != shorthand.name for step in steps):
        steps.append(resolve_step(shorthand.name, catalog))
    return steps


def choose_algorithm(
    defaults: Defaults, recipe: Recipe, given: Mapping[str, Any], catalog: Catalog
) -> Plugin:
    """The one for the layers that no method serves."""
    settings = defaults.settings
    for method in recipe.methods.values():
        if step := step_named_as_algorithm(method.algorithm, catalog):
            raise RecipeError(
                f"{step.name} is a step, which changes whole blocks: use --step {step.name}, "
                f"and algo={step.manifest.as_algorithm} for those layers."
            )
    if shorthand := step_named_as_algorithm(settings.algo, catalog):
        return catalog.get("algorithm", shorthand.manifest.as_algorithm)
    others = [catalog.get("algorithm", method.algorithm) for method in recipe.methods.values()]
    unclaimed = {k: v for k, v in given.items() if not any(k in p.option_names for p in others)}
    name = settings.algo or recipe.algorithm
    return catalog.get(
        "algorithm", name or default_algorithm(defaults.algorithm, unclaimed, catalog)
    )


def default_observer(algorithm: Plugin, options: Mapping[str, Any]) -> str:
    default = algorithm.manifest.observer
    return default(algorithm.options(options)) if callable(default) else default


def resolve_method(
    method: Method, settings: Settings, given: Mapping[str, Any], catalog: Catalog
) -> Method:
    """With its defaults filled in. The user's flags reach it as they reach the main algorithm."""
    algorithm = catalog.get("algorithm", method.algorithm)
    stored = Recipe(options=method.options)
    preset = algorithm.manifest.efforts.get(settings.effort, {})
    options = resolve_options(algorithm, stored, {**preset, **given})
    if algorithm.manifest.starts_from(algorithm.options(options)):
        raise RecipeError(f"With a start, the {algorithm} must serve all layers: use --algo.")
    name = settings.observer or method.observer or default_observer(algorithm, options)
    observer = catalog.get("observer", name)
    options |= resolve_options(observer, stored, given)
    return Method(algorithm=algorithm.name, observer=observer.name, options=options)


def plugins_of(method: Method, catalog: Catalog) -> list[Plugin]:
    """Its algorithm, then its observer."""
    assert method.observer
    return [catalog.get("algorithm", method.algorithm), catalog.get("observer", method.observer)]
