"""bitlathe.json: the resolved recipe, provenance and report that every output carries."""

from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pydantic import Field

from bitlathe._model.files import read_json
from bitlathe._plugins.discovery import PASSING_KINDS, Plugin
from bitlathe._recipe.places import public_name, recall
from bitlathe.contracts import Recipe
from bitlathe.errors import RecipeError
from bitlathe.manifest import Options

RECORD_FILE = "bitlathe.json"
VERSION_KEY = "bitlathe_record"
RECORD_VERSION = 2
PYTHON_DATA = "<rows given in Python>"


class Provenance(Options):
    """With the recipe, everything that decides the output's bytes on one machine."""

    source: str | None
    """None for a model object, and for a conversion of another tool's checkpoint."""
    revision: str | None
    """A Hub commit, or a digest of a folder's config and weights."""
    base: str | None = None
    """What the source was merged into, if it is an adapter."""
    base_revision: str | None = None
    data_digest: str | None = None
    calibration_tokens: int = 0
    budget: str | None = None
    """What the recipe's schemes were chosen to fit, if an allocator chose them."""
    converted_from: str | None = None
    """The revision of the checkpoint that the codes were taken from."""
    device: str
    versions: dict[str, str]

    @property
    def is_folder(self) -> bool:
        return (self.revision or "").startswith("sha256:")

    def differences(self, other: "Provenance") -> str:
        names = ("revision", "base_revision", "data_digest", "device", "versions")
        return ", ".join(name for name in names if getattr(other, name) != getattr(self, name))

    def source_folders(self) -> list[Path]:
        return recall(self.source, self.revision) if self.source and self.is_folder else []


class Report(Options):
    quantized_share: float
    bits_per_weight: float
    tokens_per_expert: dict[str, int] = Field(default_factory=dict)
    notes: dict[str, list[str]] = Field(default_factory=dict)


class Record(Options):
    bitlathe_record: int = RECORD_VERSION
    recipe: Recipe
    provenance: Provenance
    report: Report
    files: list[str] = Field(default_factory=list)
    """What the run wrote, apart from the weights."""
    digests: dict[str, str] = Field(default_factory=dict)
    """Each file's SHA-256, by which replacing this output tells what the user has changed."""

    def without_paths(self) -> "Record":
        source, dataset = self.provenance.source, self.recipe.dataset
        base = self.provenance.base
        names = {"source": source and public_name(source), "base": base and public_name(base)}
        provenance = self.provenance.model_copy(update=names)
        recipe = self.recipe.model_copy(update={"dataset": dataset and public_name(dataset)})
        return self.model_copy(update={"provenance": provenance, "recipe": recipe})


def parse_record(document: Mapping[str, Any], where: str) -> Record:
    # Each version has only added fields, which have defaults.
    if str(document.get(VERSION_KEY)) not in map(str, range(1, RECORD_VERSION + 1)):
        raise RecipeError(
            f"{where} has format version {document.get(VERSION_KEY)!r}, and this bitlathe reads "
            f"up to {RECORD_VERSION}; upgrade bitlathe."
        )
    return Record.parse(document, where)


def read_record(folder: Path) -> Record | None:
    path = folder / RECORD_FILE
    return parse_record(read_json(path), str(path)) if path.exists() else None


def installed_versions(plugins: list[Plugin]) -> dict[str, str]:
    packages = {name: version(name) for name in ("bitlathe", "torch", "transformers")}
    return packages | {
        f"{p.kind} {p.name}": p.distribution for p in plugins if p.kind not in PASSING_KINDS
    }
