"""Walk an llm-compressor recipe's stages, and sort its modifiers into steps and roundings."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from bitlathe.contracts import Dialect, Step
from bitlathe.errors import RecipeError
from bitlathe_compressed_tensors import _modifiers, _step_modifiers
from bitlathe_compressed_tensors._modifiers import Modifier
from bitlathe_compressed_tensors._step_modifiers import AwqModifier, StepModifier

_KINDS: dict[str, type[Modifier | StepModifier]] = {
    "quantizationmodifier": Modifier,
    "vllmquantizationmodifier": Modifier,
    "gptqmodifier": _modifiers.GptqModifier,
    "autoroundmodifier": _modifiers.AutoRoundModifier,
    "qadmodifier": _modifiers.QadModifier,
    "awqmodifier": AwqModifier,
    "smoothquantmodifier": _step_modifiers.SmoothQuantModifier,
    "logarithmicequalizationmodifier": _step_modifiers.LogarithmicEqualizationModifier,
    "spinquantmodifier": _step_modifiers.SpinQuantModifier,
    "quipmodifier": _step_modifiers.QuipModifier,
    "imatrixgatherer": _step_modifiers.IMatrixGatherer,
}
_PRUNING = re.compile("prun|sparse|wanda", re.IGNORECASE)
_SCHEME_KEYS = ("config_groups", "scheme", "targets", "weight_observer", "input_observer")


@dataclass
class Stages:
    roundings: list[Modifier] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def is_recipe(document: Mapping[str, Any]) -> bool:
    return any(key.endswith(("_stage", "_modifiers")) for key in document)


def read_stages(document: Mapping[str, Any]) -> Stages:
    skipped: list[str] = []
    entries = list(_entries(document, skipped))
    _require_known([name for name, _ in entries])
    stages = Stages(notes=[f"Keys with no effect here: {', '.join(skipped)}."] if skipped else [])
    for name, fields in entries:
        modifier = _KINDS[name.lower()].parse(fields or {}, f"in {name}")
        if isinstance(modifier, StepModifier):
            stages.notes += [f"In {name}: {note}" for note in Dialect.settle([modifier])]
            stages.notes += modifier.notes()
        elif modifier.groups() or type(modifier) in (Modifier, AwqModifier):
            # The oldest AWQ's bits only steered its search, and a later modifier did the rounding.
            earlier = [m for m in stages.roundings if not (isinstance(m, AwqModifier) and m.bits)]
            stages.roundings = [*earlier, modifier]
        else:
            stages.roundings = _taken_over(stages.roundings, modifier)
            if "targets" in modifier.model_fields_set:
                stages.notes.append(f"The targets of {name} have no effect, as it has no scheme.")
        if isinstance(modifier, _modifiers.QadModifier):
            stages.notes.append(f"{name} runs as autoround, which tunes blocks to the same end.")
        if isinstance(modifier, StepModifier | AwqModifier) and (step := modifier.step()):
            stages.steps.append(step)
    return stages


def _entries(section: Any, skipped: list[str]) -> Iterator[tuple[str, Any]]:
    """Each modifier's name and fields, in order."""
    if not isinstance(section, Mapping):
        raise RecipeError("its stages and modifier lists must be mappings.")
    for key, value in section.items():
        if str(key).lower().endswith("_stage"):
            yield from _entries(value, skipped)
        elif str(key).lower().endswith("_modifiers"):
            for modifiers in value if isinstance(value, list) else [value]:
                if not isinstance(modifiers, Mapping):
                    raise RecipeError("its stages and modifier lists must be mappings.")
                yield from ((str(name), fields) for name, fields in modifiers.items())
        else:
            skipped.append(str(key))


def _require_known(names: list[str]) -> None:
    unknown = [name for name in names if name.lower() not in _KINDS]
    if pruning := list(filter(_PRUNING.search, unknown)):
        raise RecipeError(f"bitlathe does not prune, as {', '.join(pruning)} would.")
    if unknown:
        raise RecipeError(f"no installed plugin provides {', '.join(unknown)}.")


def _taken_over(earlier: list[Modifier], tuner: Modifier) -> list[Modifier]:
    """A modifier without a scheme applies its algorithm to the schemes of those before it."""
    result = []
    for modifier in earlier:
        ignore = list(dict.fromkeys([*modifier.ignore, *tuner.ignore]))
        # It stays for the layers that the tuner ignores, and for its other keys.
        if ignore != modifier.ignore or modifier.kv_cache_scheme or not modifier.groups():
            result.append(modifier)
        if groups := modifier.groups():
            changes = dict.fromkeys(_SCHEME_KEYS) | {"targets": groups[0].targets, "ignore": ignore}
            changes["config_groups"] = {str(number): own for number, own in enumerate(groups)}
            result.append(tuner.model_copy(update=changes))
    return result or [tuner]
