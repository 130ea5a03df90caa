"""Find the installed plugins' manifests. A broken one is recorded, never raised."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import lru_cache
from importlib.metadata import EntryPoint, distribution, entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bitlathe import manifest
from bitlathe.errors import PluginError

if TYPE_CHECKING:  # the contracts import torch
    from bitlathe.contracts import Recipe

API_VERSION = 1
KINDS: dict[str, type[manifest.Manifest]] = {
    "algorithm": manifest.AlgorithmManifest,
    "observer": manifest.ObserverManifest,
    "packer": manifest.PackerManifest,
    "adapter": manifest.AdapterManifest,
    "step": manifest.StepManifest,
    "listener": manifest.ListenerManifest,
    "allocator": manifest.AllocatorManifest,
}
# Repeating a finished recipe needs neither of these.
PASSING_KINDS = ("listener", "allocator")
# The names that the core had when `api_version` 1 was released. The set never grows: a later flag
# of the core gives way to a selected plugin's option of that name.
RESERVED_OPTIONS = frozenset(
    """recipe algo format observer effort scheme bits group_size asym signed_scales ignore layer
    lm_head target_bits target_size allocator runtime dataset dataset_config dataset_split
    dataset_column nsamples seqlen batch_size seed device max_memory offload_activations revision
    trust_remote_code disable force model checkpoint output overwrite lossy quiet listeners debug
    json as_json help""".split()  # noqa: SIM905
)


@dataclass(frozen=True)
class Plugin:
    kind: str
    name: str
    distribution: str
    manifest: Any
    fault: str | None = None

    def __str__(self) -> str:
        return f"{self.kind} '{self.name}'"

    @property
    def option_names(self) -> set[str]:
        return set(self.manifest.options.model_fields)

    @property
    def is_bundled(self) -> bool:
        return self.distribution.split()[0] == "bitlathe"

    def options(self, values: Mapping[str, Any]) -> Any:
        """This plugin's own options, out of those of a whole run."""
        model = self.manifest.options
        own = {name: value for name, value in values.items() if name in model.model_fields}
        return model.parse(own, f"The {self}")

    def regroups(self, values: Mapping[str, Any]) -> bool:
        return self.manifest.regroups(self.options(values))

    def capabilities(self, values: Mapping[str, Any]) -> manifest.Capabilities:
        declared = self.manifest.capabilities
        return declared(self.options(values)) if callable(declared) else declared

    def has_kinds_of(self, recipe: "Recipe") -> bool:
        """Whether a packer has the recipe's mix and number types, and any activations."""
        if recipe.mix and recipe.mix not in self.manifest.presets:
            return False
        able = self.capabilities({})
        named = {recipe.number_type, *(rule.number_type for rule in recipe.rules)}
        kinds = {name.strip().lower() for name in named if name} - {manifest.INTEGERS.name}
        return all(map(able.narrowed_to, kinds)) and (able.activations or not recipe.activations)


class Catalog:
    """Every installed plugin."""

    def __init__(self) -> None:
        self.plugins = _discover()

    def of_kind(self, kind: str) -> list[Plugin]:
        return [plugin for plugin in self.plugins if plugin.kind == kind]

    def with_flags(self) -> list[Plugin]:
        """The working plugins whose options are flags."""
        return [plugin for plugin in self.plugins if not plugin.fault and plugin.kind != "step"]

    def working(self, kind: str) -> list[Plugin]:
        return [plugin for plugin in self.of_kind(kind) if not plugin.fault]

    def packers(self, formats: str) -> list[Plugin]:
        """The packers of a list such as `a,b`."""
        return list(
            {p.name: p for p in (self.get("packer", f) for f in formats.split(","))}.values()
        )

    def reader_of(self, quant_method: object) -> Plugin | None:
        """The packer of checkpoints that declare this `quant_method`."""
        packers = self.working("packer")
        return next((p for p in packers if p.manifest.quant_method == quant_method), None)

    def get(self, kind: str, name: str) -> Plugin:
        installed = {p.name.lower(): p for p in [*self.of_kind(kind), *self.working(kind)]}
        plugin = installed.get(name.strip().lower())
        if plugin is None:
            remedy = _remedy(kind, name.strip().lower(), installed)
            raise PluginError(
                f"No {kind} named '{name}' is installed (there is: "
                f"{', '.join(installed) or 'none'}).{remedy}"
            )
        if plugin.fault:
            raise PluginError(f"The {plugin} cannot be used: {plugin.fault}.")
        return plugin


def _remedy(kind: str, name: str, installed: Mapping[str, Plugin]) -> str:
    # In a checkout, a plugin that is not installed may lie at hand.
    for project in Path().glob(f"*/{name}/pyproject.toml") if name.isidentifier() else ():
        if f"bitlathe.{kind}s" in project.read_text(errors="replace"):
            return f" Install it: pip install ./{project.parent}"
    containing = [known for known in installed if name and name in known]
    near = containing or get_close_matches(name, installed, n=1, cutoff=0.8)
    return f" Did you mean '{near[0]}'?" if near else ""


@lru_cache(1)
def _entry_points(_import_path: object) -> dict[EntryPoint, str]:
    """Ours, each with its distribution. Reading every package's metadata takes a while."""
    everything = entry_points()
    found: dict[EntryPoint, str] = {}
    for kind in KINDS:
        for entry in everything.select(group=f"bitlathe.{kind}s"):
            owner = f"{entry.dist.name} {entry.dist.version}" if entry.dist else entry.module
            # A plugin installed by itself and in the bundle is one plugin: the entries are equal.
            found[entry] = max(owner, found.get(entry, ""))
    return found


def _discover() -> list[Plugin]:
    # Installing or removing a package changes its folder's time.
    folders = [Path(folder) for folder in sys.path]
    owners = _entry_points(tuple((f, f.stat().st_mtime_ns) for f in folders if f.exists()))
    plugins = []
    for kind in KINDS:
        entries = [entry for entry in owners if entry.group == f"bitlathe.{kind}s"]
        for entry in sorted(entries, key=lambda entry: (entry.name, owners[entry])):
            loaded = _load(entry)
            fault = _fault(kind, loaded)
            rivals = [
                owners[other] for other in entries if other.name == entry.name and other != entry
            ]
            if rivals and not _is_first_party(entry):
                fault = f"{' and '.join(rivals)} uses this name too; uninstall one"
            plugins.append(
                Plugin(kind, entry.name, owners[entry], None if fault else loaded, fault)
            )
    return plugins


def _is_first_party(entry: EntryPoint) -> bool:
    return entry in distribution("bitlathe").entry_points


def _load(entry: EntryPoint) -> object:
    try:
        return entry.load()
    except (Exception, SystemExit) as error:
        return error


def _fault(kind: str, loaded: object) -> str | None:
    if isinstance(loaded, BaseException):
        return f"importing it raised {type(loaded).__name__}: {loaded}"
    if not isinstance(loaded, KINDS[kind]):
        return f"its entry point is no {KINDS[kind].__name__}"
    if loaded.api_version != API_VERSION:
        return f"it is written for plugin API {loaded.api_version}, and this is {API_VERSION}"
    # A step's options are no flags, so they may have any name.
    if kind != "step" and (taken := RESERVED_OPTIONS.intersection(loaded.options.model_fields)):
        return f"its option '{min(taken)}' is one of bitlathe's own"
    return None
