"""All that the user asked for, with the plugins that it selects."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, repeat
from pathlib import Path
from typing import Any

from bitlathe._model.files import Access, ModelFiles
from bitlathe._model.source import Source, open_files
from bitlathe._plugins.discovery import Catalog, Plugin
from bitlathe._plugins.selection import Plugins
from bitlathe._recipe.methods import (
    plugins_of,
)
from bitlathe._recipe.record import PYTHON_DATA, Provenance
from bitlathe._recipe.settings import (
    Settings,
)
from bitlathe.contracts import DataSource, Recipe, Scheme, Task
from bitlathe.errors import DataError
from bitlathe.manifest import Capabilities

_STREAMS = {"none": 0, "inputs": 1, "reference": 2}


@dataclass(frozen=True)
class Request:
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
    leaves_bits_open: bool

    def for_task(self, task: Task) -> "Request":
        """With the bits that this kind of model needs, if the user and the formats allow."""
        bits = task.default_bits
        is_open = self.leaves_bits_open and self.recipe.number_type is None
        if not (is_open and bits and all(bits in able.bits for able in self.formats)):
            return self
        note = f"This kind of model gets {bits} bits by default: fewer change its {task.choice}."
        recipe = self.recipe.model_copy(update={"bits": bits})
        return replace(self, recipe=recipe, notes=[*self.notes, note])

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
        return any(algorithm.regroups(options) for algorithm, options in self._algorithms)

    @property
    def weighs_outputs(self) -> bool:
        return any(p.manifest.weighs_outputs(p.options(own)) for p, own in self._algorithms)

    @property
    def share_aside(self) -> float:
        return max((p.manifest.keeps_aside for p in self.companions if p.kind == "step"), default=0)

    @property
    def _algorithms(self) -> list[tuple[Plugin, dict[str, Any]]]:
        """Each with its options."""
        algorithms = [(plugin, self.options) for plugin in (self.algorithm, self.starter) if plugin]
        for method in self.recipe.methods.values():
            algorithms.append((self.catalog.get("algorithm", method.algorithm), method.options))
        return algorithms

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

    def files(self, model: Source, adapters: Plugins, tokenizer: Any = None) -> ModelFiles:
        settings, revision = self.settings, self.settings.revision
        # A record that is repeated pins the commit of its own Hub model.
        if self.repeats and self.repeats.source == model and not os.path.exists(model):
            revision = revision or self.repeats.revision
        access = Access(settings.trust_remote_code, settings.disable)
        files = open_files(model, access, adapters, revision, settings.lora, tokenizer)
        files.download(weights=False)  # packers judge the tokenizer and the chat template too
        return files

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
