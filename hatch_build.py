"""Build the root project as the core and every first-party plugin, from their own pyprojects."""

import tempfile
import tomllib
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface

PLUGIN_FOLDERS = ("plugins", "observers", "packers")


def plugins(root: str) -> list[Path]:
    found = (Path(root, name).glob("*/pyproject.toml") for name in PLUGIN_FOLDERS)
    return sorted(path.parent for paths in found for path in paths)


def project(folder: Path) -> dict[str, Any]:
    return tomllib.loads((folder / "pyproject.toml").read_text(encoding="utf-8"))["project"]


class Union(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        core = project(Path(self.root, "core"))
        for key in ("version", "optional-dependencies", "scripts"):
            metadata[key] = core[key]
        needs, entry_points = set(core["dependencies"]), {}
        for plugin in map(project, plugins(self.root)):
            needs |= {need for need in plugin["dependencies"] if not need.startswith("bitlathe")}
            for group, entries in plugin["entry-points"].items():
                entry_points.setdefault(group, {}).update(entries)
        metadata["dependencies"] = sorted(needs)
        metadata["entry-points"] = entry_points


class Bundle(BuildHookInterface):
    """Plugins go behind site-packages, so that one installed by itself shadows its copy."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        sources = [folder / "src" for folder in plugins(self.root)]
        if version == "editable":
            paths = sources
        else:
            paths = [Path("bitlathe_bundled")]
            for source in sources:
                for package in source.glob("bitlathe_*"):
                    build_data["force_include"][str(package)] = f"bitlathe_bundled/{package.name}"
        self._scratch = tempfile.TemporaryDirectory()
        listing = Path(self._scratch.name, "bitlathe_bundled.pth")
        listing.write_text("".join(f"{path}\n" for path in paths), encoding="utf-8")
        build_data["force_include"][str(listing)] = listing.name

    def finalize(self, *_: Any) -> None:
        self._scratch.cleanup()
