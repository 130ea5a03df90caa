"""`bitlathe plugins new`: write a working distribution from the templates beside this file."""

import re
from importlib.resources import files
from pathlib import Path
from string import Template

from bitlathe._plugins.discovery import Catalog
from bitlathe.errors import OutputError, PluginError

_KINDS = ("algorithm", "observer", "packer", "adapter", "step")


def write_plugin(kind: str, name: str, folder: Path) -> None:
    if kind not in _KINDS:
        raise PluginError(f"There is no template for '{kind}'. KIND is one of {', '.join(_KINDS)}.")
    if not re.fullmatch(r"[a-z][a-z0-9]*([_-][a-z0-9]+)*", name):
        raise PluginError(f"{name!r} is no plugin name: use a-z and digits, joined by _ or -.")
    package = "bitlathe_" + name.replace("-", "_")
    for plugin in Catalog().plugins:
        if plugin.name.replace("-", "_") == name.replace("-", "_"):
            raise PluginError(f"The {plugin} from {plugin.distribution} has that name already.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise OutputError(f"{folder} exists and is not empty: choose a new folder.")
    values = {
        "kind": kind,
        "name": name,
        "package": package,
        "distribution": package.replace("_", "-"),
        "class": package.title().replace("_", "").removeprefix("Bitlathe") + kind.title(),
    }
    templates = {
        "pyproject.toml": "pyproject.toml",
        "README.md": "README.md",
        "tests/test_conformance.py": "test.py",
        f"src/{package}/__init__.py": f"{kind}_manifest.py",
        f"src/{package}/{kind}.py": f"{kind}.py",
    }
    for path, template in templates.items():
        text = files(__name__).joinpath(f"{template}.in").read_text(encoding="utf-8")
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(Template(text).substitute(values), encoding="utf-8")
