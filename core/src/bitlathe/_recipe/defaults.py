"""The choices that the user leaves open: what `--effort` stands for, and the blend."""

from dataclasses import dataclass
from typing import Any

from bitlathe._plugins.discovery import Plugin
from bitlathe._recipe.settings import DEFAULT_ALGORITHM, DEFAULT_BLEND, Settings
from bitlathe.contracts import Recipe


@dataclass(frozen=True)
class Effort:
    samples: float
    """As a multiple of the default number."""
    pace: float = 1
    """The time for each token, as a multiple of the default's."""
    steps: tuple[str, ...] = ()


# For the default algorithm, whose manifest adds its own options. By the most bits that it serves.
_EFFORTS = {
    "quick": {8: Effort(samples=0.25)},
    "standard": {8: Effort(samples=1)},
    "best": {2: Effort(samples=2, pace=3.7, steps=("distill",)), 8: Effort(samples=2, pace=1.2)},
}
_BEST_IN_FIRST_RELEASE = "autoround"


def effort_of(settings: Settings, recipe: Recipe) -> Effort:
    by_bits = _EFFORTS[settings.effort or "standard"]
    bits = int(settings.target_bits or recipe.bits)
    return next((own for most, own in by_bits.items() if bits <= most), by_bits[8])


@dataclass(frozen=True)
class Defaults:
    settings: Settings
    begun: Recipe | None = None
    """That of an unfinished run of another release. It must keep that release's defaults."""

    @property
    def algorithm(self) -> str:
        was_default = self.begun and self.begun.algorithm == _BEST_IN_FIRST_RELEASE
        is_best = self.settings.effort == "best"
        return _BEST_IN_FIRST_RELEASE if was_default and is_best else DEFAULT_ALGORITHM

    @property
    def leaves_bits_open(self) -> bool:
        """Whether nothing that the user gave speaks of the number of bits."""
        given = self.settings
        says_so = given.bits or given.scheme or given.number_type or given.recipe is not None
        return not (says_so or given.has_budget or self.begun)

    def options(self, algorithm: Plugin) -> dict[str, Any]:
        preset = dict(algorithm.manifest.efforts.get(self.settings.effort, {}))
        if self.begun:
            return {name: value for name, value in preset.items() if name in self.begun.options}
        return preset

    def steps(self, recipe: Recipe, algorithm: Plugin) -> list[Any]:
        """Those of the effort."""
        if self.begun or algorithm.name != DEFAULT_ALGORITHM:
            return []
        return list(effort_of(self.settings, recipe).steps)

    def blend(self, stored: Recipe) -> float | None:
        """For a data set of the user's. A recipe that names its data gets exactly that."""
        if self.settings.blend is not None:
            return self.settings.blend or None
        if self.settings.dataset is None or stored.dataset:
            return stored.blend
        return self.begun.blend if self.begun else DEFAULT_BLEND
