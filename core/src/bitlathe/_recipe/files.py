"""Find the recipe that `--recipe` points to, and have the right packer read it."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bitlathe import hooks
from bitlathe._model.hub import fetch, looks_like_hub_id
from bitlathe._plugins.discovery import Catalog
from bitlathe._plugins.selection import Plugins
from bitlathe._recipe.documents import read_document
from bitlathe._recipe.record import RECORD_FILE, VERSION_KEY, Provenance, parse_record
from bitlathe.contracts import Reading
from bitlathe.errors import RecipeError


def read_recipe(source: Any, catalog: Catalog) -> tuple[Reading, Provenance | None]:
    """Read a file, folder, Hub id or parsed document. Our own records bring their provenance."""
    if isinstance(source, Mapping):
        document, where = dict(source), "The recipe"
    else:
        path = locate_recipe(str(source), catalog)
        document, where = read_document(path), str(path)
    keys = [str(key).strip().lower() for key in document]
    if repeated := [key for key, count in Counter(keys).items() if count > 1]:
        raise RecipeError(f"{where} gives {repeated[0]} twice.")
    document = dict(zip(keys, document.values(), strict=True))
    if VERSION_KEY in document:
        record = parse_record(document, where)
        return Reading(record.recipe), record.provenance
    if "model_type" in document or "quantization_config" in document:
        inner = document.get("quantization_config")
        if not isinstance(inner, dict):
            raise RecipeError(f"{where} is the config of a model that is not quantized.")
        document = dict(inner)
    if isinstance(method := document.get("quant_method"), str):
        document["quant_method"] = method.strip()
    packers = catalog.working("packer")
    try:
        reading: Reading | None = Plugins(packers).call(
            hooks.bitlathe_read_config, document=document
        )
    except RecipeError as error:
        raise RecipeError(f"{where}: {error}") from None
    if reading is None:
        names = ", ".join(packer.name for packer in packers)
        said = f" Its quant_method is {method!r:.40}." if "quant_method" in document else ""
        raise RecipeError(f"{where} is not a config of any installed format ({names}).{said}")
    return reading, None


def locate_recipe(source: str, catalog: Catalog) -> Path:
    manifests = [packer.manifest for packer in catalog.working("packer")]
    # A quantized model's files, from the one that says most about how it was made.
    candidates = [
        RECORD_FILE,
        *(name for manifest in manifests for name in manifest.recipe_files),
        *(name for manifest in manifests for name in manifest.config_files),
        "config.json",
    ]
    path = Path(source).expanduser()
    if path.exists() and not path.is_dir():
        return path
    if not path.is_dir():
        if path.suffix in (".json", ".yaml", ".yml") or not looks_like_hub_id(source):
            raise RecipeError(f"The recipe {source} does not exist.")
        path = fetch(source, None, candidates)
    for name in candidates:
        if (path / name).is_file():
            return path / name
    raise RecipeError(f"{source} holds none of {', '.join(candidates)}.")
