"""The `quantization_config`. It is for bitlathe alone: llama.cpp reads only the .gguf file."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from pydantic import Field

from bitlathe.contracts import Dialect, Plan, Reading, Recipe
from bitlathe.errors import RecipeError
from bitlathe_gguf._architecture import ARCHITECTURES, language_config, module_of, place_of
from bitlathe_gguf._blocks import SCHEMES, TYPE_NAMES
from bitlathe_gguf._types import BLOCK_TYPES

_WHERE = "in its GGUF settings"
_FLOAT = "float"
# Release 0.1.0 declared bits.
_TYPES_BY_BITS = {4: "Q4_0", 8: "Q8_0", 16: _FLOAT}


class _Config(Dialect):
    quant_method: str
    type: str | None = None
    other_types: dict[str, str] = Field(default_factory=dict)
    """By module. `*` stands for every expert."""
    bits: int = 4
    other_bits: dict[str, int] = Field(default_factory=dict)

    def types(self) -> tuple[str, dict[str, str]]:
        """The main one, and the others."""
        others = {
            name: _TYPES_BY_BITS.get(n, f"of {n} bits") for name, n in self.other_bits.items()
        }
        return self.type or _TYPES_BY_BITS.get(self.bits, ""), others | self.other_types

    def refusals(self) -> list[str]:
        main, others = self.types()
        return [f"the type {name}" for name in {main, *others.values()} - {*SCHEMES, _FLOAT}]


def write_config(plan: Plan) -> dict[str, Any]:
    architecture = ARCHITECTURES[language_config(plan.layout).model_type]
    types = {}
    for layer in plan.layers:
        place = place_of(layer.spec.name, plan.layout)
        if not (place and (found := module_of(place.names[0], architecture))):
            continue
        name = TYPE_NAMES.get(layer.scheme) if layer.scheme else _FLOAT
        if name is None or (layer.scheme and layer.spec.shape[1] % BLOCK_TYPES[name].weights):
            raise RecipeError(f"The format gguf cannot hold {layer.spec.name} as {layer.scheme}.")
        if layer.scheme or (layer.spec.block and not layer.spec.float_reason):
            types[found[0]] = name
    return config_of(types)


def config_of(types: Mapping[str, str]) -> dict[str, Any]:
    """`types` has each module's. The tables are always named, as no rule reaches them by itself."""
    main = Counter(types.values()).most_common(1)[0][0] if types else _FLOAT
    others = {name: own for name, own in types.items() if own != main or ".layers." not in name}
    return {"quant_method": "gguf", "type": main, "other_types": others}


def declared_type(config: Mapping[str, Any], module: str) -> str:
    main, others = _Config.parse(config, _WHERE).types()
    return others.get(module, main)


def read_config(document: Mapping[str, Any]) -> Reading:
    config = _Config.parse(document, _WHERE)
    notes = Dialect.settle([config])
    main, others = config.types()
    rules = [
        {"pattern": name, "match": "segments" if "*" in name else "name", **_fields(own)}
        for name, own in others.items()
    ]
    base = {"quantize_unmatched": False} if main == _FLOAT else _fields(main)
    recipe = Recipe.parse({"format": "gguf", "rules": rules, **base}, _WHERE)
    return Reading(recipe, notes, lists_floats=False)


def _fields(name: str) -> dict[str, Any]:
    return {"quantize": False} if name == _FLOAT else asdict(SCHEMES[name])
