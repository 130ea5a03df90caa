"""The names that `--scheme` and `--kv-cache` take. Packers bring all but the integer ones."""

import re
from collections.abc import Sequence
from typing import Any

from bitlathe._plugins.discovery import Catalog, Plugin
from bitlathe.contracts import Recipe
from bitlathe.contracts._recipe import SCHEME_FIELDS
from bitlathe.errors import RecipeError
from bitlathe.manifest import FLOAT_BITS, Activations, Preset

FLOAT_SCHEME = "UNQUANTIZED"
_INTEGER_PRESET = re.compile(r"W(?P<bits>\d)A16(G(?P<group_size>\d{1,5}))?(?P<asym>_ASYM)?")


class Presets:
    def __init__(self, catalog: Catalog, formats: str | None) -> None:
        named = catalog.packers(formats) if formats else []
        # Installing a packer must not change what a name means that worked without it.
        installed = sorted(catalog.working("packer"), key=lambda packer: not packer.is_bundled)
        self._packers: Sequence[Plugin] = [*named, *installed]

    def scheme(self, name: str) -> Preset | None:
        """None leaves the weights in float."""
        key = name.strip().upper()
        known = self._table("presets")
        if key in known or key == FLOAT_SCHEME:
            return known.get(key)
        if not (parts := _INTEGER_PRESET.fullmatch(key)):
            names = ", ".join([*known, FLOAT_SCHEME])
            raise RecipeError(
                f"The scheme {name} is not an integer preset such as W4A16, W2A16G64 or "
                f"W4A16_ASYM, nor any of {names}."
            )
        size = int(parts["group_size"]) if parts["group_size"] else None
        symmetric = False if parts["asym"] else None
        return Preset(bits=int(parts["bits"]), group_size=size, symmetric=symmetric)

    def is_float_mix(self, name: str | None) -> bool:
        preset = self.scheme(name) if name else None
        return preset is not None and preset.bits == FLOAT_BITS

    def kv_cache(self, name: str) -> Activations | None:
        key, known = name.strip().lower(), self._table("kv_caches")
        if key not in known and key != "none":
            raise RecipeError(f"--kv-cache {name} is not among {', '.join([*known, 'none'])}.")
        return known.get(key)

    def format_for(self, recipe: Recipe, preferred: Plugin) -> Plugin:
        """`preferred`, unless only another format has the recipe's mix, types and activations."""
        candidates = (preferred, *self._packers)
        owner = next((p for p in candidates if recipe.mix in p.manifest.presets), preferred)
        return next((p for p in candidates if p.has_kinds_of(recipe)), owner)

    def _table(self, field: str) -> dict[str, Any]:
        table: dict[str, Any] = {}
        for packer in self._packers:
            for name, entry in getattr(packer.manifest, field).items():
                table.setdefault(name, entry)
        return table


def preset_fields(preset: Preset) -> dict[str, Any]:
    """Those of a scheme's fields that it fixes."""
    values = {name: getattr(preset, name) for name in SCHEME_FIELDS}
    return {name: value for name, value in values.items() if value is not None}
