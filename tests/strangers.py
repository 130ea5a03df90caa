"""Plugins that a test writes and installs for itself."""

import itertools
import sys
import tomllib

HEADER = """
import dataclasses, torch
from bitlathe.contracts import *
from bitlathe.hooks import hookimpl
from bitlathe.manifest import *

class Base:
    def __init__(self, options):
        self.options = options

ABOUT = dict(api_version=1, summary="A test.", implementation=__name__ + ":Plugin")
"""
ALGORITHM = """
class Own(Options):
    shrink: float = 1.0

class Plugin(Base):
    @hookimpl
    def bitlathe_quantize_block(self, block):
        results = {}
        for name, layer in block.layers.items():
            grid = block.observe(layer.weight * self.options.shrink, layer.scheme)
            result = results[name] = QuantizedWeight.nearest(layer.weight, grid, layer.scheme)
        FAULT
        return results

MANIFEST = AlgorithmManifest(**ABOUT, options=Own, calibration="none")
"""
_numbers = itertools.count()


def install(site, monkeypatch, kind, name, code):
    module = f"stranger_{next(_numbers)}"
    (info := site / f"{module}-1.0.dist-info").mkdir(parents=True)
    (site / f"{module}.py").write_text(HEADER + code)
    (info / "METADATA").write_text(f"Name: {module}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[bitlathe.{kind}s]\n{name} = {module}:MANIFEST\n")
    monkeypatch.syspath_prepend(site)


def install_projects(site, folders):
    """Give projects their entry points, and return what to put on the import path."""
    for folder in folders:
        project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        ((group, entries),) = project["entry-points"].items()
        ((name, target),) = entries.items()
        (info := site / f"bitlathe_{name}-{project['version']}.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
        (info / "entry_points.txt").write_text(f"[{group}]\n{name} = {target}\n")
    return [str(path) for path in (site, *(folder / "src" for folder in folders))]


def forget():
    for module in [name for name in sys.modules if name.startswith("stranger_")]:
        del sys.modules[module]
